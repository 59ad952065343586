"""What a device can hold and compute."""

import gc

import psutil
import torch


def visible_devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] or [torch.device("cpu")]


def dtype_on(device: torch.device, setting: str) -> torch.dtype:
    if setting == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return getattr(torch, setting)


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def release_memory() -> None:
    """Returns to the device what a dropped model held. Hooks tie a model into cycles, hence the collection."""
    gc.collect()
    torch.cuda.empty_cache()
