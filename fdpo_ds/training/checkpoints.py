"""Checkpoints that any number of ranks, under any stage or placement, can continue from.

A checkpoint is a folder of safetensors files and a manifest. For each trainable parameter, by name, it holds the
float32 weight and Adam's two moments, whole and flattened. It appears under its name only once it is complete.
"""

import json
import logging
import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import DamagedError, hash_files, publish, read_stored, unused_path
from fdpo_ds.engine import zero
from fdpo_ds.engine.placement import Placement
from fdpo_ds.engine.world import World
from fdpo_ds.runs.folder import RunFolder

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
_FILE_BYTES = 2**30


@dataclass
class Progress:
    """All of a run's state that is not a tensor. Batches and dropout follow from the seed and the step."""

    step: int = 0
    nonfinite_steps: int = 0
    nonfinite_in_a_row: int = 0
    metrics: dict[str, int | float] = field(default_factory=dict)
    """The step's own, in case the run stopped before they were recorded."""
    hardware: dict[str, Any] = field(default_factory=dict)
    """What the engine chose. On the same hardware it must choose the same again, or the rounding would differ."""


@dataclass(frozen=True)
class _Manifest:
    format: int
    progress: Progress
    files: dict[str, str]
    """Each file's hash, by its name."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    files: list[str]

    def restore(self, placement: Placement) -> None:
        applied_steps = self.progress.step - self.progress.nonfinite_steps
        if not applied_steps:
            return
        with ExitStack() as stack:
            opened = [stack.enter_context(safe_open(self.folder / name, "pt")) for name in self.files]
            stored = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118

            def load(kind: str) -> None:
                for master, members in placement.masters():
                    parts = [stored[f"{kind}/{name}"] for name in members]
                    zero.write_state(
                        master, kind, parts[0] if len(parts) == 1 else torch.cat([part[:] for part in parts])
                    )

            load("weight")
            # DeepSpeed makes Adam's state, and copies the masters into the model, only in a step.
            placement.step_in_place()
            zero.link_moments(placement.deepspeed)
            for kind in zero.MOMENTS:
                load(kind)
        zero.set_steps_taken(placement.deepspeed, applied_steps)


class Checkpoints:
    """Every method is called by all ranks."""

    def __init__(self, run: RunFolder, world: World, limit: int) -> None:
        self._folder, self._record, self._world, self._limit = run.checkpoints, run.record_file, world, limit

    def _newest_first(self) -> list[Path]:
        folders = [path for path in self._folder.glob("step-*") if path.name.removeprefix("step-").isdigit()]
        return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)

    def newest_whole(self) -> Checkpoint | None:
        world = self._world
        for folder in world.on_rank_0(self._newest_first):
            manifest = world.on_rank_0(partial(_read_manifest, folder))
            own = list(manifest.files.items())[world.rank :: world.size] if manifest else []
            is_whole = all((folder / name).exists() and hash_files([folder / name]) == digest for name, digest in own)
            if world.least(int(is_whole)) and manifest:
                return Checkpoint(folder, manifest.progress, list(manifest.files))
        return None

    def set_aside_newer(self, newest_whole: Checkpoint | None) -> None:
        def set_aside() -> None:
            for folder in self._newest_first():
                if newest_whole and folder == newest_whole.folder:
                    return
                log.warning("The checkpoint %s is damaged, so it is set aside.", folder)
                folder.rename(unused_path(folder.with_name(f"damaged-{folder.name}")))

        self._world.on_rank_0(set_aside)

    def save(self, placement: Placement, progress: Progress) -> None:
        """Older checkpoints go only after this one is whole, so a full disk loses nothing."""
        world, target = self._world, self._folder / f"step-{progress.step}"
        draft = target.with_name(f".{target.name}.partial")
        writer, turn = _Writer(draft, f"rank{world.rank}"), 0
        zero.link_moments(placement.deepspeed)
        kinds = ("weight", *zero.MOMENTS) if progress.step > progress.nonfinite_steps else ()
        for kind in kinds:
            for master, members in placement.masters():
                parts = zero.read_state(master, kind).flatten().split(list(members.values()))
                for name, part in zip(members, parts, strict=True):
                    if (turn := turn + 1) % world.size == world.rank:
                        writer.add(f"{kind}/{name}", part)
        writer.flush()
        outcomes = world.gather((writer.files, writer.problem))
        world.on_rank_0(lambda: self._complete(draft, target, progress, outcomes))

    def _complete(self, draft: Path, target: Path, progress: Progress, outcomes: list[Any]) -> None:
        try:
            if problem := next((problem for _, problem in outcomes if problem), None):
                raise problem
            files = {name: digest for own, _ in outcomes for name, digest in own.items()}
            draft.mkdir(parents=True, exist_ok=True)
            manifest = asdict(_Manifest(CHECKPOINT_VERSION, progress, files))
            (draft / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
            # No run can continue without it.
            if self._record.exists():
                shutil.copyfile(self._record, draft / self._record.name)
            publish(draft, target)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"Cannot write {target}: {error.strerror}. Earlier checkpoints are intact: make room, "
                "then run the same command again."
            ) from None
        for old in self._newest_first()[self._limit :] if self._limit else ():
            # Renamed first, so that a kill cannot leave half a checkpoint under its name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))


class _Writer:
    """Keeps a failure for later, because this rank must stay in the other ranks' collectives."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._waiting: dict[str, Tensor] = {}
        self._bytes = 0
        self.files: dict[str, str] = {}
        self.problem: OSError | None = None

    def add(self, key: str, tensor: Tensor) -> None:
        self._waiting[key] = tensor.to("cpu", copy=True)
        self._bytes += tensor.nbytes
        if self._bytes >= _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting and not self.problem:
            file = self._folder / f"{self._prefix}-{len(self.files)}.safetensors"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                file.write_bytes(save(self._waiting))
                self.files[file.name] = hash_files([file])
            except OSError as error:
                self.problem = error
        self._waiting, self._bytes = {}, 0


def weights_are_finite(placement: Placement) -> bool:
    """The same on all ranks, since each reads the whole of every master."""
    checks = [zero.read_state(master, "weight").isfinite().all() for master, _ in placement.masters()]
    return bool(torch.stack(checks).all())


def _read_manifest(folder: Path) -> _Manifest | None:
    try:
        manifest = read_stored(folder / "manifest.json", _Manifest, "", CHECKPOINT_VERSION)
    except DamagedError:
        return None
    progress = manifest.progress
    has_tensors = bool(manifest.files) or progress.step == progress.nonfinite_steps
    return manifest if has_tensors and folder.name == f"step-{progress.step}" else None
