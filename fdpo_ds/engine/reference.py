"""The reference pass: run once, before the policy loads, and cached on disk."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fdpo_ds.cluster import StopSignal
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.checks import check_lengths
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.model.devices import release_memory
from fdpo_ds.model.families import is_quantized, obstacle_to_packing
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.loading import outline_model
from fdpo_ds.model.scorer import numerics
from fdpo_ds.storage import atomically, hash_values

log = logging.getLogger(__name__)

CACHE_VERSION = 1
SAVE_SECONDS = 10


@dataclass(frozen=True, eq=False)
class ScoredPairs:
    """Pairs with what the reference makes of them. Both tensors are [pairs, 2]."""

    pairs: Pairs
    logps: Tensor
    ches: Tensor

    def __getitem__(self, positions: np.ndarray) -> "ScoredPairs":
        return ScoredPairs(self.pairs[positions], self.logps[positions], self.ches[positions])

    def columns(self, logp_prefix: str = "") -> dict[str, np.ndarray]:
        names = [f"{logp_prefix}chosen_logp", f"{logp_prefix}rejected_logp"]
        names += ["prompt_tokens", "chosen_tokens", "rejected_tokens", "ches", "ches_normalized"]
        values = [*self.logps.T.numpy(), *self.pairs.lengths.T, *self.ches.T.numpy()]
        return {"row": self.pairs.rows} | dict(zip(names, values, strict=True))


def reference_pass(
    files: ModelFiles,
    splits: dict[str, Pairs],
    file: DeepSpeedFile,
    settings: EngineSettings,
    cache_dir: Path,
    title: str = "Reference",
) -> dict[str, ScoredPairs]:
    """The model loads only if a split is not cached, and is gone afterwards."""
    world = World.join()
    outline = outline_model(files)
    for pairs in splits.values():
        check_lengths(outline, pairs)
    is_packed = settings.scoring_path == "auto" and not obstacle_to_packing(outline)

    def cache_files() -> list[Path]:
        model = files.fingerprint, numerics(world.device, world.dtype(settings.dtype), is_packed, is_quantized(outline))
        folder = cache_dir / "reference" / f"v{CACHE_VERSION}"
        return [folder / f"{hash_values(model, pairs.fingerprint())}.safetensors" for pairs in splits.values()]

    results, engine = {}, None
    for (role, pairs), cache_file in zip(splits.items(), world.on_first_rank(cache_files), strict=True):
        scores = world.on_first_rank(partial(_read, cache_file, len(pairs)))
        if done := int(scores[0, :, 0].isfinite().sum()):
            log.info("%s: %s of %s pairs from the cache.", title, f"{done:,}", f"{len(pairs):,}")
        if done < len(pairs):
            engine = engine or start_engine(files, file, settings)
            engine.check(pairs)
            started = time.perf_counter()
            _complete(engine, pairs, scores, cache_file, f"{title} pass")
            rate = (len(pairs) - done) / (time.perf_counter() - started)
            log.info("%s: scored %s pairs at %.2f pairs/s.", title, f"{len(pairs) - done:,}", rate)
        if not (is_finite := scores[0].isfinite().all(1)).all():
            row = pairs.rows[int(is_finite.int().argmin())]
            raise UserError(f"{files.base_name} gives row {row} a log-prob that is not finite. Check its weights.")
        results[role] = ScoredPairs(pairs, *scores)
    if engine is not None:
        engine.close()
        del engine
        release_memory()
    return results


def _complete(engine: PreferenceEngine, pairs: Pairs, scores: Tensor, cache_file: Path, title: str) -> None:
    """Saves as it goes, so that a killed pass continues where it was."""
    saved_at = time.monotonic()
    try:
        for _ in engine.score_into(scores, pairs, title):
            StopSignal.has_made_progress = True
            if engine.world.rank == 0 and time.monotonic() - saved_at >= SAVE_SECONDS:
                _write(cache_file, scores)
                saved_at = time.monotonic()
    finally:
        if engine.world.rank == 0:
            _write(cache_file, scores)


def _read(cache_file: Path, count: int) -> Tensor:
    """[log-probs or CHES, pairs, 2], with NaN for pairs that are still to be scored."""
    try:
        return load(cache_file.read_bytes())["scores"]
    except (OSError, SafetensorError, KeyError):
        return torch.full((2, count, 2), torch.nan)


def _write(cache_file: Path, scores: Tensor) -> None:
    # Another job may be filling the same file. What it has scored stays.
    merged = scores.where(~scores.isnan(), _read(cache_file, scores.shape[1]))
    with atomically(cache_file) as draft:
        draft.write_bytes(save({"scores": merged}))
