"""launch/slurm.sbatch on a real two-node Slurm, inside a network namespace that has only loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests import tiny
from tests.ranks import flags

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES State=UP
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=g1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17003 CPUs=8 Gres=gpu:4
NodeName=g2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17004 CPUs=8 Gres=gpu:4
PartitionName=gpus Nodes=g1,g2 State=UP
"""
# Slurm counts, binds and names any files that it is told are GPUs.
GPUS = "NodeName=g[1-2] Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env"
DAEMONS = """
ip link set lo up
# glibc resolves no IPv4 address while 127.0.0.1 is the only one.
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket $PWD/munge.socket --pid-file munge.pid --seed-file seed &
until [ -S munge.socket ]; do sleep 0.1; done
for gpu in 0 1 2 3; do mknod gpu$gpu c 1 3; done
slurmctld -D -c &
for node in n1 n2 g1 g2; do slurmd -D -N $node & done
wait
"""
SAY_PLACE = """
from os import environ as env
from fdpo_ds.common.slurm_job import adopt_slurm_ranks
adopt_slurm_ranks()
gpu = env["CUDA_VISIBLE_DEVICES"].split(",")[int(env["LOCAL_RANK"])]
print(env["SLURMD_NODENAME"], gpu, env["WORLD_SIZE"], file=open("rank-" + env["RANK"], "w"))
"""


def wait_until(condition, explain):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


@pytest.fixture(scope="module")
def slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.skip("Slurm is not installed")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("Slurm needs root here, to make a network namespace")
    # Short, because a socket's path has a limit.
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        Path(folder, "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        Path(folder, "gres.conf").write_text(GPUS.format(folder=folder))
        own = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = ["unshare", "--net", "bash", "-ec", DAEMONS]
        daemons = subprocess.Popen(
            command, cwd=folder, env=os.environ | own, stdout=log, stderr=log, start_new_session=True
        )

        def run(*words):
            inside = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net", *map(str, words)]
            return subprocess.run(inside, env=os.environ | own, capture_output=True, text=True).stdout.strip()

        try:
            wait_until(lambda: Path(folder, "munge.socket").exists(), Path(folder, "log").read_text)
            wait_until(lambda: run("sinfo", "-h", "-o", "%D %t") == "4 idle", Path(folder, "log").read_text)
            yield run
            run("scancel", "--me")
        finally:
            os.killpg(daemons.pid, signal.SIGKILL)


class Job:
    def __init__(self, slurm, **settings):
        script = tiny.ROOT / "launch/slurm.sbatch"
        self.slurm, self.id = (
            slurm,
            slurm("sbatch", "--parsable", "--nodes=2", "--output=log", script, *flags(**settings)),
        )

    def field(self, name):
        return dict(word.partition("=")[::2] for word in self.slurm("scontrol", "show", "job", self.id).split())[name]

    def wait_until(self, condition):
        wait_until(condition, lambda: self.field("JobState") + Path("log").read_text())

    def wait_for_a_step_after(self, count):
        metrics = Path("out/metrics.jsonl")
        self.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > count)


