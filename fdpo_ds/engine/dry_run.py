"""`fdpo train --dry_run`: everything that can be checked and counted on a login node."""

from dataclasses import dataclass

import numpy as np
import torch
import yaml

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.planning import epoch_batches, plan_packs
from fdpo_ds.engine.continuing import check_continuable
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.job import output_dir, prepare_job
from fdpo_ds.engine.memory import MemoryPlan
from fdpo_ds.engine.placement import OPTIMIZER_BYTES, should_gather
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.errors import UserError
from fdpo_ds.model.families import is_quantized, obstacle_to_packing
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.model.loading import outline_model
from fdpo_ds.tracking.folder import check_usable

_GIB = 2**30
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


def dry_run(settings: TrainSettings) -> None:
    folder = output_dir(settings)
    check_usable(folder)
    job = prepare_job(settings, settings.world_size, folder)
    check_continuable(folder, job)
    # Which pairs the CHES filter drops is not known yet, but how many is.
    job = job.keeping(np.arange(job.pairs_after_ches_filter), "")
    settings, pairs = job.settings, job.splits["train"]
    for files in (job.policy, job.reference):
        files.check_weights()
    hardware = Hardware(settings.world_size, int(settings.gpu_memory_gb * _GIB))
    estimate = estimate_memory(outline_model(job.policy, settings), pairs, settings, job.file, hardware)
    tokens = int(np.sum(pairs.lengths))
    print(
        f"\n{yaml.safe_dump(settings.model_dump(mode='json') | {'output_dir': str(folder)}, sort_keys=False)}\n"
        f"Steps:  {job.total_steps:,}, {job.steps_per_epoch:,} an epoch\n"
        f"Tokens: {round(tokens * job.total_steps / job.steps_per_epoch):,}, {tokens:,} an epoch, "
        f"of which {int(np.sum(pairs.lengths[:, 1:])):,} are scored\n"
        f"Memory: about {estimate.total / _GIB:.1f} GiB on each of {hardware.size} GPUs "
        f"of {settings.gpu_memory_gb:g} GiB: "
        f"{estimate.weights / _GIB:.1f} for weights ({'gathered' if estimate.gathers else 'sharded'}), "
        f"{estimate.optimizer / _GIB:.1f} for the optimizer, {estimate.activations / _GIB:.1f} for activations\n"
        f"Packs:  up to {estimate.budget:,} tokens, with up to {estimate.checkpointed_layers} layers recomputed"
    )
    if estimate.total > hardware.memory:
        raise UserError(
            "That does not fit. Raise --world_size, lower --max_length, or use ds_configs/zero3_offload.json."
        )
