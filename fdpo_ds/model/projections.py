"""Linear layers that read one input (q, k and v; gate and up), with their LoRA, as one autograd node.

Against PEFT's modules this drops a scaling pass and a sum per layer, reads the input once for all
adapters, and accumulates the input's gradient inside the matrix products.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from fdpo_ds.model.overrides import Override

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Parts(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0
    dropout: nn.Module | None = None


def _is_fusable(module: Any) -> bool:
    if type(module) is LoraLinear:
        is_plain_lora = not module.lora_variant and not any(module.lora_bias.values()) and len(module.lora_A) == 1
        return is_plain_lora and type(module.base_layer) is nn.Linear
    return type(module) is nn.Linear


def _parts(module: Any) -> _Parts:
    """Read on every call, so that PEFT's disable_adapter and merge_adapter are honoured."""
    if type(module) is nn.Linear:
        return _Parts(module.weight, module.bias)
    if module.disable_adapters and module.merged:
        module.unmerge()
    base = module.base_layer
    ((name, down),) = module.lora_A.items()
    if module.disable_adapters or module.merged or name not in module.active_adapters:
        return _Parts(base.weight, base.bias)
    dropout = module.lora_dropout[name]
    is_dropping = isinstance(dropout, nn.Dropout) and dropout.training
    up = module.lora_B[name]
    return _Parts(
        base.weight, base.bias, down.weight, up.weight, module.scaling[name], dropout if is_dropping else None
    )


class _Projections(torch.autograd.Function):
    """y = x·Wᵀ + b + scale·(x·Aᵀ)·Bᵀ for each (W, b, A, B). The adapter is never merged: bf16 would round it away."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: list[float], *tensors: Any) -> tuple[Tensor, ...]:
        downs = [down for down in tensors[2::4] if down is not None]
        ctx.scales, ctx.ranks = scales, [len(down) for down in downs]
        stacked = (torch.cat(downs) if len(downs) > 1 else downs[0]) if downs else None
        narrow = None if stacked is None else x @ stacked.T
        narrows = iter(() if narrow is None else narrow.split(ctx.ranks, 1))
        outputs = []
        for weight, bias, up, scale in zip(tensors[::4], tensors[1::4], tensors[3::4], scales, strict=True):
            output = x @ weight.T if bias is None else torch.addmm(bias, x, weight.T)
            outputs.append(output if up is None else output.addmm_(next(narrows), up.T, alpha=scale))
        needs_x = stacked is not None or any(ctx.needs_input_grad[2::4])
        # Parameters are saved as they are, never as views, so that ZeRO-3 can release them in between.
        ctx.save_for_backward(x if needs_x else None, stacked, narrow, *tensors[::4], *tensors[3::4])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, stacked, narrow, *saved = ctx.saved_tensors
        weights, ups = saved[: len(grads)], saved[len(grads) :]
        needs = ctx.needs_input_grad[2:]
        results: list[Tensor | None] = [None] * len(needs)
        grad_x = None
        for member, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if ctx.needs_input_grad[0]:
                grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
            if needs[4 * member]:
                results[4 * member] = grad.T @ x
            if needs[4 * member + 1]:
                results[4 * member + 1] = grad.sum(0)
        if stacked is not None:
            adapted = [member for member, up in enumerate(ups) if up is not None]
            grad_narrows = []
            for member, own_narrow in zip(adapted, narrow.split(ctx.ranks, 1), strict=True):
                grad, up, scale = grads[member], ups[member], ctx.scales[member]
                # With beta=0 the first argument only gives the shape, and the scaling costs no pass of its own.
                grad_narrows.append(torch.addmm(own_narrow, grad, up, beta=0, alpha=scale))
                results[4 * member + 3] = torch.addmm(up, grad.T, own_narrow, beta=0, alpha=scale)
            grad_narrow = torch.cat(grad_narrows, 1) if len(adapted) > 1 else grad_narrows[0]
            for member, grad_down in zip(adapted, (grad_narrow.T @ x).split(ctx.ranks), strict=True):
                results[4 * member + 2] = grad_down
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, stacked)
        return grad_x, None, *results


def project(x: Tensor, modules: list[nn.Module]) -> list[Tensor]:
    members = [_parts(module) for module in modules]
    rows = x.flatten(0, -2).to(members[0].weight.dtype)
    # With dropout each adapter reads its own copy of the input, so it is added outside the shared node.
    tensors = [
        tensor for parts in members for tensor in (parts[:4] if parts.dropout is None else (*parts[:2], None, None))
    ]
    outputs = []
    for parts, output in zip(
        members, _Projections.apply(rows, [parts.scale for parts in members], *tensors), strict=True
    ):
        if parts.dropout is not None:
            assert parts.down is not None and parts.up is not None
            output = output.addmm_(parts.dropout(rows) @ parts.down.T, parts.up.T, alpha=parts.scale)
        outputs.append(output.unflatten(0, x.shape[:-1]))
    return outputs


Waiting = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each sibling's input and output, from when the first of them was called until its own turn."""


def _sibling_forward(module: nn.Module, siblings: list[nn.Module], waiting: Waiting, x: Tensor) -> Tensor:
    if module not in waiting or waiting[module][0] is not x:
        waiting |= {sibling: (x, output) for sibling, output in zip(siblings, project(x, siblings), strict=True)}
    return waiting.pop(module)[1]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for the other layers. ZeRO-3 swaps in one that rounds a bias differently, for the whole process."""
    is_castable = input.dtype == weight.dtype or torch.is_autocast_enabled(input.device.type)
    if not (type(weight) is nn.Parameter and weight.ndim == 2 and input.ndim > 1 and is_castable):
        return torch._C._nn.linear(input, weight, bias)
    (output,) = _Projections.apply(input.flatten(0, -2).to(weight.dtype), [0.0], weight, bias, None, None)
    return output.unflatten(0, input.shape[:-1])


def projection_overrides(block: nn.Module, waiting: Waiting) -> list[Override]:
    alone = {name: child for name, child in block.named_children() if _is_fusable(child)}
    overrides = [
        override
        for child in block.children()
        if not isinstance(child, LoraLinear)
        for override in projection_overrides(child, waiting)
    ]
    groups = [[alone.pop(name) for name in names] for names in _SIBLINGS if alone.keys() >= set(names)]
    for modules in groups + [[module] for module in alone.values()]:
        overrides += [(module, "forward", partial(_sibling_forward, module, modules, waiting)) for module in modules]
    return overrides
