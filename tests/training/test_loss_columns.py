"""A job whose loss reads the rows' numbers or is the user's own: what is refused, recorded and trained."""

import logging
import math
import re
import signal
from pathlib import Path

import pandas as pd
import pytest

from fdpo_ds import Pairs, UserError
from fdpo_ds.engine.named_columns import check_named_columns
from fdpo_ds.objective.settings import ObjectiveSettings
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.training import job
from fdpo_ds.training.settings import TrainSettings
from tests import tiny
from tests.ranks import RankError, fdpo
from tests.training.test_resume import TRAINING, interrupt, outcome

NAMED = {"margin_column": "score_gap", "weight_column": "WEIGHT"}
OWN_LOSS = """
def my_loss(pairs):
    return pairs.columns["weight"] * (pairs.beta * pairs.link_gap - 1) ** 2
"""


def write(file="a.csv", edits=()):
    """Row 1 is skipped and has no numbers. `edits` are (row, column, cell)."""
    rows = [
        record | {"Score Gap": row / 4 - 0.5, "weight": 1 + row % 3, "id": row, "source": "web"}
        for row, record in enumerate(tiny.records(8))
    ]
    rows[1] |= {"chosen": "", "Score Gap": "", "weight": -1}
    for row, column, cell in edits:
        rows[row][column] = cell
    pd.DataFrame(rows).to_csv(file, index=False)
    return rows


@pytest.fixture
def common(model_dir):
    write()
    return {"model_name_or_path": str(model_dir), "dataset_name": "a.csv", "report_to": "none"}


def prepared(common, **settings):
    return job.prepare_job(TrainSettings.parse(common | settings), ranks=1)


@pytest.mark.parametrize(
    ("edits", "settings", "message"),
    [
        ([], {"weight_column": "wieght"}, "line 2: --weight_column wieght is not a column. Did you mean weight? The"),
        ([], {"margin_column": "source"}, "line 2: --margin_column source is 'web', which cannot be read as a number"),
        ([], {"ignore_columns": "weight"}, "line 2: --weight_column WEIGHT is left out"),
        ([(3, "Score Gap", "")], {}, "line 5: --margin_column score_gap has no value"),
        ([(3, "Score Gap", "NaN")], {"validation_size": 5}, "line 5: --margin_column score_gap has no value"),
        ([(3, "weight", "1,250")], {"dataset_train_split": "train[2:]"}, "line 5: --weight_column WEIGHT is '1,250'"),
        ([(4, "Score Gap", "1e39")], {}, "line 6: --margin_column score_gap is 1e+39, which is not finite"),
        ([(7, "weight", -0.5)], {}, "line 9: --weight_column WEIGHT is -0.5. A weight cannot be negative"),
    ],
)
def test_a_bad_number_is_refused_with_its_line(edits, settings, message, common):
    write(edits=edits)
    with pytest.raises(UserError, match=re.escape(f"a.csv, {message}")):
        prepared(common | NAMED, **settings)


def test_a_validation_file_needs_the_columns_too(common):
    tiny.write_jsonl(Path("test.jsonl"), tiny.records(12)[8:])
    with pytest.raises(RankError, match=r"test.jsonl, line \d: --margin_column score_gap is not a column. No column"):
        fdpo("train", dry_run=True, dataset_test_split="test.jsonl", **common | NAMED)


def test_only_the_columns_that_an_own_loss_reads_must_be_complete(common):
    write(edits=[(3, "Score Gap", "")])
    prepared(common, loss_type=lambda pairs: pairs.chosen * pairs.columns["weight"])
    with pytest.raises(UserError, match=r"'score gap'.* no finite"):
        prepared(common, loss_type=lambda pairs: pairs.chosen * pairs.columns["score gap"])


def test_beside_a_label_a_negative_margin_is_ambiguous(common):
    write(edits=[(row, "won", "rejected" if row < 2 else "chosen") for row in range(8)])
    common |= {"response_columns": ["chosen", "rejected"], "label_column": "won"}
    with pytest.raises(UserError, match=r"line 2: --margin_column score_gap is -0.5.*absolute value"):
        prepared(common | NAMED)
    assert len(prepared(common, margin_column="weight").splits["train"]) == 7


