import json
from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.data.holdout import hold_out
from fdpo_ds.data.prepare import load_pairs
from fdpo_ds.data.settings import DataSettings
from tests import tiny
from tests.ranks import fdpo


@pytest.mark.parametrize(("size", "least"), [(0.2, 40), (7, 7), (0.0001, 1)])
def test_held_out_prompts_are_on_one_side_only(size, least, tmp_path, tokenizer):
    records = tiny.records(200)
    data = load_pairs(DataSettings(dataset_name=tiny.write_jsonl(tmp_path / "a.jsonl", records)), "train", tokenizer)
    train, validation = (side.pairs.rows.tolist() for side in hold_out(data, size))
    assert sorted(train + validation) == list(range(200))
    assert least <= len(validation) <= least + 3
    assert not {records[row]["prompt"] for row in train} & {records[row]["prompt"] for row in validation}
    with pytest.raises(UserError, match="leaves nothing"):
        hold_out(data, 200)


def test_runs_with_held_out_and_named_validation(model_dir, data_file):
    named = {"output_dir": "named", "dataset_train_split": "train[:7]", "dataset_test_split": "train[7:]"}
    fdpo(
        "train",
        {"output_dir": "held", "validation_size": 3},
        named,
        model_name_or_path=model_dir,
        dataset_name=data_file,
        report_to="none",
        track_pairs=0,
    )
    facts = json.loads(Path("held/run.json").read_text())["facts"]
    assert (facts["train_pairs"] + facts["validation_pairs"], facts["train_prompt_format"]) == (11, "plain")
    assert "eval_loss" in tiny.read_jsonl("held/metrics.jsonl")[0]
    assert tiny.read_jsonl("named/skipped.jsonl") == [
        {"split": "validation", "row": 7, "reason": "prompt is in the training data"}
    ]
