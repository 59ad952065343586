import os
import signal
from types import SimpleNamespace

import pytest

from fdpo_ds import UserError
from fdpo_ds.commands import cli
from fdpo_ds.common import slurm_job
from fdpo_ds.training.settings import TrainSettings

TASK = {"SLURM_JOB_ID": "70", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "MASTER_ADDR": "127.0.0.1"}
TASK["SLURM_GTIDS"] = "4,5,6,7"


@pytest.mark.parametrize(("visible", "local_rank"), [("0,1,2,3", "2"), ("2", "0"), ("", "2")])
def test_ranks_and_devices_come_from_slurm(visible, local_rank, monkeypatch):
    environment = TASK | {"SLURM_PROCID": "6", "SLURM_LOCALID": "2", "CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", environment)
    slurm_job.adopt_slurm_ranks()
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
    monkeypatch.setattr(slurm_job.subprocess, "run", run)
    monkeypatch.setattr(slurm_job.StopSignal, "received", received)
    monkeypatch.setattr(slurm_job.StopSignal, "has_made_progress", has_made_progress)
    slurm_job.requeue_if_asked()
    assert [command[-1] for command in commands if "requeue" in command] == requeued


def test_every_node_warns_once_of_its_idle_gpus(monkeypatch, capsys):
    monkeypatch.setitem(cli.COMMANDS, "train", (TrainSettings, lambda settings: None))
    node = dict(os.environ) | TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_NUM_TASKS": "4"}
    warnings = []
    # Two nodes with two tasks each. Rank 2 is the second node's first, and otherwise logs only errors.
    for rank in (3, 2, 1, 0):
        task = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank % 2), "SLURM_GTIDS": "0,1" if rank < 2 else "2,3"}
        monkeypatch.setattr(os, "environ", node | task)
        cli.main(["train"])
        warnings.append(capsys.readouterr().out.count("4 GPUs for 2 tasks, and a task uses only one"))
    assert warnings == [0, 1, 0, 1]


def test_more_tasks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(
        os, "environ", TASK | {"SLURM_PROCID": "4", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "0,1"}
    )
    with pytest.raises(UserError, match="2 GPUs for 4 tasks"):
        slurm_job.adopt_slurm_ranks()
