"""Snapshots of every tracked pair's log-ratios, and the statistics of likelihood displacement."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fdpo_ds.common.storage import parse_stored
from fdpo_ds.objective.divergences import NOISE_NATS
from fdpo_ds.runs.tables import read_table, write_table

SNAPSHOT_FORMAT = "logratios/1"
_QUANTILES = {"q01": 0.01, "q05": 0.05, "median": 0.5, "q95": 0.95, "q99": 0.99}


@dataclass(frozen=True, eq=False)
class Snapshot:
    step: int
    epoch: float
    columns: dict[str, np.ndarray]
    """One line a pair, in the order of `row`."""

    @property
    def chosen(self) -> np.ndarray:
        return self.columns["chosen_logratio"]

    @property
    def ends_epoch(self) -> bool:
        return float(self.epoch).is_integer()

    def write(self, file: Path) -> None:
        write_table(file, self.columns, SNAPSHOT_FORMAT, position=json.dumps([self.step, self.epoch]))

    @classmethod
    def read(cls, file: Path) -> "Snapshot":
        columns, notes = read_table(file, SNAPSHOT_FORMAT, ("row", "chosen_logratio", "ches_normalized"))
        return cls(*parse_stored(notes.get("position", ""), tuple[int, float], str(file), ""), columns)


def summary(chosen: np.ndarray, argmin: float | None) -> dict[str, float]:
    """Statistics of the chosen responses' log-ratios. `argmin` is where the generator has its minimum, if anywhere."""
    share_below_0 = (chosen < -NOISE_NATS).mean()
    values = {"mean": chosen.mean(dtype=np.float64), "min": chosen.min(), "share_below_0": share_below_0}
    values |= dict(zip(_QUANTILES, np.quantile(chosen, list(_QUANTILES.values())), strict=True))
    if argmin:
        values["share_below_argmin"] = (chosen < math.log(argmin) - NOISE_NATS).mean()
    # Comparisons with NaN are false, so the shares would wrongly show no displacement.
    is_known = not np.isnan(chosen).any()
    return {name: float(value) if is_known else math.nan for name, value in values.items()}


def monotone_counts(chosen_by_epoch: list[np.ndarray]) -> list[int]:
    """The paper's Table 3: for each epoch, how many chosen responses have fallen in every epoch so far."""
    falls = np.diff(chosen_by_epoch, axis=0, prepend=0) < -NOISE_NATS
    return np.logical_and.accumulate(falls).sum(1).tolist()
