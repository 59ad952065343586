"""Whether a job is the run that a folder holds, and the choices that it takes over from that run."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fdpo_ds.engine.job import Job, prepare_job
from fdpo_ds.engine.reference import ScoredPairs
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.storage import DamagedError
from fdpo_ds.tracking.folder import check_metrics_exist, differences, has_checkpoint, refuse_changes
from fdpo_ds.tracking.record_schema import SkippedLine
from fdpo_ds.tracking.records import RunRecords
from fdpo_ds.tracking.runs import read_lines, read_record

log = logging.getLogger(__name__)

HIGH_CHES = "high CHES"


def changes_since(folder: Path, settings: TrainSettings) -> list[str]:
    """How these settings, and the files that they name, differ from the run that has begun in `folder`."""
    ranks = read_record(folder)["facts"].get("world_size", 1)
    return _changes(folder, prepare_job(settings, ranks, folder), None)


def check_continuable(folder: Path, job: Job, dtype: str | None = None) -> None:
    """Changes nothing. `dtype` is the one in use, where the job's device is known."""
    if has_checkpoint(folder):
        refuse_changes(folder, _changes(folder, job, dtype))
        check_metrics_exist(folder)


def _changes(folder: Path, job: Job, dtype: str | None) -> list[str]:
    dtype = dtype or (read_record(folder)["identity"]["dtype"] if job.settings.dtype == "auto" else job.settings.dtype)
    return differences(folder, job.identity(dtype)) or [
        f"the {role} pairs are the same, but their rows have shifted" for role in _shifted_splits(folder, job)
    ]


def _shifted_splits(folder: Path, job: Job) -> list[str]:
    record = read_record(folder)
    if before := record.get("rows"):
        return [role for role, rows in job.row_hashes().items() if before.get(role) != rows]
    # The first release kept no hash. With the same pairs, rows shift when the unusable ones between them do.
    skipped = _skipped(folder)
    if len(skipped) != sum(record["facts"].get(f"{role}_skipped", 0) for role in job.data):
        return []
    return [
        role
        for role, data in job.data.items()
        if {line["row"] for line in skipped if line["split"] == role and line["reason"] != HIGH_CHES}
        != {row for row, _ in data.account.skipped}
    ]


def _skipped(folder: Path) -> list[dict[str, Any]]:
    try:
        return read_lines(folder / "skipped.jsonl", SkippedLine)
    except DamagedError:
        return []


def without_high_ches(split: ScoredPairs, count: int, records: RunRecords) -> np.ndarray:
    """The positions to keep. Other hardware could rank two pairs the other way, so a run keeps its first choice."""
    dropped = [line["row"] for line in _skipped(records.folder) if line["reason"] == HIGH_CHES]
    listed = np.flatnonzero(~np.isin(split.pairs.rows, dropped))
    ranked = np.sort(np.argsort(split.ches[:, 1].numpy(), kind="stable")[:count])
    if first_choice := records.facts.get("train_fingerprint"):
        for kept in (listed, ranked):
            if split.pairs[kept].fingerprint() == first_choice:
                return kept
        log.warning("skipped.jsonl is damaged, and CHES now ranks some pairs otherwise. The run follows the new order.")
    return ranked
