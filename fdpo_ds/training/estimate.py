"""Estimating a run's peak memory from the model's shapes alone."""

from dataclasses import dataclass

import torch

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.planning import epoch_batches, plan_packs
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.memory import MemoryPlan
from fdpo_ds.engine.placement import OPTIMIZER_BYTES, should_gather
from fdpo_ds.model.families import is_quantized, obstacle_to_packing
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.training.settings import TrainSettings

_STEPS_TO_PLAN = 200


@dataclass(frozen=True)
class Hardware:
    """Stands in for the ranks that a job will have."""

    size: int
    memory: int
    device_type: str = "cuda"

    def free_memory(self) -> int:
        return self.memory


@dataclass(frozen=True)
class Estimate:
    gathers: bool
    budget: int
    checkpointed_layers: int
    weights: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.activations


def estimate_memory(
    model: object, pairs: Pairs, settings: TrainSettings, file: DeepSpeedFile, hardware: Hardware
) -> Estimate:
    """The peak bytes on one device. A GPU is assumed to have Liger."""
    size, ranks, on_gpu = Footprint.of(model), hardware.size, hardware.device_type == "cuda"
    dtype = getattr(torch, settings.dtype) if settings.dtype != "auto" else torch.bfloat16 if on_gpu else torch.float32
    gathers = is_quantized(model) or should_gather(settings, file, size, dtype, hardware)

    weights = size.weights * dtype.itemsize - is_quantized(model) * size.decoder_weights * (dtype.itemsize - 0.53)
    if not gathers and file.stage == 3:
        # Beside its shard, a rank holds the layers that DeepSpeed keeps gathered for reuse.
        live = min(size.weights, file.get("zero_optimization.stage3_max_live_parameters", 1e9)) * dtype.itemsize
        weights = live if file.offloads("param") else weights / ranks + live * (ranks > 1)
    sharded_state = 0 if file.offloads("optimizer") else (OPTIMIZER_BYTES + 4 * gathers) / ranks
    optimizer = size.trainable * (sharded_state + gathers * (4 + 2 * dtype.itemsize))

    is_padded = settings.scoring_path == "plain" or obstacle_to_packing(model) is not None
    # A layer keeps its linear layers' outputs, their inputs, and without Liger the steps of its norms and activation.
    per_layer = dtype.itemsize * ((1.5 if on_gpu and not is_padded else 1.75) * size.layer_outputs + 2 * size.hidden)
    outside = is_padded * size.vocabulary * 4
    kept = size.layers * per_layer + outside, size.layers * size.hidden * dtype.itemsize + outside
    plan = MemoryPlan.fit(settings, hardware.device_type, size, int(hardware.memory - weights - optimizer), *kept)
    tokens = _largest_pack(pairs, settings, size, ranks, plan.budget, is_padded)
    return Estimate(gathers, plan.budget, plan.checkpointed_layers(tokens), weights, optimizer, plan.bytes_for(tokens))


def _largest_pack(
    pairs: Pairs, settings: TrainSettings, size: Footprint, ranks: int, budget: int, is_padded: bool
) -> int:
    largest = pairs.lengths.sum(1).max()
    for batch in epoch_batches(pairs, settings.global_batch_size, settings.seed, 0, False)[:_STEPS_TO_PLAN]:
        for packs in plan_packs(pairs[batch], ranks, budget, size.cost, is_padded):
            largest = max(largest, *(min(budget, (1 + is_padded) * pairs.lengths[batch[pack]].sum()) for pack in packs))
    return int(largest)
