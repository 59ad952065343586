import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

from fdpo_ds.objective.loss import Objective, Scores
from fdpo_ds.objective.metrics import pair_metrics
from fdpo_ds.objective.settings import ObjectiveSettings
from fdpo_ds.reports.report import write_report
from fdpo_ds.runs.displacement import monotone_counts, summary
from fdpo_ds.runs.run import Run
from tests import plain, tiny
from tests.ranks import fdpo


@pytest.fixture
def common(common):
    return common | {"output_dir": "out", "report_to": "none", "global_batch_size": 4}


def test_statistics():
    chosen = np.array([-3, -1.005, -0.5, -0.005, 2], np.float32)
    values = summary(chosen, argmin=1 / np.e)
    assert (values["median"], values["share_below_0"], values["share_below_argmin"]) == (-0.5, 0.6, 0.2)
    assert "share_below_argmin" not in summary(chosen, argmin=None)
    assert np.isnan(summary(np.array([np.nan, 1]), argmin=None)["share_below_0"])
    # Falls throughout; recovers and falls again; only noise in epoch 2; not down after epoch 1.
    assert monotone_counts([np.array([-1, -1, -1, 1]), np.array([-2, 0, -1.005, -1]), np.array([-3, -5, -4, -2])]) == [
        3,
        1,
        1,
    ]


def test_effective_beta_and_its_clip():
    ratios = torch.tensor([[0.0, -60.0], [-2.0, 1.0]])
    metrics = pair_metrics(
        Objective(ObjectiveSettings(beta=0.1)), Scores(ratios), Scores(0 * ratios), torch.ones(2, 2), {}
    )
    assert metrics["beta/effective_chosen"] == pytest.approx(0.1 * (1 + np.e**2) / 2)
    assert metrics["beta/effective_rejected"] == pytest.approx(0.1 * np.e**50 / 2)
    assert metrics["beta/clip_share"] == 0.25
    dpo = pair_metrics(
        Objective(ObjectiveSettings(beta=0.1, divergence="dpo")),
        Scores(ratios),
        Scores(0 * ratios),
        torch.ones(2, 2),
        {},
    )
    assert (dpo["beta/effective_rejected"], dpo["beta/clip_share"]) == pytest.approx((0.1, 0))


@pytest.mark.parametrize("placement", ["gathered", "sharded"])
@torch.no_grad()
def test_snapshots_hold_every_row_once(placement, common, ids, tmp_path):
    # Against another model, many winners are down from the start.
    common["ref_model_name_or_path"] = tiny.save_model(tmp_path / "reference", seed=1)
    options = {"learning_rate": 3e-3, "lora_dropout": 0.5, "divergence": "dpo", "weight_placement": placement}
    fdpo("train", ranks=2, num_train_epochs=2, track_steps=4, dataset_test_split="train[7:]", **options | common)
    names = ["epoch-1.parquet", "epoch-2.parquet", "step-4.parquet"]
    for folder in ("out/logratios", "out/logratios/validation"):
        assert sorted(path.name for path in Path(folder).glob("*.parquet")) == names

    first, last = (pd.read_parquet(f"out/logratios/epoch-{epoch}.parquet") for epoch in (1, 2))
    reference = plain.logps(tiny.model(seed=1), ids)
    ratios = plain.logps(AutoModelForCausalLM.from_pretrained("out/final"), ids) - reference
    assert last["row"].tolist() == list(range(11))
    assert last[["chosen_logratio", "rejected_logratio"]].values == pytest.approx(ratios.numpy(), abs=1e-4)
    assert last[["ref_chosen_logp", "ref_rejected_logp"]].values == pytest.approx(reference.numpy(), abs=1e-4)
    assert last["chosen_tokens"].tolist() == [len(chosen) for _, chosen, _ in ids]
    validation = pd.read_parquet("out/logratios/validation/epoch-2.parquet")
    pd.testing.assert_frame_equal(validation, last[7:].reset_index(drop=True), atol=1e-3)

    step = tiny.read_jsonl("out/metrics.jsonl")[-1]
    down = first["chosen_logratio"] < -0.01
    kept_falling = down & (last["chosen_logratio"] < first["chosen_logratio"] - 0.01)
    assert step["displacement/train/down_after_epoch_1"] == down.sum() > 0
    assert step["displacement/train/monotone_share"] == kept_falling.sum() / down.sum()
    assert step["displacement/train/share_below_argmin"] == (last["chosen_logratio"] < -1.01).mean()
    worst = tiny.read_jsonl("out/most_displaced.jsonl")[0]
    assert (worst["row"], worst["prompt"]) == (row := last["chosen_logratio"].argmin(), tiny.records(11)[row]["prompt"])


def test_tracking_leaves_training_as_it_was(common):
    runs = [{"output_dir": "off", "track_pairs": 0}, {"output_dir": "sample", "track_pairs": 5, "track_steps": 1}]
    fdpo("train", *runs, learning_rate=1e-3, lora_dropout=0.3, max_steps=4, **common)
    assert len({Path(folder, "final/adapter_model.safetensors").read_bytes() for folder in ("off", "sample")}) == 1
    assert not Path("off/logratios").exists()
    (rows,) = {tuple(pd.read_parquet(file)["row"]) for file in Path("sample/logratios").iterdir()}
    assert len(rows) == 5


