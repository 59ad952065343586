"""Measures a loaded model's memory use, to give its plan a token budget."""

import numpy as np
import torch

from fdpo_ds.common.errors import MEMORY_ADVICE, UserError
from fdpo_ds.data.pack import Pack, build_pack
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine import zero
from fdpo_ds.engine.memory import MemoryPlan, made_up_pairs, saved_bytes
from fdpo_ds.engine.placement import Placement
from fdpo_ds.model.footprint import whole_ndim

_PROBE_LENGTHS = [96, 16, 16]
_TRIES = 8


def fit_memory(placement: Placement, pairs: Pairs) -> MemoryPlan:
    world, size = placement.setup.world, placement.footprint
    longest = pairs.lengths[pairs.lengths.sum(1).argmax()].tolist()
    short = np.minimum(_PROBE_LENGTHS, longest).tolist()
    probe = build_pack(made_up_pairs(short, 0), world.device)
    # Nearly all layers are checkpointed, so that a probe fits wherever training can.
    one_kept, two_kept = (_rehearse(placement, probe, max(0, size.layers - count)) for count in (1, 2))
    free = world.free_memory() - placement.bytes_to_come
    is_measurable = placement.in_lockstep and world.device.type == "cuda"
    world.reset_peak_memory()
    none_kept = _rehearse(placement, probe, size.layers)
    if is_measurable:
        # Gathered and prefetched layers, whole gradients and reduction buffers come and go whatever a pack's size.
        passing = torch.cuda.max_memory_allocated(world.device) - torch.cuda.memory_allocated(world.device)
        free = world.least(free - passing)

    settings = placement.setup.settings
    has_experts = any(whole_ndim(weight) == 3 for weight in placement.scorer.parameters())
    if has_experts and zero.is_sharded(placement.scorer) and settings.gradient_checkpointing is None:
        # Fused experts save views of their weights, which would keep every layer gathered until the backward pass.
        settings = settings.model_copy(update={"gradient_checkpointing": True})
    all_kept = one_kept + (size.layers - 1) * (two_kept - one_kept)
    plan = MemoryPlan.fit(settings, world.device.type, size, free, (all_kept, none_kept))
    for _ in range(_TRIES):
        if world.device.type == "cpu" or _fits(placement, plan, longest, short):
            return plan
        plan = plan.shrunk()
    raise _out_of_memory(longest)


def _rehearse(placement: Placement, pack: Pack, checkpointed_layers: int) -> float:
    """A forward and backward pass that adds zero to the gradient. Returns the bytes that it keeps per token."""
    options = {"checkpointed_layers": checkpointed_layers, "with_confidence": placement.setup.settings.use_weighting}
    with placement.matmul_context(), placement.setup.world.forked_rng():
        logps, kept = saved_bytes(lambda: placement.forward(pack, **options).logps)
        placement.backward(0 * logps.sum())
    return kept / placement.size_of(pack)


def _fits(placement: Placement, plan: MemoryPlan, longest: list[int], short: list[int]) -> bool:
    """Tries a full pack of the longest pair, and one with the most keys for its tokens."""
    world, fits = placement.setup.world, True
    try:
        _ballast = torch.empty(placement.bytes_to_come, dtype=torch.uint8, device=world.device)
        for lengths in (longest, short):
            pairs = made_up_pairs(lengths, plan.budget)
            pack = build_pack(pairs[max(placement.plan_packs(pairs, 1, plan.budget)[0], key=len)], world.device)
            _rehearse(placement, pack, plan.checkpointed_layers(placement.size_of(pack)))
    except torch.OutOfMemoryError:
        if placement.in_lockstep:
            # The other ranks are inside a collective, so there is no second try.
            raise _out_of_memory(longest) from None
        fits = False
    return bool(world.least(int(fits)))


def _out_of_memory(longest: list[int]) -> UserError:
    return UserError(f"The worst pack, of pairs with {sum(longest)} tokens, does not fit on the GPU. {MEMORY_ADVICE}")
