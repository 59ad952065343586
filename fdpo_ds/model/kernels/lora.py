# mypy: disable-error-code="no-untyped-def"
"""Triton kernels that do LoRA's narrow matmuls while a wide activation is in registers anyway.

`down` is LoRA's A, [rank, in]; `up` is its B, [out, rank]; `narrow` is an input times `down`. A dropout mask is a
hash of a seed, the row and the column, so the backward pass computes it again and nothing is stored. Sums over a
row are split by the width alone, so a token's result never depends on the rest of its pack.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS = 64
_COLUMNS_A_PROGRAM = 1024
_ROWS_A_PROGRAM = 1024


class Dropout(NamedTuple):
    seed: int = 0
    probability: float = 0.0

    @classmethod
    def draw(cls, probability: float) -> "Dropout":
        """From the CPU's generator, which needs no wait for the GPU, and which a recomputed layer rewinds."""
        return cls(int(torch.randint(2**31, (), device="cpu")), probability) if probability else cls()


@triton.jit
def _mixed(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    return (bits ^ (bits >> 13)) * 0xC2B2AE35


@triton.jit
def _dropped(tile, rows, columns, seed, DROPOUT: tl.constexpr):
    """Zero where the mask drops. The caller scales the narrow side by 1 / (1 - DROPOUT)."""
    if DROPOUT > 0:
        starts = _mixed(rows.to(tl.uint32) * 0x7FEB352D + seed.to(tl.uint32))
        draws = _mixed(starts[:, None] + columns.to(tl.uint32)[None, :] * 0x9E3779B9)
        tile = tl.where((draws >> 8).to(tl.float32) >= DROPOUT * 16777216, tile, 0.0).to(tile.dtype)
    return tile


@triton.jit
def _load(matrix, rows, columns, height, width, stride):
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * stride + columns[None, :], inside, other=0.0)


