"""What a process does inside a Slurm job: it takes its rank from Slurm, and requeues the job after a stop signal."""

import logging
import os
import signal
import socket
import subprocess

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.stopping import StopSignal

log = logging.getLogger(__name__)

_FREE_RESTARTS = 2
"""A job that reaches its time limit without any progress is requeued only if it has had fewer restarts than this."""


def adopt_slurm_ranks() -> None:
    """Under srun, sets the variables that torch.distributed reads, unless another launcher already has."""
    env = os.environ
    if "RANK" in env or "SLURM_STEP_NUM_TASKS" not in env:
        return
    gpus = len(list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    if gpus > 1:
        _check_one_task_per_gpu(gpus)
    if int(env["SLURM_STEP_NUM_TASKS"]) == 1:
        return
    if "MASTER_ADDR" not in env and int(env["SLURM_STEP_NUM_NODES"]) > 1:
        raise UserError("Set MASTER_ADDR to the job's first node, or submit with launch/slurm.sbatch, which does.")
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    # Jobs that share a node need different ports, below the range that the kernel hands out.
    env.setdefault("MASTER_PORT", str(20_000 + int(env["SLURM_JOB_ID"]) % 10_000))
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    # If Slurm has bound GPUs to each task, the task sees only its own, numbered from 0.
    env["LOCAL_RANK"] = "0" if gpus == 1 or 0 < gpus < _gpus_on_node(gpus) else env["SLURM_LOCALID"]


def _gpus_on_node(seen: int) -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", seen))


def _check_one_task_per_gpu(seen: int) -> None:
    tasks, gpus = len(os.environ["SLURM_GTIDS"].split(",")), _gpus_on_node(seen)
    found = f"{socket.gethostname()} has {gpus} GPUs for {tasks} task{'s' * (tasks > 1)}"
    way_out = "Submit launch/slurm.sbatch with --nodes and --gpus-per-node, or start one task for each GPU."
    if tasks > gpus:
        raise UserError(f"{found}. {way_out}")
    if tasks < gpus and os.environ["SLURM_LOCALID"] == "0":
        log.warning("Warning: %s, and a task uses only one. %s", found, way_out)


def requeue_if_asked() -> None:
    """launch/slurm.sbatch asks by setting FDPO_REQUEUE. A cancelled job is no longer running, and stays cancelled."""
    env = os.environ
    if not env.get("FDPO_REQUEUE") or StopSignal.was_ctrl_c():
        return
    is_stuck = StopSignal.received == signal.SIGUSR1 and not StopSignal.has_made_progress
    if is_stuck and int(env.get("SLURM_RESTART_COUNT", "0")) >= _FREE_RESTARTS:
        log.error("The time limit came before any progress, so the job is not requeued. Raise --time.")
        return
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:
        # One task of an array has the array's own id, which would requeue all of its tasks.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    state = subprocess.run(["squeue", "--noheader", "--jobs", job, "--format", "%T"], stdout=subprocess.PIPE, text=True)
    if "RUNNING" in state.stdout.split():
        log.info("Requeueing job %s.", job)
        state = subprocess.run(["scontrol", "requeue", job], text=True)
    elif not state.returncode:
        log.info("Slurm is ending job %s. Unless Slurm requeues it, submit it again to continue.", job)
    if state.returncode:
        log.error("Job %s could not be requeued. Submit it again.", job)
