"""The reference pass: run once, before the policy loads, and cached on disk."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from fdpo_ds.common.cluster import Stopped
from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import hash_values
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.checks import check_lengths
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.model.devices import release_memory
from fdpo_ds.model.families import is_quantized
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.kernels import Kernels
from fdpo_ds.model.loading import meta_model
from fdpo_ds.model.scorer import numerics
from fdpo_ds.model.selection import choose_kernels
from fdpo_ds.training.saved_scores import complete_scores, read_scores

log = logging.getLogger(__name__)

CACHE_VERSION = 2


@dataclass(frozen=True, eq=False)
class ScoredPairs:
    """Pairs with what the reference makes of them. Both tensors are [pairs, 2]."""

    pairs: Pairs
    logps: Tensor
    ches: Tensor
    kernels: Kernels

    def __getitem__(self, positions: np.ndarray) -> "ScoredPairs":
        return ScoredPairs(self.pairs[positions], self.logps[positions], self.ches[positions], self.kernels)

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
    meta = meta_model(files)
    for pairs in splits.values():
        check_lengths(meta, pairs)
    dtype = world.dtype(settings.dtype)
    kernels = choose_kernels(meta, world.device, dtype, settings, world.first_problem)

    def cached(kernels: Kernels) -> list[tuple[Path, Tensor]]:
        model = files.fingerprint, numerics(world.device, dtype, kernels, is_quantized(meta))
        folder = cache_dir / "reference" / f"v{CACHE_VERSION}"
        paths = [folder / f"{hash_values(model, pairs.fingerprint())}.safetensors" for pairs in splits.values()]
        return [(path, read_scores(path, len(pairs))) for path, pairs in zip(paths, splits.values(), strict=True)]

    engine, found = None, world.on_rank_0(partial(cached, kernels))
    if not all(scores[0].isfinite().all() for _, scores in found):
        engine = start_engine(files, file, settings.avoiding(kernels.failed))
        engine.check(next(iter(splits.values())))
        if engine.kernels.failed:
            kernels = Kernels(engine.kernels.passed, kernels.failed | engine.kernels.failed)
            found = world.on_rank_0(partial(cached, kernels))

    results = {}
    for (role, pairs), (cache_file, scores) in zip(splits.items(), found, strict=True):
        if done := int(scores[0, :, 0].isfinite().sum()):
            log.info("%s: %s of %s pairs from the cache.", title, f"{done:,}", f"{len(pairs):,}")
        if engine is not None and done < len(pairs):
            started = time.perf_counter()
            try:
                complete_scores(engine, pairs, scores, cache_file, f"{title} pass")
            except Stopped:
                # An open engine keeps gloo's threads alive, and they can abort the process as it exits.
                engine.close()
                raise
            rate = (len(pairs) - done) / (time.perf_counter() - started)
            log.info("%s: scored %s pairs at %.2f pairs/s.", title, f"{len(pairs) - done:,}", rate)
        if not (is_finite := scores[0].isfinite().all(1)).all():
            row = pairs.rows[int(is_finite.int().argmin())]
            raise UserError(f"{files.base_name} gives row {row} a log-prob that is not finite. Check its weights.")
        results[role] = ScoredPairs(pairs, scores[0], scores[1], kernels)
    if engine is not None:
        engine.close()
        del engine
        release_memory()
    return results
