"""The calls that reach into DeepSpeed's optimizers and private state, which any release of it may change.

They are not the only ties to DeepSpeed. The placements drive its engine, checks.py and export.py gather parameters,
and model/footprint.py reads `ds_shape` and `ds_numel` from a sharded parameter. After an upgrade, run all of
tests/engine and the tests of resuming.
"""

from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")
LOSS_SCALE = 2.0**-32
"""SquaredPO's gradient norm reaches 1e23, and float32 squares overflow past 1.8e19, so DeepSpeed would skip the
very steps that recover. A power of two moves the range and changes no digit; DeepSpeed undoes it as it clips."""


def skip_compiling() -> None:
    """On a CPU, DeepSpeed would spend 40 s compiling an all-reduce that gloo already has."""
    # Replaced, not edited: reading it probes every op, with a warning for each where there is no CUDA toolkit.
    deepspeed.ops.__compatible_ops__ = {}


def make_room_for_huge_gradients(engine: Any) -> None:
    engine.optimizer.override_loss_scale(LOSS_SCALE)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def link_moments(engine: Any) -> None:
    """Stages 1 and 2 link Adam's state to the parameters once, before any group but the first has state."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def read_state(parameter: nn.Parameter, kind: str) -> Tensor:
    """The whole float32 master ("weight") or one of MOMENTS. A collective."""
    return safe_get_full_fp32_param(parameter) if kind == "weight" else safe_get_full_optimizer_state(parameter, kind)


def write_state(parameter: Any, kind: str, flat: Any) -> None:
    """`flat` is anything that can be sliced, so that under ZeRO-3 a rank reads only its own part."""
    key = None if kind == "weight" else kind
    if not hasattr(parameter, "ds_id"):
        parameter.set_full_hp_param(flat[:], key)
        return
    # DeepSpeed's setter for whole values fails where the ranks do not divide the size.
    size = parameter.partition_numel()
    start = min(size * torch.distributed.get_rank(), parameter.ds_numel)
    own = flat[start : min(start + size, parameter.ds_numel)] if start < parameter.ds_numel else torch.zeros(0)
    parameter._z3_optimizer.set_local_hp_param(nn.functional.pad(own, (0, size - len(own))), parameter, key)


def set_steps_taken(engine: Any, steps: int) -> None:
    """For an engine that has taken one."""
    for state in engine.basic_optimizer.state.values():
        state["step"].fill_(steps)
    for _ in range(steps - 1):
        engine.lr_scheduler.step()
