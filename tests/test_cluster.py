import os
import signal
from types import SimpleNamespace

import pytest

from fdpo_ds import cluster

TASK = {"SLURM_JOB_ID": "70", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "MASTER_ADDR": "127.0.0.1"}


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
