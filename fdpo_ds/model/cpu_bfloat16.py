"""Makes bfloat16 matmuls on a CPU fast enough to use, and their rounding independent of the rest of the pack."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_MATMULS = {_aten.mm: _aten.mm, _aten.bmm: _aten.bmm, _aten.addmm: _aten.addmm, _aten.addmm_: _aten.addmm}
_FEWEST_ROWS = 32
"""BLAS sums fewer rows in another order, and one flipped rounding grows to tenths of a nat over the layers."""


class _Matmuls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        features = torch.cpu.get_capabilities()
        # Without the instructions, torch is up to 70 times slower than multiplying in float32 and rounding once.
        self._dtype = torch.bfloat16 if features.get("avx512_bf16") or features.get("bf16") else torch.float32

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.overloadpacket not in _MATMULS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        destination = args[0] if func.overloadpacket is _aten.addmm_ else kwargs.pop("out", None)
        *by_row, right = (tensor.to(self._dtype) for tensor in args)
        rows = by_row[-1].shape[-2]
        if rows < _FEWEST_ROWS:
            padding = (0, 0, 0, _FEWEST_ROWS - rows)
            by_row = [pad(part, padding) if part.ndim > 1 and part.shape[-2] == rows else part for part in by_row]
        result = _MATMULS[func.overloadpacket](*by_row, right, **kwargs)[..., :rows, :]
        if destination is None:
            destination = args[-1].new_empty(result.shape)
        return destination.copy_(result)


def fast_matmuls(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return _Matmuls() if device.type == "cpu" and dtype == torch.bfloat16 else nullcontext()
