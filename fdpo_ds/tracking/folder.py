"""A run's output folder: its name, and bringing it back to an earlier step."""

import logging
import os
import re
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically, hash_values, unused_path
from fdpo_ds.tracking.runs import RECORDS, read_record

log = logging.getLogger(__name__)


def is_finished(folder: Path) -> bool:
    return (folder / "final").exists()


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*"))


def default_output_dir(recipe: dict[str, Any]) -> Path:
    """The same command gets the same folder until its run has finished, so that it resumes."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9_]+', '-', recipe['divergence'])[:40]}-{hash_values(recipe)[:8]}"
    return next(path for n in count(1) if not is_finished(path := Path(stem if n == 1 else f"{stem}-{n}")))


def check_usable(folder: Path) -> None:
    if is_finished(folder):
        raise UserError(f"{folder} holds a finished run, which is never overwritten. Choose another --output_dir.")
    if not (folder / "run.json").exists() and (taken := _outputs(folder) + list(folder.glob("checkpoints"))):
        raise UserError(f"{taken[0]} is not from a run of fdpo_ds, and would be replaced. Choose another --output_dir.")
    if not os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK):
        raise UserError(f"Cannot write to {folder}. Choose another --output_dir.")


def differences(folder: Path, identity: dict[str, Any]) -> list[str]:
    """How the run in `folder` differs from one with this identity: all that decides the result."""
    before = read_record(folder)["identity"] if (folder / "run.json").exists() else {}
    return [
        f"the {name} changed" if " " in name else f"--{name} was {before[name]} and is {now}"
        for name, now in identity.items()
        if before.get(name, now) != now
    ]


def check_same_run(folder: Path, identity: dict[str, Any]) -> None:
    if has_checkpoint(folder) and (changes := differences(folder, identity)):
        raise UserError(
            f"{folder} holds checkpoints of a run that differs from this one: {'; '.join(changes)}. "
            "Undo that to continue it, or choose another --output_dir."
        )


def _outputs(folder: Path) -> list[Path]:
    return [path for pattern in (*RECORDS, "report", "epoch-[0-9]*") for path in folder.glob(pattern)]


def remove_drafts(folder: Path) -> None:
    """What a killed run was in the middle of writing."""
    for place in ("", "checkpoints/", "report/", "logratios/", "logratios/*/"):
        for draft in folder.glob(f"{place}.*.partial"):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def set_aside(folder: Path) -> None:
    """Makes room for a new run, where another left records and no checkpoint."""
    if _outputs(folder) not in ([], [folder / "run.json"]):
        aside = unused_path(folder / "unfinished")
        aside.mkdir()
        # run.json goes last, so that a kill in between leaves a folder that is still known as ours.
        for path in reversed(_outputs(folder)):
            path.rename(aside / path.name)
        log.info("Starting over. The records of another, unfinished run are in %s.", aside)


def rewind(folder: Path, step: int, steps_per_epoch: int) -> int:
    """Takes out what was recorded after `step`, since it will be made again. Returns the last step that is left."""
    metrics = folder / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1][:step] if metrics.exists() else []

    def is_later(path: Path) -> bool:
        found = re.fullmatch(r"(epoch|step)-(\d+)(\.parquet)?", path.name)
        return found is not None and int(found[2]) * (steps_per_epoch if found[1] == "epoch" else 1) > len(lines)

    patterns = ("epoch-*", "logratios/**/*.parquet", "evaluations/step-*")
    later = [path for pattern in patterns for path in folder.glob(pattern) if is_later(path)]
    if any(path.is_dir() for path in later):
        # Their checkpoints are gone, so these models may be all that is left of days of training.
        aside = unused_path(folder / "unfinished")
        for path in later:
            (aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(aside / path.relative_to(folder))
        for path in folder.glob(metrics.name):
            shutil.copy(path, aside)
        log.warning("Going back to step %d. The later models and their records are in %s.", step, aside)
    for path in later:
        path.unlink(missing_ok=True)
    with atomically(metrics) as draft:
        draft.write_text("".join(f"{line}\n" for line in lines))
    return len(lines)
