"""Training a study's runs on this machine, each in a process of its own."""

import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from tqdm import tqdm

from fdpo_ds.common.cluster import STOPPED_EXIT_CODE, LocalRanks, Stopped, StopSignal
from fdpo_ds.common.errors import UserError
from fdpo_ds.model.devices import visible_devices
from fdpo_ds.study.plan import Task

_POLL_SECONDS = 0.5


class Lane:
    """A share of the machine."""

    def __init__(self, number: int, lanes: int) -> None:
        devices = visible_devices()
        self._ranks, self._environment = 1, dict(os.environ)
        if devices[0].type == "cuda":
            if lanes > len(devices):
                raise UserError(f"--parallel {lanes} is more than the {len(devices)} GPUs here. Lower it.")
            ids = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(devices))))).split(",")
            self._ranks = len(devices) // lanes
            self._environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids[number * self._ranks :][: self._ranks])
        cores = len(os.sched_getaffinity(0)) // (lanes * self._ranks)
        if lanes * self._ranks > 1:
            self._environment.setdefault("OMP_NUM_THREADS", str(max(1, cores)))

    def start(self, config: Path, *flags: str, output: Path | None = None) -> LocalRanks:
        command = [sys.executable, "-m", "fdpo_ds.train", "--config", str(config), *flags]
        with output.open("a") if output else nullcontext() as stream:
            return LocalRanks(command, self._ranks, self._environment, stream)


def score_reference(config: Path) -> None:
    """With the whole machine."""
    with StopSignal.listening():
        process = Lane(0, 1).start(config, "--reference_only")
        while process.poll() is None:
            _pause([process])
    if process.returncode == STOPPED_EXIT_CODE:
        raise Stopped
    if process.returncode:
        raise UserError("The reference pass failed, for the reason above.")


def train_all(tasks: list[Task], configs: list[Path], parallel: int) -> dict[str, str]:
    """One run's failure does not stop the others. Returns why each one failed, by its name."""
    free, waiting = [Lane(number, parallel) for number in range(parallel)], list(zip(tasks, configs, strict=True))
    running: dict[LocalRanks, tuple[Task, Lane, int]] = {}
    failures = {}
    form = "{l_bar}{bar}| {n:.2f}/{total} runs, {remaining} left"
    bar = tqdm(desc="Training", total=len(tasks), initial=sum(map(_share_done, tasks)), bar_format=form, smoothing=0)
    with StopSignal.listening(), bar:
        while waiting or running:
            while free and waiting:
                (task, config), lane = waiting.pop(0), free.pop()
                _log_of(task).parent.mkdir(exist_ok=True)
                bar.write(f"Started {task.folder.name}. Its output is in {_log_of(task)}.")
                logged = _log_of(task).stat().st_size if _log_of(task).exists() else 0
                running[lane.start(config, output=_log_of(task))] = task, lane, logged
            _pause(list(running))
            if progress := sum(map(_share_done, tasks)) - bar.n:
                bar.update(progress)
            for process in [process for process in running if process.poll() is not None]:
                task, lane, logged = running.pop(process)
                free.append(lane)
                if process.returncode:
                    failures[task.folder.name] = _reason(task, process.returncode, logged)
                    bar.write(f"{task.folder.name} failed: {failures[task.folder.name]}")
    return failures


def _pause(processes: list[LocalRanks]) -> None:
    """A stop signal or Ctrl-C is passed on, and the runs get the time to save. A second Ctrl-C ends them."""
    try:
        time.sleep(_POLL_SECONDS)
        if StopSignal.received or any(process.poll() == STOPPED_EXIT_CODE for process in processes):
            raise Stopped
    except (Stopped, KeyboardInterrupt):
        for process in processes:
            process.send_signal(signal.SIGTERM)
        try:
            for process in processes:
                process.wait()
        except KeyboardInterrupt:
            for process in processes:
                process.send_signal(signal.SIGKILL)
        raise


def _log_of(task: Task) -> Path:
    return task.folder.parent / "logs" / f"{task.folder.name}.log"


def _share_done(task: Task) -> float:
    if task.run.is_finished:
        return 1
    try:
        with task.run.metrics.open("rb") as lines:
            return sum(1 for _ in lines) / task.run.read_record().total_steps
    except (OSError, KeyError, UserError):
        return 0


def _reason(task: Task, code: int, logged_before: int) -> str:
    lines = _log_of(task).read_bytes()[logged_before:].decode(errors="replace").splitlines()
    said = (line.removeprefix("Error: ") for line in lines if line.startswith("Error: "))
    return next(said, f"exit code {code}. See {_log_of(task)}.")
