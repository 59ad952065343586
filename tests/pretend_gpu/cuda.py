"""torch.cuda and NCCL, on top of device.cpp."""

import ctypes
import functools
import os
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

on_synchronize = []
"""Functions to call whenever the host waits for the GPU explicitly."""

_COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "reduce")


def _returning(value):
    return lambda *_, **__: value


def _synchronize(*_, **__):
    for listener in on_synchronize:
        listener()


class _Stream:
    """Stands in for events too. All work is done by the time that its call returns."""

    __init__ = wait_stream = wait_event = record_event = record = wait = _returning(None)
    query = _returning(True)
    synchronize = _synchronize


class _Context(nullcontext):
    def __init__(self, *_, **__):
        super().__init__()


def install(device, processors):
    allocated, peak, limit, count, current = (
        ctypes.c_long.in_dll(device, name)
        for name in ("allocated_bytes", "peak_bytes", "limit_bytes", "device_count", "current_device")
    )
    total = limit.value = int(float(os.getenv("PRETEND_GIB", "78.5")) * 2**30)
    count.value = int(os.environ["PRETEND_GPUS"])
    device.register_operators()

    def set_device(chosen):
        index = chosen if isinstance(chosen, int) else torch.device(chosen).index or 0
        if index >= count.value:
            raise RuntimeError("CUDA error: invalid device ordinal")
        current.value = index

    properties = SimpleNamespace(
        name="Pretend H100", major=9, minor=0, total_memory=total, multi_processor_count=processors
    )
    # transformers chooses the kernel for a mixture of experts by the memory's speed.
    vars(properties).update(memory_clock_rate=2_619_000, memory_bus_width=5120, L2_cache_size=50 * 2**20)
    vars(torch.cuda).update(
        dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _returning(True)),
        **dict.fromkeys(("init", "_lazy_init", "_lazy_call", "empty_cache"), _returning(None)),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream),
        **dict.fromkeys(("stream", "device", "device_of"), _Context),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: allocated.value),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_: peak.value),
        device_count=lambda: count.value,
        current_device=lambda: current.value,
        set_device=set_device,
        synchronize=_synchronize,
        is_current_stream_capturing=_returning(False),
        get_device_properties=_returning(properties),
        get_device_capability=_returning((properties.major, properties.minor)),
        get_device_name=_returning(properties.name),
        memory_stats=_returning({}),
        mem_get_info=lambda *_: (total - allocated.value, total),
        reset_peak_memory_stats=lambda *_: setattr(peak, "value", allocated.value),
        set_per_process_memory_fraction=lambda share, *_: setattr(limit, "value", int(share * total)),
        get_per_process_memory_fraction=lambda *_: limit.value / total,
        # The CPU kernels draw from the CPU's generator.
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        nvtx=SimpleNamespace(range_push=_returning(None), range_pop=_returning(None)),
    )
    torch.Tensor.record_stream = _returning(None)
    _use_gloo_as_nccl()
    # Without its CUDA backend, bitsandbytes quantizes with plain torch operators.
    sys.modules["bitsandbytes.backends.cuda"] = backend = ModuleType("bitsandbytes.backends.cuda")
    backend.ops = None


def _use_gloo_as_nccl():
    start = torch.distributed.init_process_group

    def init_process_group(backend=None, device_id=None, **options):
        return start("cpu:gloo,cuda:gloo", **options)

    def for_gpu_tensors_only(collective):
        @functools.wraps(collective)
        def checked(*args, **kwargs):
            if any(torch.is_tensor(leaf) and not leaf.is_cuda for leaf in tree_leaves((args, kwargs))):
                raise RuntimeError("No backend type associated with device type cpu")
            return collective(*args, **kwargs)

        return checked

    torch.distributed.init_process_group = init_process_group
    for name in _COLLECTIVES:
        setattr(torch.distributed, name, for_gpu_tensors_only(getattr(torch.distributed, name)))
