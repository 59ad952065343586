"""From a model's files to a running engine, placed before it loads so that no rank holds more than fits."""

from contextlib import nullcontext

from fdpo_ds.engine.checks import check_quantization
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.placement import should_gather
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.sharded import sharded_loading
from fdpo_ds.engine.world import World
from fdpo_ds.model.families import is_quantized
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.model.loading import load_model, meta_model
from fdpo_ds.model.settings import LoraSettings


def start_engine(
    files: ModelFiles,
    file: DeepSpeedFile,
    settings: EngineSettings,
    lora: LoraSettings | None = None,
    seed: int = 0,
    total_steps: int | None = None,
) -> PreferenceEngine:
    """An engine that trains or, without `lora`, one that only scores."""
    world = World.join()
    dtype = world.dtype(settings.dtype)
    meta = meta_model(files, lora)
    check_quantization(meta, settings, file)
    gathers = is_quantized(meta) or should_gather(settings, file, Footprint.of(meta), dtype, world)
    with nullcontext() if gathers else sharded_loading(file, dtype):
        model = load_model(files, dtype, lora, seed, world.device)
    options = settings.given_for(EngineSettings) | {"weight_placement": "gathered" if gathers else "sharded"}
    return PreferenceEngine(model, file, total_steps=total_steps, **options)
