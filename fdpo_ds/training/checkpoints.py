"""Checkpoints that any number of ranks, under any stage or placement, can continue from.

A checkpoint is a folder of safetensors files and a manifest. For each trainable parameter, by name, it holds the
float32 weight and Adam's two moments, whole and flattened. It appears under its name only once it is complete.
"""

import json
import logging
import os
import shutil
import socket
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import DamagedError, hash_files, publish, read_stored, unused_path
from fdpo_ds.engine.placement import Placement
from fdpo_ds.engine.state import read_state, restore_state
from fdpo_ds.engine.world import World
from fdpo_ds.runs.folder import RunFolder

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
SHARING_PATIENCE_SECONDS = 70
_FILE_BYTES = 2**30


@dataclass
class Progress:
    """All of a run's state that is not a tensor. Batches and dropout follow from the seed and the step."""

    step: int = 0
    nonfinite_steps: int = 0
    nonfinite_in_a_row: int = 0
    metrics: dict[str, int | float] = field(default_factory=dict)
    """This step's metrics, in case the run stopped before they reached metrics.jsonl."""
    hardware: dict[str, Any] = field(default_factory=dict)
    """The engine's facts. On the same hardware a resumed run keeps the token budget, so that it rounds the same."""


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
            restore_state(placement, stored, applied_steps)


def check_shared(world: World, folder: Path) -> None:
    """Every rank writes its part of a checkpoint there, and a resumed run reads them all."""
    if world.size == 1:
        return
    mark = folder / world.on_rank_0(lambda: f".shared-{os.urandom(4).hex()}.partial")
    world.on_rank_0(mark.touch)
    # A network filesystem can take a while to show a new file.
    deadline = time.monotonic() + SHARING_PATIENCE_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = sorted({host for host, sees in world.gather((socket.gethostname(), mark.exists())) if not sees})
    world.on_rank_0(mark.unlink)
    if blind:
        raise UserError(
            f"{folder} is not the same folder on {', '.join(blind)}. Put --output_dir on a shared filesystem."
        )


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
        """Older checkpoints are deleted only after this one is complete, so a full disk loses nothing."""
        world, target = self._world, self._folder / f"step-{progress.step}"
        draft = target.with_name(f".{target.name}.partial")
        writer = _Writer(draft, f"rank{world.rank}")
        for turn, (key, tensor) in enumerate(read_state(placement) if progress.step > progress.nonfinite_steps else ()):
            if turn % world.size == world.rank:
                writer.add(key, tensor)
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
            # A spare copy, because a run cannot be resumed without its run.json.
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
    """Remembers a write error instead of raising it, because this rank must still join the others' collectives."""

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


def _read_manifest(folder: Path) -> _Manifest | None:
    try:
        manifest = read_stored(folder / "manifest.json", _Manifest, "", CHECKPOINT_VERSION)
    except DamagedError:
        return None
    progress = manifest.progress
    has_tensors = bool(manifest.files) or progress.step == progress.nonfinite_steps
    return manifest if has_tensors and folder.name == f"step-{progress.step}" else None
