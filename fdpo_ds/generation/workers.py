"""Decodes on all visible devices: in this process if there is one, and otherwise in one process for each."""

import multiprocessing
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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

_FEWEST_PER_DEVICE = 8
"""With fewer completions, loading another copy of the model would take longer than it saves."""

_Job = Callable[[], Iterator[Completion]]


@dataclass(frozen=True)
class Decoder:
    """A model that is loaded only while it decodes. Each device gets a copy of it and a share of the completions."""

    files: ModelFiles
    dtype: torch.dtype
    end_tokens: Collection[int]
    settings: LocalModelSettings

    def decode(self, completions: list[Completion]) -> Iterator[Completion]:
        """Yields each completion as soon as it is done."""
        devices = visible_devices()[: max(1, len(completions) // _FEWEST_PER_DEVICE)]
        completions = sorted(completions, key=lambda completion: len(completion.prompt))
        jobs = [partial(self._decode_on, device, completions[i :: len(devices)]) for i, device in enumerate(devices)]
        return jobs[0]() if len(jobs) == 1 else _in_processes(jobs)

    def _decode_on(self, device: torch.device, completions: list[Completion]) -> Iterator[Completion]:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            model = load_model(self.files, self.dtype, device=device).to(device).eval()
            # An adapter loads in float32. Buffers keep their dtype, since bfloat16 would blur the rotary frequencies.
            for name, weight in model.named_parameters():
                weight.data = weight.data.to(self.dtype) if "lora_" in name else weight.data
            yield from decode(model, completions, self.end_tokens, self.settings.generation_batch_size, self.settings)
        except torch.OutOfMemoryError:
            raise UserError(
                f"{self.files.base_name} ran out of memory on {device}. Lower --generation_batch_size or "
                "--max_new_tokens. A model that needs several GPUs can be served, with vLLM for example, "
                "and named by its URL."
            ) from None
        finally:
            model = None
            release_memory()


def _worker(parent: Connection, job: _Job) -> None:
    quieten()
    try:
        for completion in job():
            parent.send(completion)
    except Exception as error:
        parent.send(error if isinstance(error, UserError) else RuntimeError(first_line(error)))
        raise SystemExit(1) from None
    parent.send(None)


def _in_processes(jobs: Sequence[_Job]) -> Iterator[Completion]:
    """Threads would wait for the GIL, because a decoding step is mostly Python.

    If this process is killed, each worker exits when it next sends a completion.
    """
    context, workers = multiprocessing.get_context("spawn"), {}
    try:
        for job in jobs:
            receiver, sender = context.Pipe(duplex=False)
            workers[receiver] = context.Process(target=_worker, args=(sender, job), daemon=True)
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
