"""Liger's Triton kernels, used on CUDA when the package is installed."""

import sys
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fdpo_ds.model.overrides import Override


@cache
def available(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("liger_kernel") is not None


def block_overrides(decoder: Any) -> list[Override]:
    """RMSNorm, RoPE and SwiGLU for a decoder built of Llama's blocks."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.transformers.functional import liger_rope, liger_swiglu

    def rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
        # Always the row kernel: Liger would switch to one that rounds differently once a pack is large.
        return LigerRMSNormFunction.apply(hidden_states, norm.weight, norm.variance_epsilon, 0.0, "llama", True, True)

    def swiglu(mlp: Any, x: Tensor) -> Tensor:
        return mlp.down_proj(liger_swiglu(mlp.gate_proj(x), mlp.up_proj(x)))

    overrides: list[Override] = [(sys.modules[type(decoder).__module__], "apply_rotary_pos_emb", liger_rope)]
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNorm"):
            overrides.append((module, "forward", partial(rms_norm, module)))
        elif type(module).__name__.endswith("MLP") and decoder.config.hidden_act == "silu":
            overrides.append((module, "forward", partial(swiglu, module)))
    return overrides


def cross_entropy(logits: Tensor, targets: Tensor, softcap: float | None, with_slopes: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss in float32, and its gradient, written over the logits."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    losses, *_, slopes = cross_entropy_forward(
        logits.requires_grad_(with_slopes),
        targets,
        weight=None,
        ignore_index=-100,
        lse_square_scale=0.0,
        label_smoothing=0.0,
        reduction="none",
        softcap=softcap,
        return_z_loss=False,
        loss_dtype=torch.float32,
    )
    return losses, slopes.detach()
