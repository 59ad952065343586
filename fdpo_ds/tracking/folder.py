"""A run's output folder: its name, and bringing it back to an earlier step."""

import logging
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically, hash_values, unused_path
from fdpo_ds.tracking.runs import RECORDS

log = logging.getLogger(__name__)


def default_output_dir(recipe: dict[str, Any]) -> Path:
    """The same command gets the same folder until its run has finished, so that it resumes."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9_]+', '-', recipe['divergence'])[:40]}-{hash_values(recipe)[:8]}"
    return next(path for n in count(1) if not ((path := Path(stem if n == 1 else f"{stem}-{n}")) / "final").exists())


def refuse_finished(folder: Path) -> None:
    if (folder / "final").exists():
        raise UserError(f"{folder} holds a finished run, which is never overwritten. Choose another --output_dir.")


def remove_drafts(folder: Path) -> None:
    """What a killed run was in the middle of writing."""
    for place in ("", "checkpoints/", "report/", "logratios/", "logratios/*/"):
        for draft in folder.glob(f"{place}.*.partial"):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def set_aside(folder: Path) -> None:
    """Makes room for a new run, where another left records and no checkpoint."""
    if (folder / "metrics.jsonl").exists():
        aside = unused_path(folder / "unfinished")
        aside.mkdir()
        for path in [*(folder / name for name in RECORDS), *folder.glob("epoch-*")]:
            with suppress(FileNotFoundError):
                path.rename(aside / path.name)
        log.info("Starting over. The records of another, unfinished run are in %s.", aside)


def rewind(folder: Path, step: int, steps_per_epoch: int) -> int:
    """Removes what was recorded after `step`, since it will be made again. Returns the last step that is left."""
    metrics = folder / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1][:step] if metrics.exists() else []
    with atomically(metrics) as draft:
        draft.write_text("".join(f"{line}\n" for line in lines))
    for path in [*folder.glob("epoch-*"), *folder.glob("logratios/**/*.parquet")]:
        found = re.fullmatch(r"(epoch|step)-(\d+)(\.parquet)?", path.name)
        if found and int(found[2]) * (steps_per_epoch if found[1] == "epoch" else 1) > len(lines):
            path.rename(path.with_name(f".{path.name}.partial"))
    remove_drafts(folder)
    return len(lines)
