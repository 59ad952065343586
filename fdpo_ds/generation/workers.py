"""Decoding on every device: in this process for one, and in a process each for several."""

import multiprocessing
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from fdpo_ds.common.errors import UserError, first_line
from fdpo_ds.common.libraries import quieten
from fdpo_ds.generation.decoding import decode
from fdpo_ds.generation.sampling import Completion
from fdpo_ds.generation.settings import LocalModelSettings
from fdpo_ds.model.devices import release_memory, visible_devices
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.loading import load_model

_FEWEST_FOR_A_DEVICE = 8


def decode_everywhere(
    files: ModelFiles,
    dtype: torch.dtype,
    completions: list[Completion],
    end_tokens: Collection[int],
    settings: LocalModelSettings,
) -> Iterator[Completion]:
    devices = visible_devices()[: max(1, len(completions) // _FEWEST_FOR_A_DEVICE)]
    completions = sorted(completions, key=lambda completion: len(completion.prompt))
    shares = [
        (files, device, dtype, completions[number :: len(devices)], end_tokens, settings)
        for number, device in enumerate(devices)
    ]
    return _decode_on(*shares[0]) if len(shares) == 1 else _in_processes(shares)


def _decode_on(
    files: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    completions: list[Completion],
    end_tokens: Collection[int],
    settings: LocalModelSettings,
) -> Iterator[Completion]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        model = load_model(files, dtype, device=device).to(device).eval()
        # An adapter loads in float32. Buffers stay as they are: bfloat16 would blur the rotary frequencies.
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(dtype) if "lora_" in name else weight.data
        yield from decode(model, completions, end_tokens, settings.generation_batch_size, settings)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{files.base_name} ran out of memory on {device}. Lower --generation_batch_size or --max_new_tokens. "
            "A model that needs several GPUs can be served, with vLLM for example, and named by its URL."
        ) from None
    finally:
        model = None
        release_memory()


def _worker(parent: Connection, share: tuple[Any, ...]) -> None:
    quieten()
    try:
        for completion in _decode_on(*share):
            parent.send(completion)
    except Exception as error:
        parent.send(error if isinstance(error, UserError) else RuntimeError(first_line(error)))
        raise SystemExit(1) from None
    parent.send(None)


def _in_processes(shares: list[Any]) -> Iterator[Completion]:
    """Threads would take turns: a decoding step is mostly Python. A worker whose parent is gone ends as it sends."""
    context, workers = multiprocessing.get_context("spawn"), {}
    try:
        for share in shares:
            receiver, sender = context.Pipe(duplex=False)
            workers[receiver] = context.Process(target=_worker, args=(sender, share), daemon=True)
            workers[receiver].start()
            sender.close()
        busy: list[Any] = list(workers)
        while busy:
            pipe: Any = wait(busy)[0]
            message = pipe.recv()
            if isinstance(message, Exception):
                raise message
            if message is None:
                busy.remove(pipe)
            else:
                yield message
    except EOFError:
        raise UserError("A generating process was killed, perhaps for memory. The same command continues.") from None
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
