import json
from pathlib import Path

import pytest
from filelock import FileLock

from tests import tiny
from tests.ranks import RankError, fdpo, free_port

TRL_NAMES = {"loss", "grad_norm", "learning_rate", "logps/chosen", "logps/rejected"}
TRL_NAMES |= {"rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"}


@pytest.fixture
def common(common):
    return common | {"output_dir": "out", "global_batch_size": 4}


def test_mlflow_and_the_metrics_file_agree(common, tmp_path):
    from mlflow import MlflowClient

    fdpo("train", ranks=2, dataset_test_split="train[:3]", max_steps=5, eval_steps=2, learning_rate=1e-3, **common)
    steps = tiny.read_jsonl("out/metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert [step["step"] for step in steps if "eval_loss" in step] == [2, 4, 5]
    names = TRL_NAMES | {"logratios/chosen", "logratios/rejected", "displacement/share", "pairs_per_second"}
    assert steps[1].keys() >= names | {f"eval_{name}" for name in names - {"grad_norm", "learning_rate"}}

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("fdpo").experiment_id])
    assert (run.info.status, run.info.run_id) == (
        "FINISHED",
        json.loads(Path("out/run.json").read_text())["mlflow_run_id"],
    )
    assert (run.data.params["divergence"], run.data.params["world_size"], run.data.params["train_pairs"]) == (
        "squaredpo",
        "2",
        "11",
    )
    assert "version.deepspeed" in run.data.params
    for name in steps[1].keys() - {"step"}:
        history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))
        assert history == [(step["step"], step[name]) for step in steps if name in step]


def test_a_run_starts_by_saying_what_it_trains(common, model_dir, capsys):
    runs = [{}, {"output_dir": "full", "lora_r": 0, "divergence": "alpha", "beta": 0.2, "learning_rate": 1e-6}]
    runs.append({"output_dir": "further", "model_name_or_path": "out/final", "nll_weight": 0.5})
    fdpo("train", *runs, report_to="none", max_steps=1, track_pairs=0, **common)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Objective")
    assert [line.removeprefix("Objective: ") for line in lines if line.startswith("Objective")] == [
        "squaredpo, β = 0.01, learning rate 5e-07 (linear). "
        f"Trained: a new LoRA adapter of rank 16 (all-linear) on {model_dir}.",
        f"alpha with α = 0.5, β = 0.2, learning rate 1e-06 (linear). Trained: all weights of {model_dir}.",
        "squaredpo, β = 0.01, nll_weight 0.5, learning rate 5e-07 (linear). "
        "Trained: the LoRA adapter out/final, of rank 16.",
    ]


def test_a_finished_run_is_never_overwritten(common):
    fdpo("train", report_to="none", **common)
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    with pytest.raises(RankError, match="out holds a finished run"):
        fdpo("train", ranks=2, report_to="none", beta=1, **common)
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*.*")}


def test_a_folder_in_use_is_refused(common):
    with FileLock("out/.lock"), pytest.raises(RankError, match="Another run is using out"):
        fdpo("train", **common)


def test_an_unreachable_server_is_named_without_its_password(common, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(RankError, match="Check MLFLOW_TRACKING_URI") as failure:
        fdpo("train", **common)
    assert "hunter2" not in str(failure.value)
    assert not Path("cache/reference").exists()
