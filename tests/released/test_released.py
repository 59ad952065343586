"""What users stored with a release opens whole in every later one."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import xxhash
from safetensors.torch import load_file

from fdpo_ds.reports import comparison
from fdpo_ds.reports.report import find_runs, write_report
from fdpo_ds.runs.displacement import Snapshot
from fdpo_ds.runs.run import Run
from fdpo_ds.training.settings import TrainSettings
from fdpo_ds.training.train import run_training
from tests import tiny
from tests.ranks import RankError, fdpo, flags, on_ranks, run_commands
from tests.released.write import JUDGING, TRAINING

UNFINISHED = Path("runs/squaredpo-5016fb3a")


def read_json(file):
    return json.loads(Path(file).read_text())


def assert_it_ended_as_the_release_would_have():
    assert list(Path("runs").iterdir()) == [UNFINISHED]
    for ours, whole in zip(*(tiny.read_jsonl(f"{run}/metrics.jsonl") for run in (UNFINISHED, "finished")), strict=True):
        whole = {name: value for name, value in whole.items() if "second" not in name and "memory" not in name}
        assert {name: ours[name] for name in whole} == pytest.approx(whole, rel=2e-3, abs=2e-3)
    for file in Path("finished").glob("logratios/**/*.parquet"):
        whole = pd.read_parquet(file)
        ours = pd.read_parquet(UNFINISHED / file.relative_to("finished"))
        pd.testing.assert_frame_equal(ours[whole.columns], whole, rtol=1e-3, atol=1e-3)
    adapters = (load_file(f"{run}/final/adapter_model.safetensors") for run in (UNFINISHED, "finished"))
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


def test_the_same_command_continues_an_unfinished_run(capsys):
    fdpo("train", report_to="none", **TRAINING)
    assert f"Continuing from {UNFINISHED}/checkpoints/step-5" in capsys.readouterr().out
    assert_it_ended_as_the_release_would_have()


def _under_a_later_release(settings):
    class Later(TrainSettings):
        new_setting: int = 1
        lora_alpha: int = 8
        # The run has more pairs than this, as a real one has more than today's default.
        track_pairs: int | str = 5

    run_training(Later.parse(settings | {"report_to": "none"}))


def test_it_continues_under_new_settings_and_other_defaults():
    with pytest.raises(RankError, match="--new_setting was not set and is 2"):
        on_ranks(1, _under_a_later_release, TRAINING | {"new_setting": 2, "output_dir": UNFINISHED})
    on_ranks(1, _under_a_later_release, TRAINING)
    assert_it_ended_as_the_release_would_have()
    # The release recorded no steps' log-ratios, so they start after its checkpoint.
    assert pd.read_parquet(UNFINISHED / "step_logratios")["step"].unique().tolist() == [6, 7, 8, 9]


def test_a_repeat_is_found_by_a_recipe_that_now_says_all():
    repeat = UNFINISHED.rename(f"{UNFINISHED}-2")
    fdpo("train", report_to="none", track_pairs="all", **TRAINING)
    repeat.rename(UNFINISHED)
    assert_it_ended_as_the_release_would_have()


def test_shifted_rows_are_refused():
    rows = tiny.read_jsonl("pairs.jsonl")
    tiny.write_jsonl(Path("pairs.jsonl"), [rows.pop(5), *rows])
    with pytest.raises(RankError, match="the train pairs are the same, but their rows have shifted"):
        fdpo("train", report_to="none", **TRAINING)


def test_runs_are_read_and_reported():
    run = Run.read(Path("finished"))
    assert (len(run.steps), [one.step for one in run.snapshots], len(run.most_displaced)) == (9, [3, 6, 9], 11)
    page = write_report([run, Run.read(UNFINISHED)], Path("report")).read_text()
    mean = pd.read_parquet("finished/logratios/epoch-3.parquet")["chosen_logratio"].mean()
    win_rate = read_json("evaluated/results.json")["win_rate"]
    for expected in (f"<td>{mean:.3f}</td>", f"{win_rate:.2f}", "is unfinished: 5 of 9 steps"):
        assert expected in page


def test_a_collapse_at_a_low_loss_is_seen_in_the_snapshots():
    assert "has collapsed" not in str(comparison.cautions([Run.read(Path("finished"))]))
    snapshot = Snapshot.read(file := Path("finished/logratios/epoch-3.parquet"))
    snapshot.columns["chosen_logratio"] = -9.0 * snapshot.columns["chosen_tokens"]
    snapshot.write(file)
    (caution,) = comparison.cautions([Run.read(Path("finished"))])
    assert "finished has collapsed: at step 9, the chosen responses of the tracked training pairs are 9 nats" in caution


def test_no_answer_or_judgment_is_made_twice(service, capsys):
    # The release named a store after the judge's address, whose port differs from test to test.
    (store,) = Path("cache/judgments").iterdir()
    store.rename(store.with_name(xxhash.xxh3_128_hexdigest(json.dumps([service.url, "judge", "judge"]).encode())))
    before = read_json("evaluated/results.json")
    options = flags(judge_url=service.url, report_to="none", **JUDGING)
    on_ranks(1, run_commands, [["eval", "validation", "finished", *options]])
    assert service.requests == []
    assert capsys.readouterr().out.count("0 of 3 answers to generate") == 2
    names = ("win_rate", "soft_win_rate", "n_wins", "n_losses", "avg_length")
    after = read_json("evaluated/results.json")
    assert [after[name] for name in names] == pytest.approx([before[name] for name in names])


def test_a_study_goes_on_and_a_new_seed_joins_the_old(capsys):
    on_ranks(1, run_commands, [["study", "study.yaml", "--output_dir", "study"]])
    assert "2 runs in study, of which 0 are still to train" in capsys.readouterr().out
    fdpo("train", seed=3, output_dir="study/seed-3", report_to="none", **TRAINING | {"num_train_epochs": 1})
    (group,) = comparison.group_runs(find_runs(["study"], Path()))
    assert [(run.settings["seed"], len(run.evaluations)) for run in group.runs] == [(1, 1), (2, 1), (3, 0)]