@triton.jit
def _store(matrix, tile, rows, columns, height, width):
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def _dot(left, right):
    return tl.dot(left, right, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens", "seed"])
def _dropped_down(
    x, down, sums, tokens, seed, WIDTH: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    rows, ranks, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_RANK), tl.program_id(1)
    narrow = tl.zeros((ROWS, PADDED_RANK), tl.float32)
    for start in range(part * SPAN, tl.minimum(part * SPAN + SPAN, WIDTH), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        tile = _dropped(_load(x, rows, columns, tokens, WIDTH, WIDTH), rows, columns, seed, DROPOUT)
        narrow += _dot(tile, tl.trans(_load(down, ranks, columns, RANK, WIDTH, WIDTH)))
    _store(sums + part * tokens * RANK, narrow / (1 - DROPOUT), rows, ranks, tokens, RANK)


@triton.jit(do_not_specialize=["tokens", "seed"])
def _dropped_down_backward(
    x, down, grad_narrow, grad_x, sums, tokens, seed, narrow_stride, WIDTH: tl.constexpr, RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
    WRITES: tl.constexpr, ACCUMULATES: tl.constexpr,
):  # fmt: skip
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED_RANK)
    part = tl.program_id(1)
    down_tile = _load(down, ranks, columns, RANK, WIDTH, WIDTH)
    grad_down = tl.zeros((PADDED_RANK, COLUMNS), tl.float32)
    for start in range(part * SPAN, tl.minimum(part * SPAN + SPAN, tokens), ROWS):
        rows = start + tl.arange(0, ROWS)
        upstream = _load(grad_narrow, rows, ranks, tokens, RANK, narrow_stride)
        tile = _dropped(_load(x, rows, columns, tokens, WIDTH, WIDTH), rows, columns, seed, DROPOUT)
        grad_down += _dot(tl.trans(upstream), tile)
        if WRITES:
            grad_tile = _dropped(_dot(upstream, down_tile), rows, columns, seed, DROPOUT) / (1 - DROPOUT)
            if ACCUMULATES:
                grad_tile += _load(grad_x, rows, columns, tokens, WIDTH, WIDTH).to(tl.float32)
            _store(grad_x, grad_tile, rows, columns, tokens, WIDTH)
    _store(sums + part * RANK * WIDTH, grad_down / (1 - DROPOUT), ranks, columns, RANK, WIDTH)


@triton.jit
def _adapted(base, narrow, up_tile, scale, rows, columns, tokens, WIDTH: tl.constexpr):
    return _load(base, rows, columns, tokens, WIDTH, WIDTH).to(tl.float32) + scale * _dot(narrow, tl.trans(up_tile))


@triton.jit(do_not_specialize=["tokens", "seed"])
def _adapted_swiglu(
    gate, value, narrow, gate_up, value_up, next_down, hidden, sums, gate_scale, value_scale, tokens, seed,
    WIDTH: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    rows, ranks, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_RANK), tl.program_id(1)
    gate_narrow = _load(narrow, rows, ranks, tokens, RANK, 2 * RANK)
    value_narrow = _load(narrow + RANK, rows, ranks, tokens, RANK, 2 * RANK)
    next_narrow = tl.zeros((ROWS, PADDED_RANK), tl.float32)
    dtype = hidden.dtype.element_ty
    for start in range(part * SPAN, tl.minimum(part * SPAN + SPAN, WIDTH), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        gate_up_tile = _load(gate_up, columns, ranks, WIDTH, RANK, RANK)
        value_up_tile = _load(value_up, columns, ranks, WIDTH, RANK, RANK)
        gates = _adapted(gate, gate_narrow, gate_up_tile, gate_scale, rows, columns, tokens, WIDTH)
        values = _adapted(value, value_narrow, value_up_tile, value_scale, rows, columns, tokens, WIDTH)
        # Rounded where Liger rounds, so that an adapter at zero gives exactly the reference model's result.
        tile = ((gates * tl.sigmoid(gates)).to(dtype).to(tl.float32) * values).to(dtype)
        _store(hidden, tile, rows, columns, tokens, WIDTH)
        down_tile = _load(next_down, ranks, columns, RANK, WIDTH, WIDTH)
        next_narrow += _dot(_dropped(tile, rows, columns, seed, DROPOUT), tl.trans(down_tile))
    _store(sums + part * tokens * RANK, next_narrow / (1 - DROPOUT), rows, ranks, tokens, RANK)


@triton.jit(do_not_specialize=["tokens", "seed"])
def _adapted_swiglu_backward(
    gate, value, narrow, gate_up, value_up, next_down, grad_hidden, grad_next_narrow, grad_gate, grad_value, sums,
    gate_scale, value_scale, tokens, seed, WIDTH: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    rows, ranks, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_RANK), tl.program_id(1)
    gate_narrow = _load(narrow, rows, ranks, tokens, RANK, 2 * RANK)
    value_narrow = _load(narrow + RANK, rows, ranks, tokens, RANK, 2 * RANK)
    next_upstream = _load(grad_next_narrow, rows, ranks, tokens, RANK, RANK)
    grad_gate_narrow = tl.zeros((ROWS, PADDED_RANK), tl.float32)
    grad_value_narrow = tl.zeros((ROWS, PADDED_RANK), tl.float32)
    dtype = grad_gate.dtype.element_ty
    for start in range(part * SPAN, tl.minimum(part * SPAN + SPAN, WIDTH), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        gate_up_tile = _load(gate_up, columns, ranks, WIDTH, RANK, RANK)
        value_up_tile = _load(value_up, columns, ranks, WIDTH, RANK, RANK)
        gates = _adapted(gate, gate_narrow, gate_up_tile, gate_scale, rows, columns, tokens, WIDTH)
        values = _adapted(value, value_narrow, value_up_tile, value_scale, rows, columns, tokens, WIDTH)
        through_adapter = _dot(next_upstream, _load(next_down, ranks, columns, RANK, WIDTH, WIDTH))
        upstream = _dropped(through_adapter, rows, columns, seed, DROPOUT) / (1 - DROPOUT)
        upstream += _load(grad_hidden, rows, columns, tokens, WIDTH, WIDTH).to(tl.float32)
        sigmoids = tl.sigmoid(gates)
        grad_gates = (upstream * values * sigmoids * (1 + gates * (1 - sigmoids))).to(dtype)
        grad_values = (upstream * gates * sigmoids).to(dtype)
        _store(grad_gate, grad_gates, rows, columns, tokens, WIDTH)
        _store(grad_value, grad_values, rows, columns, tokens, WIDTH)
        grad_gate_narrow += _dot(grad_gates, gate_up_tile)
        grad_value_narrow += _dot(grad_values, value_up_tile)
    own_sums = sums + part * 2 * tokens * RANK
    _store(own_sums, gate_scale * grad_gate_narrow, rows, ranks, tokens, RANK)
    _store(own_sums + tokens * RANK, value_scale * grad_value_narrow, rows, ranks, tokens, RANK)


def _sizes(x: Tensor, down: Tensor, dropout: Dropout) -> dict[str, Any]:
    padded_rank = max(16, triton.next_power_of_2(len(down)))
    sizes = {"tokens": len(x), "WIDTH": x.shape[1], "RANK": len(down), "PADDED_RANK": padded_rank}
    # Chosen so that nothing spills from registers, and so that any GPU from Ampere on has the shared memory.
    tile = {"ROWS": _TILE_ROWS, "COLUMNS": 64 if padded_rank <= 32 else 32, "num_warps": 4, "num_stages": 2}
    return sizes | tile | {"seed": dropout.seed, "DROPOUT": dropout.probability}


def _along_rows(
    kernel: Any, x: Tensor, down: Tensor, dropout: Dropout, *args: Any, results: int = 1, **named: Any
) -> Tensor:
    """Launches a kernel that sums over each row, and returns its [results, tokens, rank] in the dtype of `x`."""
    parts = triton.cdiv(x.shape[1], _COLUMNS_A_PROGRAM)
    sums = x.new_empty(parts, results, len(x), len(down), dtype=torch.float32)
    grid = triton.cdiv(len(x), _TILE_ROWS), parts
    kernel[grid](x, *args, sums=sums, SPAN=_COLUMNS_A_PROGRAM, **_sizes(x, down, dropout), **named)
    return sums.sum(0).to(x.dtype)


def dropped_down(x: Tensor, down: Tensor, dropout: Dropout) -> Tensor:
    """dropout(x) @ down.T"""
    return _along_rows(_dropped_down, x, down, dropout, down)[0]


def dropped_down_backward(
    x: Tensor, down: Tensor, dropout: Dropout, grad_narrow: Tensor, grad_x: Tensor | None, accumulates: bool = False
) -> Tensor:
    """Returns the gradient of `down`. That of `x` is written or added to `grad_x`, if there is one."""
    parts = triton.cdiv(len(x), _ROWS_A_PROGRAM)
    sums = x.new_empty(parts, *down.shape, dtype=torch.float32)
    sizes = _sizes(x, down, dropout)
    _dropped_down_backward[triton.cdiv(x.shape[1], sizes["COLUMNS"]), parts](
        x,
        down,
        grad_narrow,
        grad_x,
        sums,
        narrow_stride=grad_narrow.stride(0),
        SPAN=_ROWS_A_PROGRAM,
        WRITES=grad_x is not None,
        ACCUMULATES=accumulates and grad_x is not None,
        **sizes,
    )
    return sums.sum(0).to(down.dtype)


class AdaptedSwiGlu(torch.autograd.Function):
    """SwiGLU together with the second half of the two adapters before it, and the first half of the one after it.

    The inputs are gate_proj's and up_proj's base outputs, their two `narrow` side by side, their two `up`, and
    down_proj's `down`. The outputs are the activation and down_proj's `narrow`.
    """

    @staticmethod
    def forward(ctx: Any, scales: tuple[float, float], dropout: Dropout, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        gate, *others = inputs
        ctx.dropout, ctx.scales = dropout, {"gate_scale": float(scales[0]), "value_scale": float(scales[1])}
        hidden = torch.empty_like(gate)
        next_narrow = _along_rows(_adapted_swiglu, gate, inputs[-1], dropout, *others, hidden, **ctx.scales)[0]
        ctx.save_for_backward(*inputs, hidden)
        return hidden, next_narrow

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_next_narrow: Tensor) -> tuple[Tensor | None, ...]:
        gate, *others, hidden = ctx.saved_tensors
        _, narrow, *ups, next_down = others
        upstream = grad_hidden.contiguous(), grad_next_narrow.contiguous()
        grads = torch.empty_like(gate), torch.empty_like(gate)
        grad_narrows = _along_rows(
            _adapted_swiglu_backward, gate, next_down, ctx.dropout, *others, *upstream, *grads, results=2, **ctx.scales
        )
        grad_ups = [
            torch.addmm(up, grad.T, own_narrow, beta=0, alpha=scale)
            for up, grad, own_narrow, scale in zip(ups, grads, narrow.chunk(2, 1), ctx.scales.values(), strict=True)
        ]
        if ctx.dropout.probability:
            grad_next_down = dropped_down_backward(hidden, next_down, ctx.dropout, upstream[1], None)
        else:
            grad_next_down = upstream[1].T @ hidden
        return None, None, *grads, grad_narrows.transpose(0, 1).flatten(1), *grad_ups, grad_next_down
