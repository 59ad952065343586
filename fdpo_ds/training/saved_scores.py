"""A scoring pass that is saved as it goes, so that it continues where it was killed."""

import time
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fdpo_ds.common.stopping import StopSignal
from fdpo_ds.common.storage import atomically
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.scores import has_confidence, unscored

SAVE_SECONDS = 10


def complete_scores(engine: PreferenceEngine, pairs: Pairs, scores: Tensor, file: Path, title: str) -> None:
    saved_at = time.monotonic()
    try:
        for _ in engine.score_into(scores, pairs, title):
            StopSignal.has_made_progress = True
            if engine.world.rank == 0 and time.monotonic() - saved_at >= SAVE_SECONDS:
                _write(file, scores)
                saved_at = time.monotonic()
    finally:
        if engine.world.rank == 0:
            _write(file, scores)


def read_scores(file: Path, count: int, with_confidence: bool = False) -> Tensor:
    """In the layout of engine/scores.py. A pair that is not scored yet is NaN, as all are in a damaged file."""
    empty = unscored(count, with_confidence)
    try:
        stored = load(file.read_bytes())
        if stored["scores"].shape == empty.shape and torch.equal(stored["checksum"], _checksum(stored["scores"])):
            return stored["scores"]
    except (OSError, SafetensorError, KeyError):
        pass
    return empty


def _checksum(scores: Tensor) -> Tensor:
    return torch.tensor(list(xxhash.xxh3_128_digest(scores.numpy().tobytes())), dtype=torch.uint8)


def _write(file: Path, scores: Tensor) -> None:
    # Another job may be filling the same file. What it has scored stays.
    merged = scores.where(~scores.isnan(), read_scores(file, scores.shape[1], has_confidence(scores)))
    with atomically(file) as staged:
        staged.write_bytes(save({"scores": merged, "checksum": _checksum(merged)}))
