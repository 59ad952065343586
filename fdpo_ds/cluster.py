"""Living under a scheduler: ranks from Slurm, stop signals, and requeueing. Imports no torch, so it can start first."""

import logging
import os
import signal
import subprocess

from fdpo_ds.errors import UserError

log = logging.getLogger(__name__)

STOPPED_EXIT_CODE = 75
"""EX_TEMPFAIL: the run is saved, and the same command continues it."""


class Stopped(Exception):
    """All ranks have agreed to stop, after a signal."""


class StopSignal:
    """Signals only set a flag. The ranks act on it together, between steps."""

    received = False

    @classmethod
    def listen(cls) -> None:
        def note(*_: object) -> None:
            cls.received = True

        cls.received = False
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, note)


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
    # With --gpus-per-task, each task sees only its own GPU, as number 0.
    sees_one_gpu = "SLURM_GPUS_PER_TASK" in env and "," not in env.get("CUDA_VISIBLE_DEVICES", "")
    env["LOCAL_RANK"] = "0" if sees_one_gpu else env["SLURM_LOCALID"]


def requeue_if_asked() -> None:
    """launch/slurm.sbatch asks for it. A job that was cancelled is no longer running, and stays cancelled."""
    job = os.environ.get("SLURM_JOB_ID")
    if not (job and os.environ.get("FDPO_REQUEUE")):
        return
    state = subprocess.run(["squeue", "--noheader", "--jobs", job, "--format", "%T"], capture_output=True, text=True)
    if "RUNNING" in state.stdout.split():
        log.info("Requeueing job %s.", job)
        subprocess.run(["scontrol", "requeue", job], check=False)
