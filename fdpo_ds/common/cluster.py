"""Living under a scheduler: ranks, stop signals, and requeueing. Imports no torch, so it can start first."""

import ctypes
import logging
import math
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from fdpo_ds.common.errors import UserError

log = logging.getLogger(__name__)

_FREE_RESTARTS = 2
_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
_ONE_KEYPRESS_SECONDS = 0.1
"""Wrappers such as `timeout` deliver one Ctrl-C twice."""
_GRACE_SECONDS = 10
_SET_PARENT_DEATH_SIGNAL = 1
STOPPED_EXIT_CODE = 75
"""EX_TEMPFAIL: the run is saved, and the same command continues it."""
INTERRUPTED_EXIT_CODE = 130


class Stopped(Exception):
    """All ranks have agreed to stop, after a signal."""


class StopSignal:
    """Signals only set a flag. The ranks act on it together, between steps."""

    received = 0
    """The signal's number."""
    has_made_progress = False
    _interrupted_at = math.inf

    @classmethod
    def listen(cls) -> None:
        """From now on, and for Ctrl-C too, unless this is a background job that ignores it."""
        cls._listen_for_stops()
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, cls._on_ctrl_c)

    @classmethod
    @contextmanager
    def listening(cls) -> Iterator[None]:
        """For a while, after which these signals end the process again. Ctrl-C stays a KeyboardInterrupt."""
        before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        cls._listen_for_stops()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @classmethod
    def was_ctrl_c(cls) -> bool:
        return cls._interrupted_at < math.inf

    @classmethod
    def _listen_for_stops(cls) -> None:
        cls.received, cls.has_made_progress, cls._interrupted_at = 0, False, math.inf
        for number in _STOP_SIGNALS:
            signal.signal(number, cls._on_stop)

    @classmethod
    def _on_stop(cls, number: int, _: object) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM. The deepspeed launcher adds one to the first.
        if number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ:
            cls._end_if_asked_again()
        cls.received = number

    @classmethod
    def _on_ctrl_c(cls, number: int, _: object) -> None:
        if cls.was_ctrl_c():
            cls._end_if_asked_again()
            return
        if not cls.has_made_progress:
            raise KeyboardInterrupt
        cls.received, cls._interrupted_at = number, time.monotonic()
        _outlive_pipes()
        _tell("Stopping once the work so far is saved. Ctrl-C again ends at once.")

    @classmethod
    def _end_if_asked_again(cls) -> None:
        if time.monotonic() - cls._interrupted_at > _ONE_KEYPRESS_SECONDS:
            _tell("Interrupted. The same command continues from the last checkpoint.")
            os._exit(INTERRUPTED_EXIT_CODE)


def _outlive_pipes() -> None:
    """Ctrl-C also ends a `| tee log`, and the progress bar's next write would then fail before the save."""
    pipes = select.poll()
    for descriptor in (1, 2):
        pipes.register(descriptor, select.POLLERR)
    time.sleep(_ONE_KEYPRESS_SECONDS)
    for descriptor, _ in pipes.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _tell(message: str) -> None:
    """From a signal handler, which may have interrupted a buffered write."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())


class LocalRanks:
    """A command's ranks on this machine. Unlike a launcher, this lets them take as long as they need to save."""

    def __init__(
        self, command: Sequence[str], ranks: int, environment: Mapping[str, str], output: IO[Any] | None = None
    ) -> None:
        shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        shared["MASTER_PORT"] = str(_free_port())
        places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
        # Ctrl-C, and this process's end however it comes, reach a rank only as the signal to save and stop.
        tie_to_parent = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        self._processes = [
            subprocess.Popen(
                command,
                env={**environment, **place},
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=tie_to_parent,
            )
            for place in places
        ]
        self._first_code, self._deadline = 0, math.inf
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """Once all have ended, the first code other than 0. A rank's failure ends those that wait for it."""
        codes = [process.poll() for process in self._processes]
        if not self._first_code and (code := next(filter(None, codes), 0)):
            self._first_code = code
            if code != STOPPED_EXIT_CODE:
                self._deadline = time.monotonic() + _GRACE_SECONDS
        if time.monotonic() > self._deadline:
            self.send_signal(signal.SIGKILL)
        if None not in codes:
            self.returncode = self._first_code
        return self.returncode

    def wait(self) -> int:
        while (code := self.poll()) is None:
            time.sleep(0.1)
        return code

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def adopt_slurm_ranks() -> None:
    """Under srun, and unless another launcher has already done so, sets what torch.distributed reads."""
    env = os.environ
    if "RANK" in env or "SLURM_STEP_NUM_TASKS" not in env:
        return
    gpus = len(list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    if gpus > 1:
        _check_one_task_a_gpu(gpus)
    if int(env["SLURM_STEP_NUM_TASKS"]) == 1:
        return
    if "MASTER_ADDR" not in env and int(env["SLURM_STEP_NUM_NODES"]) > 1:
        raise UserError("Set MASTER_ADDR to the job's first node, or submit with launch/slurm.sbatch, which does.")
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    # Jobs that share a node need different ports, below the range that the kernel hands out.
    env.setdefault("MASTER_PORT", str(20_000 + int(env["SLURM_JOB_ID"]) % 10_000))
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    # Where Slurm binds GPUs to each task, the task sees its first as number 0.
    env["LOCAL_RANK"] = "0" if gpus == 1 or 0 < gpus < _gpus_on_node(gpus) else env["SLURM_LOCALID"]


def _gpus_on_node(seen: int) -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", seen))


def _check_one_task_a_gpu(seen: int) -> None:
    tasks, gpus = len(os.environ["SLURM_GTIDS"].split(",")), _gpus_on_node(seen)
    found = f"{socket.gethostname()} has {gpus} GPUs for {tasks} task{'s' * (tasks > 1)}"
    way_out = "Submit launch/slurm.sbatch with --nodes and --gpus-per-node, or start one task for each GPU."
    if tasks > gpus:
        raise UserError(f"{found}. {way_out}")
    if tasks < gpus and os.environ["SLURM_LOCALID"] == "0":
        log.warning("Warning: %s, and a task uses only one. %s", found, way_out)


def requeue_if_asked() -> None:
    """launch/slurm.sbatch asks for it. A job that was cancelled is no longer running, and stays cancelled."""
    env = os.environ
    if not env.get("FDPO_REQUEUE") or StopSignal.was_ctrl_c():
        return
    is_stuck = StopSignal.received == signal.SIGUSR1 and not StopSignal.has_made_progress
    if is_stuck and int(env.get("SLURM_RESTART_COUNT", "0")) >= _FREE_RESTARTS:
        log.error("The time limit came before any progress, so the job is not requeued. Raise --time.")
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
    elif not state.returncode:
        log.info("Slurm is ending job %s. Unless Slurm requeues it, submit it again to continue.", job)
    if state.returncode:
        log.error("Job %s could not be requeued. Submit it again.", job)
