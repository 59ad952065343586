"""The trainable weights and Adam's moments as whole tensors by name, whatever the stage, placement and ranks.

Keys are "KIND/PARAMETER", and values are flat and in float32. Every rank must make the same calls.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fdpo_ds.engine import zero
from fdpo_ds.engine.placement import Placement


def read_state(placement: Placement) -> Iterator[tuple[str, Tensor]]:
    """For an engine that has applied at least one step."""
    zero.link_moments(placement.deepspeed)
    for kind in ("weight", *zero.MOMENTS):
        for master, members in placement.masters():
            parts = zero.read_state(master, kind).flatten().split(list(members.values()))
            yield from zip((f"{kind}/{name}" for name in members), parts, strict=True)


def restore_state(placement: Placement, stored: Mapping[str, Any], applied_steps: int) -> None:
    """The values of `stored` only need to support slicing, so that a rank can read just its own shard."""

    def load(kind: str) -> None:
        for master, members in placement.masters():
            parts = [stored[f"{kind}/{name}"] for name in members]
            zero.write_state(master, kind, parts[0] if len(parts) == 1 else torch.cat([part[:] for part in parts]))

    load("weight")
    # DeepSpeed creates Adam's state, and copies the float32 weights into the model, only in a step.
    placement.step_in_place()
    zero.link_moments(placement.deepspeed)
    for kind in zero.MOMENTS:
        load(kind)
    zero.set_steps_taken(placement.deepspeed, applied_steps)


def weights_are_finite(placement: Placement) -> bool:
    checks = [zero.read_state(master, "weight").isfinite().all() for master, _ in placement.masters()]
    return bool(torch.stack(checks).all())
