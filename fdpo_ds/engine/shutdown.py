"""Ends a command's ranks cleanly, so that each exits with its own exit code."""

import atexit
import gc

import deepspeed.comm
import torch.distributed as dist


def leave_together() -> None:
    """A launcher ends all ranks when one exits with an error, so the others wait while rank 0 closes its files."""
    dist.barrier()
    atexit.register(_join_gloo_threads)


def _join_gloo_threads() -> None:
    """A gloo thread that lets go of its last tensor while Python is shutting down aborts the process.

    These threads end only when their group is freed. DeepSpeed keeps references to it, in globals and in cycles.
    """
    if deepspeed.comm.is_initialized():
        deepspeed.comm.destroy_process_group()
        gc.unfreeze()
        gc.collect()
