"""The reference pass: run once, before the policy loads, and cached on disk."""

import logging
import time
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.checks import check_lengths
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.startup import release_memory, start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.model.families import obstacle_to_packing
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.loading import outline_model
from fdpo_ds.model.scorer import numerics
from fdpo_ds.storage import atomically, hash_values

log = logging.getLogger(__name__)

CACHE_VERSION = 1


def reference_logps(
    files: ModelFiles, splits: dict[str, Pairs], file: DeepSpeedFile, settings: EngineSettings, cache_dir: Path
) -> dict[str, Tensor]:
    """[pairs, 2] for each split. The model loads only if a split is not cached, and is gone afterwards."""
    world = World.join()
    outline = outline_model(files)
    for pairs in splits.values():
        check_lengths(outline, pairs)
    is_packed = settings.scoring_path == "auto" and not obstacle_to_packing(outline)

    def cache_files() -> list[Path]:
        model = files.fingerprint(), numerics(world.device, world.dtype(settings.dtype), is_packed)
        folder = cache_dir / "reference" / f"v{CACHE_VERSION}"
        return [folder / f"{hash_values(model, pairs.fingerprint())}.safetensors" for pairs in splits.values()]

    results, engine = {}, None
    for (role, pairs), cache_file in zip(splits.items(), world.on_first_rank(cache_files), strict=True):
        logps = world.on_first_rank(partial(_read, cache_file))
        if logps is None:
            engine = engine or start_engine(files, file, settings)
            engine.check(pairs)
            started = time.perf_counter()
            logps = engine.score(pairs, "Reference pass")
            log.info(
                "Reference: scored %s pairs at %.2f pairs/s.",
                f"{len(pairs):,}",
                len(pairs) / (time.perf_counter() - started),
            )
            if not logps.isfinite().all():
                row = pairs.rows[int(logps.isfinite().all(1).int().argmin())]
                raise UserError(f"{files.base_name} gives row {row} a log-prob that is not finite. Check its weights.")
            world.on_first_rank(partial(_write, cache_file, logps))
        else:
            log.info("Reference: %s pairs from the cache.", f"{len(pairs):,}")
        results[role] = logps
    if engine is not None:
        engine.close()
        del engine
        release_memory()
    return results


def _read(cache_file: Path) -> Tensor | None:
    try:
        return load_file(cache_file)["logps"].clone()
    except (OSError, SafetensorError):
        return None


def _write(cache_file: Path, logps: Tensor) -> None:
    with atomically(cache_file) as draft:
        save_file({"logps": logps}, draft)
