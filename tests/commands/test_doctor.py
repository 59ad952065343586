import json
import math
import sys

import pytest
import torch

from fdpo_ds.commands import cli
from fdpo_ds.commands import doctor as command
from fdpo_ds.doctor import speed, trials
from tests.ranks import on_ranks


def findings(capsys):
    cli.main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    return {finding["name"]: finding["data"] for finding in report["checks"]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_healthy_machine(device, capsys, tmp_path):
    found = findings(capsys)
    assert len(found["devices"]["gpus"]) == torch.cuda.device_count()
    assert ({"kernel liger-norm", "kernel triton-attention"} <= found.keys()) == (device == "cuda")
    runs = [data for name, data in found.items() if name.startswith("train, stop and resume")]
    assert [run["losses"][0] for run in runs] == pytest.approx([math.log(2)] * 2, abs=1e-4)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'ImportError: libcudnn.so.9'; exit 1", "its process ended with code 1.\n        ImportError: libcudnn"),
        ("exec sleep 60", "its process did not end in 0.3 s"),
    ],
)
def test_a_torch_that_crashes_or_hangs(script, said, tmp_path, monkeypatch, capsys):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setitem(command.TIME_LIMIT_SECONDS, "devices", 0.3 if "sleep" in script else 60)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor"])
    output = capsys.readouterr()
    assert said in output.out and "Install fdpo_ds again" in output.out
    assert "These checks failed: devices." in output.err


def test_attention_that_is_right_passes_in_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "dtype_on", lambda *_: torch.bfloat16)
    for seed in range(3):
        torch.manual_seed(seed)
        assert trials.kernels(tmp_path) == {"sdpa": None}


def test_a_gpu_on_which_lora_cannot_go_first_is_healthy(monkeypatch):
    monkeypatch.setattr(command, "_run", lambda *_, **__: [{"lora-first": "it rounds differently"}])
    (finding,) = command._kernels(1)
    assert (finding.problem, str(finding)) == (None, "skipped kernel lora-first: it rounds differently")


def test_a_kernel_that_fails_on_one_gpu_is_named_with_its_cure(monkeypatch):
    monkeypatch.setattr(command, "_run", lambda *_, **__: [{"liger-rope": None}, {"liger-rope": "no compiler"}])
    (finding,) = command._kernels(2)
    assert "FAILED  kernel liger-rope: no compiler." in str(finding) and "install gcc" in str(finding)


@pytest.mark.parametrize(
    ("whole", "stopped", "resumed", "said"),
    [
        ([0.72, 0.6, 0.5, 0.4], [0.72], [0.72, 0.6, 0.5, 0.4], "not ln 2"),
        ([0.6931, 0.6, 0.5, math.nan], [0.6931], [0.6931, 0.6, 0.5, math.nan], "did not fall"),
        ([0.6931, 0.6, 0.5, 0.4], [0.6931, 0.6, 0.5, 0.4], [0.6931, 0.6, 0.5, 0.4], "did not stop"),
        ([0.6931, 0.6, 0.5, 0.4], [0.6931], [0.6931, 0.6, 0.5, 0.45], "the resumed run"),
    ],
)
def test_a_run_that_went_wrong_is_a_problem(whole, stopped, resumed, said):
    assert said in trials._problem_with(whole, stopped, resumed, 1e-3)


def _speeds():
    speed.matmul_flops = lambda *_: 1e12
    small = speed.measure("tiny")
    speed.World.free_memory = lambda _: 2**30
    return small, speed.measure("A")


def test_speed_is_held_against_the_floor_and_skipped_where_the_model_does_not_fit():
    ((small, large),) = on_ranks(1, _speeds)
    # About 13 tokens through 74,000 decoder weights and 8 through a head of 16,000, at 4 FLOP each.
    assert small["pairs_per_second"] / small["share_of_floor"] == pytest.approx(1e12 / 4.4e6, rel=0.25)
    assert large == {"skipped": "it needs 39 GiB, and 1 are free"}
