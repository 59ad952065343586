"""A run's records, and reading them back."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import DamagedError, atomically, parse_stored, read_stored
from fdpo_ds.tracking import results
from fdpo_ds.tracking.displacement import Snapshot, snapshot_folder
from fdpo_ds.tracking.record_schema import DisplacedLine, Record, StepLine

RECORD_VERSION = 1
MOST_DISPLACED, MOST_DISPLACED_IN_STEPS = "most_displaced.jsonl", "most_displaced_in_steps.jsonl"
RECORDS: tuple[str, ...] = ("run.json", "metrics.jsonl", "skipped.jsonl", MOST_DISPLACED, MOST_DISPLACED_IN_STEPS)
RECORDS += ("logratios", results.FOLDER)
"""What RECORD_VERSION covers, and all that a report needs."""


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    settings: dict[str, Any]
    identity: dict[str, Any]
    facts: dict[str, Any]
    steps: list[dict[str, float]]
    snapshots: list[Snapshot]
    """Of the training pairs, by step."""
    most_displaced: list[dict[str, Any]]
    most_displaced_in_steps: list[dict[str, Any]]
    evaluations: list[results.Result]
    failure: str | None
    """Why the run could not go on, if its weights or gradients were not finite."""

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]["step"]) if self.steps else 0

    @classmethod
    def read(cls, folder: Path, name: str | None = None) -> "Run":
        record = read_record(folder)
        try:
            return cls(
                name or record["settings"]["run_name"] or folder.resolve().name,
                record["settings"],
                record["identity"],
                record["facts"],
                read_lines(folder / "metrics.jsonl", StepLine),
                _snapshots(folder, record),
                read_lines(folder / MOST_DISPLACED, DisplacedLine),
                read_lines(folder / MOST_DISPLACED_IN_STEPS, DisplacedLine),
                list(map(results.Result.read, results.result_files(folder))),
                record.get("failure"),
            )
        except (OSError, DamagedError) as error:
            problem = first_line(error).rstrip(". ")
            raise UserError(
                f"The records in {folder} are damaged: {problem}. Move that file away, or leave this run out."
            ) from None


def _snapshots(folder: Path, record: dict[str, Any]) -> list[Snapshot]:
    by_step, pairs = {}, record["identity"]["track_pairs"] or record["facts"].get("train_pairs")
    for file in snapshot_folder(folder, "train").glob("*.parquet"):
        snapshot = Snapshot.read(file)
        if len(snapshot.chosen) != pairs:
            raise DamagedError(f"{file} holds {len(snapshot.chosen)} pairs, and the run tracks {pairs}.")
        by_step[snapshot.step] = snapshot
    return [by_step[step] for step in sorted(by_step)]


def read_record(folder: Path) -> dict[str, Any]:
    copies = sorted(folder.glob("checkpoints/step-*/run.json"))
    way_out = f"Restore it{f' from {copies[-1]}' if copies else ''}, or use another folder."
    record: dict[str, Any] = read_stored(folder / "run.json", Record, way_out, RECORD_VERSION)
    if not record["facts"] and whole_lines(folder / "metrics.jsonl"):
        raise DamagedError(f"{folder / 'run.json'} is damaged (facts: empty, though training has begun). {way_out}")
    settings, identity = record["settings"], record["identity"]
    # The first release wrote null for all, and kept a number in the identity even if it covered every pair.
    if settings.get("track_pairs") is None:
        settings["track_pairs"] = "all"
    if identity["track_pairs"] is not None and record["facts"]:
        identity["track_pairs"] = sample_size(identity["track_pairs"], record["facts"]["train_pairs"])
    return record


def sample_size(track_pairs: int | str, pairs: int) -> int | None:
    """None if the snapshots hold all training pairs."""
    return track_pairs if isinstance(track_pairs, int) and track_pairs < pairs else None


def write_record(folder: Path, record: dict[str, Any]) -> None:
    with atomically(folder / "run.json") as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n")


def whole_lines(file: Path) -> list[bytes]:
    """A run that is still going, or was killed, may be in the middle of its last line."""
    *lines, last = file.read_bytes().split(b"\n") if file.exists() else [b""]
    with suppress(ValueError):
        json.loads(last)
        lines.append(last)
    return lines


def read_lines(file: Path, schema: Any) -> list[Any]:
    lines = enumerate(whole_lines(file), 1)
    return [parse_stored(line, schema, f"{file}, line {number}", "") for number, line in lines if line.strip()]


def sound_steps(lines: list[bytes]) -> list[dict[str, Any]]:
    """Those lines of metrics.jsonl that are not damaged."""
    steps: list[dict[str, Any]] = []
    for line in lines:
        with suppress(DamagedError):
            steps.append(parse_stored(line, StepLine, "", ""))
    return steps


def run_folders(path: Path) -> list[Path]:
    """The folder itself if it is a run's, else the runs in it."""
    records = [path / "run.json"] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
    return [record.parent.resolve() for record in records]
