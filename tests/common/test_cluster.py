import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fdpo_ds import UserError
from fdpo_ds.common import cluster

TASK = {"SLURM_JOB_ID": "70", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "MASTER_ADDR": "127.0.0.1"}
TASK["SLURM_GTIDS"] = "4,5,6,7"


@pytest.mark.parametrize(("visible", "local_rank"), [("0,1,2,3", "2"), ("2", "0"), ("", "2")])
def test_ranks_and_devices_come_from_slurm(visible, local_rank, monkeypatch):
    environment = TASK | {"SLURM_PROCID": "6", "SLURM_LOCALID": "2", "CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", environment)
    cluster.adopt_slurm_ranks()
    assert [environment[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["6", "8", local_rank]


@pytest.mark.parametrize(
    ("extra", "received", "has_made_progress", "requeued"),
    [
        ({"SLURM_RESTART_COUNT": "9"}, signal.SIGUSR1, True, ["70"]),
        ({}, signal.SIGUSR1, False, ["70"]),
        ({"SLURM_RESTART_COUNT": "2"}, signal.SIGUSR1, False, []),
        ({"SLURM_RESTART_COUNT": "9"}, signal.SIGTERM, False, ["70"]),
        ({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}, signal.SIGUSR1, True, ["70_3"]),
    ],
)
def test_requeueing_neither_loops_nor_touches_other_tasks(extra, received, has_made_progress, requeued, monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(stdout="RUNNING", returncode=0)

    monkeypatch.setattr(os, "environ", TASK | extra | {"FDPO_REQUEUE": "1"})
    monkeypatch.setattr(cluster.subprocess, "run", run)
    monkeypatch.setattr(cluster.StopSignal, "received", received)
    monkeypatch.setattr(cluster.StopSignal, "has_made_progress", has_made_progress)
    cluster.requeue_if_asked()
    assert [command[-1] for command in commands if "requeue" in command] == requeued


def test_gpus_and_tasks_that_do_not_match_are_named(monkeypatch, capsys):
    first = TASK | {"SLURM_PROCID": "4", "SLURM_LOCALID": "0"}
    monkeypatch.setattr(os, "environ", first | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GTIDS": "4"})
    cluster.adopt_slurm_ranks()
    assert "4 GPUs for 1 task, and a task uses only one" in capsys.readouterr().err
    monkeypatch.setattr(os, "environ", first | {"CUDA_VISIBLE_DEVICES": "0,1"})
    with pytest.raises(UserError, match="2 GPUs for 4 tasks"):
        cluster.adopt_slurm_ranks()


LISTENER = """
import sys, time
from fdpo_ds.cluster import StopSignal
StopSignal.listen()
StopSignal.has_made_progress = sys.argv[1] == "True"
print(flush=True)
while not StopSignal.received:
    time.sleep(0.01)
print("still able to write", flush=True)
open("saving", "w")
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("has_made_progress", "environment", "second", "code"),
    [
        (False, {}, None, -signal.SIGINT),
        (True, {}, None, 0),
        (True, {}, signal.SIGTERM, 0),
        (True, {}, signal.SIGINT, 130),
        (True, {"TORCHELASTIC_RUN_ID": "none"}, signal.SIGTERM, 130),
    ],
)
def test_ctrl_c_waits_for_the_save_until_it_is_repeated(has_made_progress, environment, second, code):
    command = [sys.executable, "-c", LISTENER, str(has_made_progress)]
    process = subprocess.Popen(command, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    # As a `| tee` does, which gets the same Ctrl-C.
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    while not Path("saving").exists() and process.poll() is None:
        time.sleep(0.01)
    if second:
        process.send_signal(second)
    if not code:
        process.stdin.close()
    assert process.wait(60) == code


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("exit 0", 0),
        ("[ $RANK = 1 ] && exit 3; exec sleep 600", 3),
        ("sleep 0.$((4 * RANK)); touch $RANK; exit 75", 75),
    ],
)
def test_local_ranks_end_with_a_failure_and_wait_for_a_save(script, code, monkeypatch):
    monkeypatch.setattr(cluster, "_GRACE_SECONDS", 0)
    assert cluster.LocalRanks(["sh", "-c", script], 2, os.environ).wait() == code
    assert Path("1").exists() == (code == 75)