def test_a_signalled_job_requeues_and_a_cancelled_one_does_not(slurm, model_dir, data_file):
    settings = {"model_name_or_path": model_dir, "dataset_name": data_file, "global_batch_size": 1, "report_to": "none"}
    settings |= {"max_steps": 600, "learning_rate": 1e-4, "lora_dropout": 0.1, "track_pairs": 0}
    settings["dataset_name"] = tiny.write_jsonl(data_file, tiny.records(600))
    job = Job(slurm, output_dir="out", **settings)
    job.wait_for_a_step_after(0)
    slurm("scancel", "--signal=USR1", job.id)
    job.wait_until(lambda: job.field("Restarts") == "1" and job.field("JobState") != "COMPLETING")
    stopped_at = len(tiny.read_jsonl("out/metrics.jsonl"))
    assert Path(f"out/checkpoints/step-{stopped_at}").exists()

    job.wait_for_a_step_after(stopped_at)
    slurm("scancel", job.id)
    job.wait_until(lambda: job.field("JobState") == "CANCELLED" and not slurm("squeue", "-h"))
    assert job.field("Restarts") == "1"
    assert f"Continuing from out/checkpoints/step-{stopped_at}" in Path("log").read_text()
    assert json.loads(Path("out/run.json").read_text())["facts"]["world_size"] == 2

    steps = tiny.read_jsonl("out/metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert Path(f"out/checkpoints/step-{len(steps)}").exists()


def test_a_job_finishes_with_no_network(slurm, model_dir, data_file, monkeypatch):
    # The model is in the hub's cache, as a dry run leaves it, and nothing answers at the hub's address.
    cached, commit = Path("hub/models--made-up--tiny"), "0" * 40
    shutil.copytree(model_dir, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent.resolve()))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    job = Job(slurm, model_name_or_path="made-up/tiny", dataset_name=data_file, output_dir="out", track_pairs=0)
    job.wait_until(lambda: job.field("JobState") in ("COMPLETED", "FAILED"))
    assert job.field("JobState") == "COMPLETED", Path("log").read_text()
    assert Path("out/final/adapter_model.safetensors").exists()


def test_a_real_failure_is_not_requeued(slurm, common):
    job = Job(slurm, deepspeed="missing.json", **common)
    job.wait_until(lambda: job.field("JobState") == "FAILED")
    assert job.field("Restarts") == "0"
    assert "Cannot read the DeepSpeed file missing.json" in Path("log").read_text()


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("--nodes=2 --gpus-per-node=4", 8),
        ("--gpus-per-node=4 --ntasks-per-node=1", 4),
        ("--ntasks=2 --gpus-per-task=4 --cpus-per-task=8", 8),
        ("--nodes=2 --gpus-per-node=2 --ntasks-per-node=8", 4),
        ("--ntasks=5 --gpus-per-task=1", 5),
        ("--ntasks=2 --gpus-per-task=2", 4),
        ("--ntasks=3 --gpus-per-task=2", 0),
    ],
)
def test_every_gpu_gets_one_rank(options, ranks, slurm):
    Path("fdpo").write_text(f"#!{sys.executable}\n{SAY_PLACE}")
    Path("fdpo").chmod(0o755)
    path, script = f"PATH={Path.cwd()}:{os.environ['PATH']}", tiny.ROOT / "launch/slurm.sbatch"
    job = slurm("env", path, "sbatch", "--parsable", "--partition=gpus", "--output=log", *options.split(), script)
    wait_until(lambda: not slurm("squeue", "-h", "-j", job), lambda: slurm("squeue"))
    places = [file.read_text().split() for file in Path().glob("rank-*")]
    assert len({(node, gpu) for node, gpu, size in places if size == str(ranks)}) == ranks, Path("log").read_text()
    assert "Warning" not in Path("log").read_text()
    assert ("different numbers of GPUs" in Path("log").read_text()) == (ranks == 0)


def test_a_study_runs_as_an_array(slurm, model_dir, data_file):
    train = {"model_name_or_path": str(model_dir), "dataset_name": str(data_file), "report_to": "none"}
    Path("s.yaml").write_text(json.dumps({"train": train, "grid": {"seed": [1, 2]}}))
    submitted = slurm("fdpo", "study", "s.yaml", "--slurm", "--sbatch_options=--time=30")
    assert submitted.count("Submitted") == 3
    assert "Submitted" not in slurm("fdpo", "study", "s.yaml", "--slurm")
    Path("s.yaml").write_text("edited while the jobs wait")

    def logs():
        return "".join(file.read_text() for file in Path("runs/s/logs").iterdir())

    wait_until(lambda: not slurm("squeue", "-h"), logs)
    assert "2 runs" in Path("runs/s/report/report.html").read_text(), logs()
    assert logs().count("Reference: scored") == 1
    for seed in (1, 2):
        assert json.loads(Path(f"runs/s/seed-{seed}/run.json").read_text())["settings"]["seed"] == seed
