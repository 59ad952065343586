"""Every use of DeepSpeed's internals. tests/engine/test_zero.py fails when one of them changes."""

from typing import Any

import deepspeed
from torch import nn

LOSS_SCALE = 2.0**-32
"""SquaredPO's gradient norm reaches 1e23, and float32 squares overflow past 1.8e19, so DeepSpeed would skip the
very steps that recover. A power of two moves the range and changes no digit; DeepSpeed undoes it as it clips."""


def skip_compiling() -> None:
    """On a CPU, DeepSpeed would spend 40 s compiling an all-reduce that gloo already has."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def make_room_for_huge_gradients(engine: Any) -> None:
    engine.optimizer.override_loss_scale(LOSS_SCALE)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())
