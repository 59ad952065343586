"""The rows' numeric columns, as a loss reads them."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.data.columns import find_column
from fdpo_ds.data.pack import to_device
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.named_columns import FindRow, check_named_columns
from fdpo_ds.engine.scores import token_counts
from fdpo_ds.objective.loss import Objective, Scores


class _MissingColumn(UserError, KeyError):
    """A KeyError too, so that `in` and `get` work on the columns."""

    __str__ = ValueError.__str__


class Columns(Mapping[str, Tensor]):
    """A column is checked and moved to the device when it is first read, so one that no loss reads may have gaps."""

    def __init__(self, pairs: Pairs, device: torch.device | str = "cpu") -> None:
        self._pairs, self._device = pairs, torch.device(device)
        self._read: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._read:
            self._read[name] = to_device(torch.tensor(self._checked(name)), self._device)
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs.columns)

    def __len__(self) -> int:
        return len(self._pairs.columns)

    def _checked(self, name: str) -> np.ndarray:
        if (values := find_column(self._pairs.columns, name)) is None:
            known = f"The numeric columns are {', '.join(self)}." if self else "No column is numeric."
            raise _MissingColumn(f"The loss reads the column {name!r}, which the pairs lack. {known}")
        if not (is_finite := np.isfinite(values)).all():
            raise UserError(
                f"The loss reads the column {name!r}, and row {self._pairs.rows[is_finite.argmin()]} has no finite "
                "number there. Give that row a number, or remove it."
            )
        return values


@torch.no_grad()
def check_columns(objective: Objective, pairs: Pairs, find_row: FindRow | None = None) -> None:
    """Makes a bad column stop every rank, and before any work is done."""
    check_named_columns(pairs, objective.settings, find_row)
    if len(pairs) and objective.settings.own_losses:
        # Only running a user's function shows which columns it reads, so it runs on made-up log-probs.
        counts = token_counts(pairs)
        logps = -counts.float()
        scores = Scores(logps, logps, torch.zeros_like(logps))
        objective.losses(scores, scores, counts, Columns(pairs))
