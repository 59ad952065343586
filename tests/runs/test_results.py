import json
from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.results import Result, results_in
from tests import tiny

RELEASED = json.loads((tiny.ROOT / "tests/released/v1/evaluated/results.json").read_text())


def test_a_result_is_read_as_it_was_written():
    Path("results.json").write_text(json.dumps(RELEASED))
    assert json.dumps(Result.read(Path("results.json")).model_dump()) == json.dumps(RELEASED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "a later fdpo_ds"),
        ({"benchmark": "../arena"}, "damaged .benchmark"),
        ({"win_rate": "high"}, "damaged .win_rate"),
        ({"protocol": {}}, "damaged .protocol"),
        ({"protocol": {"prompts": 3, "judge": "j"}}, "judge_mode"),
        ({"results": [{}]}, "damaged .results.0"),
    ],
)
def test_a_damaged_result_is_named(change, message):
    Path("results.json").write_text(json.dumps(RELEASED | change))
    with pytest.raises(UserError, match=rf"results\.json .*{message}"):
        results_in(Path())


def test_a_damaged_result_is_replaced_by_a_new_one():
    Path("results.json").write_text(json.dumps(RELEASED))
    (result := Result.read(Path("results.json"))).file_under(RunFolder(Path("run")))
    (file,) = Path("run").rglob("*.json")
    file.write_bytes(b"\xff\0")
    result.file_under(RunFolder(Path("run")))
    assert Result.read(file) == result