@torch.no_grad()
def test_each_step_records_its_pairs_from_before_its_update(common, ids):
    options = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "divergence": "dpo", "track_pairs": 3}
    fdpo("train", ranks=2, num_train_epochs=2, save_steps=2, **options | common)
    table, metrics = pd.read_parquet("out/step_logratios"), tiny.read_jsonl("out/metrics.jsonl")
    assert table["step"].tolist() == [1] * 4 + [2] * 4 + [3] * 3 + [4] * 4 + [5] * 4 + [6] * 3
    assert [sorted(rows) for _, rows in table.groupby("epoch")["row"]] == [list(range(11))] * 2
    assert table.groupby("step")["chosen_logratio"].mean().tolist() == pytest.approx(
        [step["logratios/chosen"] for step in metrics], abs=1e-5
    )
    # Step 4 starts from the model of epoch 1.
    ratios = plain.logps(AutoModelForCausalLM.from_pretrained("out/epoch-1"), ids) - plain.logps(tiny.model(), ids)
    fourth, last = table[table["step"] == 4], table[table["epoch"] == 2]
    assert fourth[["chosen_logratio", "rejected_logratio"]].values == pytest.approx(
        ratios.numpy()[fourth["row"]], abs=1e-4
    )
    assert [metrics[-1][f"displacement/steps/{name}"] for name in ("pairs", "min", "median")] == pytest.approx(
        [11, last["chosen_logratio"].min(), last["chosen_logratio"].median()]
    )
    lowest = tiny.read_jsonl("out/most_displaced_in_steps.jsonl")
    assert [line["row"] for line in lowest] == last.sort_values("chosen_logratio")["row"].tolist()
    assert [line["chosen"] for line in lowest] == [tiny.records(11)[line["row"]]["chosen"] + "</s>" for line in lowest]
    page = write_report([Run.read(Path("out"))], Path("report")).read_text()
    assert all(text in page for text in ("<td>3 of 11</td>", f"<td>{last['chosen_logratio'].min():.3f}</td>"))


def test_the_default_is_a_sample_of_4096(common, tmp_path):
    rows = [{"prompt": f"{number}:", "chosen": " a", "rejected": " the"} for number in range(4100)]
    common |= {"dataset_name": tiny.write_jsonl(tmp_path / "many.jsonl", rows), "max_steps": 1}
    fdpo("train", {}, {"output_dir": "all", "track_pairs": "all"}, **common)
    assert [len(pd.read_parquet(f"{run}/logratios/step-1.parquet")) for run in ("out", "all")] == [4096, 4100]


def test_an_untrained_policy_is_not_displaced(common, capsys):
    fdpo("train", ranks=2, learning_rate=0, dtype="bfloat16", num_train_epochs=2, **common)
    step = tiny.read_jsonl("out/metrics.jsonl")[-1]
    assert [
        step[f"displacement/train/{name}"] for name in ("share_below_0", "share_below_argmin", "down_after_epoch_1")
    ] == [0] * 3
    output = capsys.readouterr().out
    assert "Displacement: 0% of the chosen training responses" in output
    assert "Report: out/report/report.html" in output


@torch.no_grad()
def plain_ches(model, ids):
    rows = []
    for prompt, *responses in ids:
        chosen, rejected = (
            model.model(torch.tensor([prompt + y])).last_hidden_state[0, len(prompt) - 1 : -1] for y in responses
        )
        rows.append(
            [
                (pool(chosen, 0) @ pool(rejected, 0) - pool(chosen, 0).norm() ** 2).item()
                for pool in (torch.sum, torch.mean)
            ]
        )
    return np.array(rows)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_ches(path, model_dir, data_file, ids):
    fdpo("score", ranks=2, model_name_or_path=model_dir, dataset_name=data_file, scoring_path=path, output="s.parquet")
    assert pd.read_parquet("s.parquet")[["ches", "ches_normalized"]].values == pytest.approx(
        plain_ches(tiny.model(), ids), rel=1e-3, abs=1e-3
    )


def test_risky_pairs_can_be_left_out(common, ids):
    fdpo("train", drop_highest_ches=0.3, **common)
    riskiest = sorted(np.argsort(plain_ches(tiny.model(), ids)[:, 1])[-3:])
    assert [(line["row"], line["reason"]) for line in tiny.read_jsonl("out/skipped.jsonl")] == [
        (row, "high CHES") for row in riskiest
    ]
    assert set(pd.read_parquet("out/logratios/epoch-1.parquet")["row"]) == set(range(11)) - set(riskiest)
    assert json.loads(Path("out/run.json").read_text())["facts"]["total_steps"] == 2


def test_a_formula_trains_like_its_built_in(common):
    runs = [{"output_dir": "name", "divergence": "forward_kl"}, {"output_dir": "formula", "divergence": "-log(t)"}]
    fdpo("train", *runs, learning_rate=1e-3, beta=0.1, **common)
    name, formula = (
        [step["loss"] for step in tiny.read_jsonl(f"{folder}/metrics.jsonl")] for folder in ("name", "formula")
    )
    assert formula == pytest.approx(name, abs=1e-6)
    assert name[-1] != pytest.approx(name[0], abs=1e-3)
