"""Runs a function on real DeepSpeed ranks. They fork from a server that has done the slow imports once."""

import contextlib
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from fdpo_ds.commands.cli import main

# The server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")]))
# Real CUDA does not survive a fork, and any import may start it.
_CONTEXT = multiprocessing.get_context("spawn" if torch.version.cuda and torch.cuda.is_available() else "forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])
_TIME_LIMIT = 600


class RankError(Exception):
    def __init__(self, output, code):
        super().__init__(output)
        self.code = code


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(environment, folder, outcome, function, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    if os.getenv("FDPO_TEST_NO_FIGURES"):
        # A GPU host may have no matplotlib.
        with contextlib.suppress(ImportError):
            from fdpo_ds.reports import report

            report.write_report = lambda runs, folder, others=(): folder / "report.html"
    with outcome.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        torch.save(function(*args, **kwargs), outcome)
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None


def on_ranks(count, function, *args, wait_for_all=False, **kwargs):
    """Each rank's result, with rank 0's output printed. As under a launcher, the first failure ends the others."""
    launcher = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [Path(folder, f"{rank}.pt") for rank in range(count)]
        processes = []
        for rank, outcome in enumerate(outcomes):
            own = launcher | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            outcome.with_suffix(".log").touch()
            arguments = (dict(os.environ) | own, Path.cwd(), outcome, function, args, kwargs)
            processes.append(_CONTEXT.Process(target=_rank_main, args=arguments))
            processes[-1].start()
        try:
            deadline = time.monotonic() + _TIME_LIMIT
            while running := [process.sentinel for process in processes if process.is_alive()]:
                if any(process.exitcode for process in processes) and not wait_for_all:
                    break
                assert wait(running, deadline - time.monotonic()), "the ranks hang"
            if codes := [process.exitcode for process in processes if process.exitcode]:
                raise RankError("\n".join(outcome.with_suffix(".log").read_text() for outcome in outcomes), min(codes))
        finally:
            for process in processes:
                process.kill()
                process.join()
        print(outcomes[0].with_suffix(".log").read_text())
        return [torch.load(outcome, weights_only=False) for outcome in outcomes]


def flags(**settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def run_commands(command_lines):
    for command_line in command_lines:
        main(command_line)


def fdpo(command, *runs, ranks=1, **shared):
    """Runs `fdpo COMMAND` with the shared settings, once for each dict in `runs` or else once."""
    on_ranks(ranks, run_commands, [[*command.split(), *flags(**shared | run)] for run in runs or [{}]])
