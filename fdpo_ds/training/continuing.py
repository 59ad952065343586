"""Whether a job is the run that a folder holds, and the choices that it takes over from that run."""

import logging
from typing import Any

import numpy as np

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import DamagedError
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.lines import read_lines
from fdpo_ds.runs.record import Record, SkippedLine
from fdpo_ds.training.identity import differences
from fdpo_ds.training.job import Job, prepare_job
from fdpo_ds.training.reference import ScoredPairs
from fdpo_ds.training.settings import TrainSettings

log = logging.getLogger(__name__)

HIGH_CHES = "high CHES"


def changes_since(folder: RunFolder, settings: TrainSettings) -> list[str]:
    """How these settings, and the files that they name, differ from the run that has begun in `folder`."""
    return _changes(folder, prepare_job(settings, folder.read_record().facts.get("world_size", 1), folder), None)


def check_continuable(folder: RunFolder, job: Job, dtype: str | None = None) -> None:
    """Changes nothing. `dtype` is the one in use, where the job's device is known."""
    if not folder.has_checkpoint:
        return
    if changes := _changes(folder, job, dtype):
        raise UserError(
            f"{folder.path} holds checkpoints of a run that differs from this one: {'; '.join(changes)}. "
            "Undo that to continue it, or choose another --output_dir."
        )
    if not folder.metrics.exists():
        raise UserError(
            f"{folder.metrics} is missing. Restore it, or make an empty one to continue without the earlier metrics."
        )


def _changes(folder: RunFolder, job: Job, dtype: str | None) -> list[str]:
    record = folder.read_record()
    dtype = dtype or (record.identity["dtype"] if job.settings.dtype == "auto" else job.settings.dtype)
    return differences(record, job.identity(dtype)) or [
        f"the {role} pairs are the same, but their rows have shifted" for role in _shifted_splits(folder, record, job)
    ]


def _shifted_splits(folder: RunFolder, record: Record, job: Job) -> list[str]:
    if before := record.rows:
        return [role for role, rows in job.row_hashes().items() if before.get(role) != rows]
    # The first release kept no hash. With the same pairs, rows shift when the unusable ones between them do.
    skipped = _skipped(folder)
    if len(skipped) != sum(record.facts.get(f"{role}_skipped", 0) for role in job.data):
        return []
    return [
        role
        for role, data in job.data.items()
        if {line["row"] for line in skipped if line["split"] == role and line["reason"] != HIGH_CHES}
        != {row for row, _ in data.counts.skipped}
    ]


def _skipped(folder: RunFolder) -> list[dict[str, Any]]:
    try:
        return read_lines(folder.skipped, SkippedLine)
    except DamagedError:
        return []


def without_high_ches(split: ScoredPairs, count: int, folder: RunFolder) -> np.ndarray:
    """The positions to keep. Other hardware could rank two pairs the other way, so a run keeps its first choice."""
    dropped = [line["row"] for line in _skipped(folder) if line["reason"] == HIGH_CHES]
    listed = np.flatnonzero(~np.isin(split.pairs.rows, dropped))
    ranked = np.sort(np.argsort(split.ches[:, 1].numpy(), kind="stable")[:count])
    if first_choice := folder.read_record().facts.get("train_fingerprint"):
        for kept in (listed, ranked):
            if split.pairs[kept].fingerprint() == first_choice:
                return kept
        log.warning("skipped.jsonl is damaged, and CHES now ranks some pairs otherwise. The run follows the new order.")
    return ranked
