"""Attention over a pack's segments, registered with transformers so that no model code is copied.

Keys and values are gathered so that each response's segment starts with its prompt's. A causal mask aligned
at the bottom right then gives every response exactly the view that it would have alone.
"""

import inspect
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from fdpo_ds.data.pack import Pack
from fdpo_ds.model.overrides import shared_by_threads

IMPLEMENTATION = "fdpo_packed"
# torch 2.11 takes grouped heads as they are; later releases want to be told.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@shared_by_threads
def any_shape_attention() -> AbstractContextManager[None]:
    """Turns off cuDNN's kernel, which torch prefers on recent GPUs. It is rebuilt for each shape, so at each step."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Pack,
    kernel: str,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim], as transformers expects."""
    query, key, value = (states.transpose(1, 2).squeeze(0).to(value.dtype) for states in (query, key, value))
    key, value = key.index_select(0, pack.key_index), value.index_select(0, pack.key_index)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    segments = (pack.query_offsets, pack.key_offsets, max(pack.query_lengths), max(pack.key_lengths))
    window = (-1 if sliding_window is None else sliding_window - 1, 0)
    if kernel == "flash-attn":
        from flash_attn import flash_attn_varlen_func

        output = flash_attn_varlen_func(
            query,
            key,
            value,
            *segments,
            softmax_scale=scale,
            causal=True,
            window_size=window,
            softcap=softcap or 0.0,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
    elif kernel == "torch-varlen" and softcap is None:
        output = varlen_attn(query, key, value, *segments, scale=scale, window_size=window, **_GROUPED_HEADS)  # type: ignore[arg-type]
    elif kernel == "triton-attention" and softcap is not None:
        from fdpo_ds.model.kernels.capped_attention import capped_attention

        output = capped_attention((query, key, value), segments[:2], segments[2:], scale, sliding_window, softcap)
    else:
        keys, values = key.split(pack.key_lengths), value.split(pack.key_lengths)
        parts = zip(query.split(pack.query_lengths), keys, values, strict=True)
        # Soft-capping materializes the attention logits, which grow quadratically, so they are recomputed.
        segment = _one_segment if softcap is None else partial(checkpoint, _one_segment, use_reentrant=False)
        output = torch.cat([segment(*part, scale, sliding_window, softcap) for part in parts])
    return output.unsqueeze(0), None


def _one_segment(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    queries, keys = len(query), len(key)
    is_square = queries == keys and softcap is None and (window is None or window >= keys)
    mask = None if is_square else _visible(queries, keys, window, query.device)
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    return attend(query, key, value, mask, scale, softcap).squeeze(0).transpose(0, 1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """On [batch, heads, tokens, dim]. No mask means a causal one."""
    if query.shape[1] != key.shape[1] and (query.is_cuda or softcap is not None):
        # CUDA's memory-efficient kernel, the one that takes masks and float32, has no grouped heads.
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    if softcap is None:
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )
    logits = (query @ key.mT * (scale / softcap)).tanh() * softcap
    assert mask is not None
    return logits.where(mask, -torch.inf).softmax(-1, torch.float32).to(value.dtype) @ value


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Never an inference tensor: a later training pass may have to save it."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return causal if window is None else causal.triu(keys - queries - window + 1)


AttentionInterface.register(IMPLEMENTATION, packed_attention)