def test_pairs_in_memory_are_checked_by_their_rows():
    pairs = Pairs.from_ids([([1], [2], [3])] * 4, {"Weight": [0, math.nan, 1, -1]})
    settings = ObjectiveSettings(weight_column="weight")
    check_named_columns(pairs[[0, 2]], settings)
    with pytest.raises(UserError, match=r"^Row 1: --weight_column weight has no value.* 1 of the other 2 pairs"):
        check_named_columns(pairs[1:], settings)


def test_an_identity_holds_only_what_the_loss_can_read(common):
    def changed(settings, edit):
        write()
        before = prepared(common, **settings).identity("float32")
        write(edits=[edit])
        after = prepared(common, **settings).identity("float32")
        return {name for name in before | after if before.get(name) != after.get(name)}

    assert not {"loss columns", "loss function"} & prepared(common).identity("float32").keys()
    assert changed({}, (2, "weight", 9)) == changed(NAMED, (2, "id", 9)) == changed(NAMED, (1, "weight", 9)) == set()
    for row in (0, *range(2, 8)):
        assert changed(NAMED | {"validation_size": 3}, (row, "weight", 9)) == {"loss columns"}
    assert changed({"loss_type": lambda pairs: -pairs.link_gap}, (2, "id", 9)) == {"loss columns"}


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"loss_type": "simpo"}, "simpo, β = 2, simpo_gamma 0.5, learning"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}, "sigmoid+sft, β = 0.1, loss_weights 1 0.2, lea"),
        ({"ld_alpha": 0, "use_weighting": True}, "squaredpo, β = 0.01, ld_alpha 0, use_weighting, learning"),
        (NAMED, "squaredpo, β = 0.01, margin_column score_gap, weight_column WEIGHT, learning"),
    ],
)
def test_a_run_names_all_that_is_in_its_loss(settings, line, common, monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger(job.__name__), "info", lambda text, *values: lines.append(text))
    prepared(common, **settings)
    assert lines[0].startswith(f"Objective: {line}")


def test_each_pair_trains_with_its_own_margin_and_weight(common):
    """At the first step every log-ratio is 0, so a pair's loss is its weight times −log σ(−margin)."""
    rows = write()
    settings = {"validation_size": 2, "drop_highest_ches": 0.2, "max_steps": 1, "learning_rate": 1e-12}
    fdpo("train", ranks=2, output_dir="out", **common | NAMED | settings)
    steps = tiny.read_jsonl("out/metrics.jsonl")
    for split, metric, count in (("train", "loss", 3), ("validation", "eval_loss", 3)):
        used = pd.read_parquet(RunFolder(Path("out")).snapshot_files(split)[-1])["row"]
        losses = [rows[row]["weight"] * math.log1p(math.exp(rows[row]["Score Gap"])) for row in used]
        assert len(used) == count
        assert [step[metric] for step in steps if metric in step][-1] == pytest.approx(sum(losses) / count, abs=1e-4)


def test_an_own_loss_resumes_unless_it_or_its_numbers_were_edited(common):
    module = Path("my_module.py")
    module.write_text(OWN_LOSS)
    common |= TRAINING | {"loss_type": "my_module:my_loss", "output_dir": "out"}
    interrupt(common, call=3, fault=signal.SIGTERM)
    module.write_text(OWN_LOSS.replace("- 1)", "- 1.5)"))
    write(edits=[(2, "weight", 9)])
    with pytest.raises(RankError, match="the loss columns changed; the loss function changed"):
        fdpo("train", **common)
    module.write_text(OWN_LOSS)
    write()
    fdpo("train", {}, {"output_dir": "whole"}, **common)
    assert outcome("out") == outcome("whole")
    assert [step["step"] for step in outcome("out")[0] if "loss" in step] == [1, 2, 3, 4]
