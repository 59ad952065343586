"""A run's records, and reading them back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import atomically
from fdpo_ds.tracking import results
from fdpo_ds.tracking.displacement import Snapshot, snapshot_folder

RECORD_VERSION = 1
RECORDS = ("run.json", "metrics.jsonl", "skipped.jsonl", "most_displaced.jsonl", "logratios", results.FOLDER)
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
    evaluations: list[results.Result]

    @classmethod
    def read(cls, folder: Path, name: str | None = None) -> "Run":
        record = read_record(folder)
        try:
            by_step = {one.step: one for one in map(Snapshot.read, snapshot_folder(folder, "train").glob("*.parquet"))}
            return cls(
                name or record["settings"]["run_name"] or folder.resolve().name,
                record["settings"],
                record["identity"],
                record["facts"],
                read_lines(folder / "metrics.jsonl"),
                [by_step[step] for step in sorted(by_step)],
                read_lines(folder / "most_displaced.jsonl"),
                list(map(results.Result.read, results.result_files(folder))),
            )
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise UserError(f"The records in {folder} are damaged: {first_line(error)}. Leave this run out.") from None


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "run.json").read_text())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {folder / 'run.json'}: {first_line(error)}. Restore it, or use another folder."
        ) from None
    if version > RECORD_VERSION:
        raise UserError(f"{folder} was written by a later fdpo_ds. Upgrade to read it.")
    return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    with atomically(folder / "run.json") as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n")


def read_lines(file: Path) -> list[Any]:
    """A run that is still going, or was killed, may be in the middle of its last line."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1] if line.strip()] if file.exists() else []


def run_folders(path: Path) -> list[Path]:
    """The folder itself if it is a run's, else the runs in it."""
    records = [path / "run.json"] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
    return [record.parent.resolve() for record in records]
