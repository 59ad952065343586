"""A run's output folder: its name, whether it holds this run, and bringing it back to an earlier step."""

import json
import logging
import os
import re
import shutil
from itertools import chain, count
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically, hash_values, unused_path
from fdpo_ds.tracking import step_logratios
from fdpo_ds.tracking.runs import RECORDS, read_record, sound_steps, whole_lines

log = logging.getLogger(__name__)


def is_finished(folder: Path) -> bool:
    return (folder / "final").exists()


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*"))


def scoring_folder(folder: Path, step: int) -> Path:
    """Where the passes that follow a step keep what they have scored so far."""
    return folder / "checkpoints" / f"scoring-after-step-{step}"


def default_output_dir(recipe: dict[str, Any]) -> Path:
    """The same command gets the same folder until its run has finished, so that it resumes."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9_]+', '-', recipe['divergence'])[:40]}-{hash_values(recipe)[:8]}"
    # The finished runs before it may have been moved away.
    existing = (path for path in sorted(Path().glob(f"{stem}*")) if re.fullmatch(rf"{stem}(-\d+)?", str(path)))
    numbered = (Path(stem if n == 1 else f"{stem}-{n}") for n in count(1))
    return next(path for path in chain(filter(has_checkpoint, existing), numbered) if not is_finished(path))


def check_usable(folder: Path) -> None:
    if is_finished(folder):
        raise UserError(f"{folder} holds a finished run, which is never overwritten. Choose another --output_dir.")
    if any(folder.glob("checkpoints/step-*/run.json")):
        read_record(folder)
    if not (folder / "run.json").exists() and (taken := _outputs(folder) + list(folder.glob("checkpoints"))):
        raise UserError(f"{taken[0]} is not from a run of fdpo_ds, and would be replaced. Choose another --output_dir.")
    if not os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK):
        raise UserError(f"Cannot write to {folder}. Choose another --output_dir.")


def differences(folder: Path, identity: dict[str, Any]) -> list[str]:
    """How the run in `folder` differs from one with this identity: all that decides the result."""
    if not (folder / "run.json").exists():
        return []
    record = read_record(folder)
    # An identity leaves out the newer settings that are at their defaults. A dry run does not know the dtype.
    before, now = record["settings"] | record["identity"], {"dtype": record["identity"]["dtype"]} | identity

    def shown(name: str, value: Any) -> str:
        return str(value) if value is not None else "all" if name == "track_pairs" else "not set"

    return [
        f"the {name} changed" if " " in name else f"--{name} was {shown(name, was)} and is {shown(name, now.get(name))}"
        for name in now | record["identity"]
        if (was := before.get(name)) != now.get(name)
    ]


def refuse_changes(folder: Path, changes: list[str]) -> None:
    if changes and has_checkpoint(folder):
        raise UserError(
            f"{folder} holds checkpoints of a run that differs from this one: {'; '.join(changes)}. "
            "Undo that to continue it, or choose another --output_dir."
        )


def check_metrics_exist(folder: Path) -> None:
    if has_checkpoint(folder) and not (file := folder / "metrics.jsonl").exists():
        raise UserError(f"{file} is missing. Restore it, or make an empty one to continue without the earlier metrics.")


def _outputs(folder: Path) -> list[Path]:
    patterns = (*RECORDS, step_logratios.FOLDER, "report", "epoch-[0-9]*")
    return [path for pattern in patterns for path in folder.glob(pattern)]


def remove_drafts(folder: Path) -> None:
    """What a killed run was in the middle of writing."""
    for place in ("", "checkpoints/", "report/", "logratios/", "logratios/*/", f"{step_logratios.FOLDER}/"):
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

    def is_later(path: Path) -> bool:
        found = re.fullmatch(r"(?:from-)?(epoch|step)-(\d+)(\.parquet)?", path.name)
        return found is not None and int(found[2]) * (steps_per_epoch if found[1] == "epoch" else 1) > step

    patterns = ("epoch-*", "logratios/**/*.parquet", f"{step_logratios.FOLDER}/*.parquet", "evaluations/step-*")
    later = [path for pattern in patterns for path in folder.glob(pattern) if is_later(path)]
    if any(path.is_dir() for path in later):
        # Their checkpoints are gone, so these models may be all that is left of days of training.
        aside = unused_path(folder / "unfinished")
        for path in later:
            (aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(aside / path.relative_to(folder))
        for path in folder.glob("metrics.jsonl"):
            shutil.copy(path, aside)
        log.warning("Going back to step %d. The later models and their records are in %s.", step, aside)
    for path in later:
        path.unlink(missing_ok=True)
    for path in set(folder.glob("checkpoints/scoring-*")) - {scoring_folder(folder, step)}:
        shutil.rmtree(path)
    return _rewind_metrics(folder / "metrics.jsonl", step)


def _rewind_metrics(file: Path, step: int) -> int:
    lines = [line for line in whole_lines(file) if line.strip()]
    sound = {one["step"]: one for one in sound_steps(lines)}
    if len(sound) < len(lines):
        copy = shutil.copy(file, unused_path(file.with_name(f"damaged-{file.name}")))
        log.warning("%s has damaged lines, which are left out. It is kept as %s.", file, copy)
    # The checkpoint has its own step's metrics.
    if lost := len(set(range(1, step)) - sound.keys()):
        log.warning("%s lacks %d of the steps before the checkpoint. The run goes on without them.", file, lost)
    kept = sorted(number for number in sound if number <= step)
    with atomically(file) as draft:
        draft.write_text("".join(json.dumps(sound[number]) + "\n" for number in kept))
    return max(kept, default=0)
