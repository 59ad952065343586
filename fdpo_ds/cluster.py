"""Living under a scheduler: ranks from Slurm, stop signals, and requeueing. Imports no torch, so it can start first."""

import logging
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from fdpo_ds.errors import UserError

log = logging.getLogger(__name__)

_FREE_RESTARTS = 2
_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
STOPPED_EXIT_CODE = 75
"""EX_TEMPFAIL: the run is saved, and the same command continues it."""


class Stopped(Exception):
    """All ranks have agreed to stop, after a signal."""


class StopSignal:
    """Signals only set a flag. The ranks act on it together, between steps."""

    received = 0
    """The signal's number."""
    has_made_progress = False

    @classmethod
    def listen(cls) -> None:
        def note(number: int, _: object) -> None:
            cls.received = number

        cls.received, cls.has_made_progress = 0, False
        for number in _STOP_SIGNALS:
            signal.signal(number, note)

    @classmethod
    @contextmanager
    def listening(cls) -> Iterator[None]:
        """For a while, after which these signals end the process again."""
        before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        cls.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def adopt_slurm_ranks() -> None:
    """Under srun, and unless another launcher has already done so, sets what torch.distributed reads."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return
    if "MASTER_ADDR" not in env and int(env["SLURM_STEP_NUM_NODES"]) > 1:
        raise UserError("Set MASTER_ADDR to the job's first node, or submit with launch/slurm.sbatch, which does.")
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    # Jobs that share a node need different ports, below the range that the kernel hands out.
    env.setdefault("MASTER_PORT", str(20_000 + int(env["SLURM_JOB_ID"]) % 10_000))
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    # Where Slurm binds a GPU to each task, the task sees it as number 0.
    sees_one_gpu = len(list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(",")))) == 1
    env["LOCAL_RANK"] = "0" if sees_one_gpu else env["SLURM_LOCALID"]


def requeue_if_asked() -> None:
    """launch/slurm.sbatch asks for it. A job that was cancelled is no longer running, and stays cancelled."""
    env = os.environ
    if not env.get("FDPO_REQUEUE"):
        return
    is_stuck = StopSignal.received == signal.SIGUSR1 and not StopSignal.has_made_progress
    if is_stuck and int(env.get("SLURM_RESTART_COUNT", "0")) >= _FREE_RESTARTS:
        log.error(
            "The time limit came before any progress, so the job is not requeued. Raise --time, or set --track_pairs."
        )
        return
    # An array's own id would stand for all of its tasks.
    job = (
        f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        if "SLURM_ARRAY_TASK_ID" in env
        else env["SLURM_JOB_ID"]
    )
    state = subprocess.run(["squeue", "--noheader", "--jobs", job, "--format", "%T"], stdout=subprocess.PIPE, text=True)
    if "RUNNING" in state.stdout.split():
        log.info("Requeueing job %s.", job)
        state = subprocess.run(["scontrol", "requeue", job], text=True)
    if state.returncode:
        log.error("Job %s could not be requeued. Submit it again.", job)
