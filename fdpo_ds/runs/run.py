"""All that a run has recorded, read into memory for a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdpo_ds.common.errors import UserError, first_line
from fdpo_ds.common.storage import DamagedError
from fdpo_ds.runs.displacement import Snapshot
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.lines import read_lines
from fdpo_ds.runs.record import DisplacedLine, Record, StepLine
from fdpo_ds.runs.results import Result


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    record: Record
    settings: dict[str, Any]
    steps: list[dict[str, float]]
    snapshots: list[Snapshot]
    """Of the training pairs, ordered by step."""
    most_displaced: list[dict[str, Any]]
    most_displaced_in_steps: list[dict[str, Any]]
    evaluations: list[Result]

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]["step"]) if self.steps else 0

    @classmethod
    def read(cls, path: Path, name: str | None = None) -> "Run":
        folder = RunFolder(path)
        record = folder.read_record()
        try:
            return cls(
                name or record.settings["run_name"] or path.resolve().name,
                record,
                record.settings,
                read_lines(folder.metrics, StepLine),
                _snapshots(folder, record),
                read_lines(folder.most_displaced, DisplacedLine),
                read_lines(folder.most_displaced_in_steps, DisplacedLine),
                list(map(Result.read, folder.result_files())),
            )
        except (OSError, DamagedError) as error:
            problem = first_line(error).rstrip(". ")
            raise UserError(
                f"The records in {path} are damaged: {problem}. Move that file away, or leave this run out."
            ) from None


def _snapshots(folder: RunFolder, record: Record) -> list[Snapshot]:
    by_step, pairs = {}, record.sample_size or record.facts.get("train_pairs")
    for file in folder.snapshot_files("train"):
        snapshot = Snapshot.read(file)
        if len(snapshot.chosen) != pairs:
            raise DamagedError(f"{file} holds {len(snapshot.chosen)} pairs, and the run tracks {pairs}.")
        by_step[snapshot.step] = snapshot
    return [by_step[step] for step in sorted(by_step)]
