"""AlpacaEval's real files and recorded judgments, against its leaderboard."""

import csv
import gzip
import json
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.alpaca_files import saved
from tests.evaluation.service import Raw, error, rate_limit

MODELS = ["claude-2", "alpaca-7b", "gpt4_gamed", "FuseChat-Gemma-2-9B-Instruct", "FuseChat-Llama-3.2-1B-Instruct"]


@pytest.fixture(scope="module")
def alpaca_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    for name in ("alpaca_eval_gpt4_baseline.json.gz", "alpaca_eval_clf.txt", "df_gamed.standin.csv"):
        shutil.copy(tiny.shared_data(f"alpaca_eval/{name}"), folder / name.replace(".standin", ""))
    return folder


def recorded(model):
    return json.loads(gzip.decompress(tiny.shared_data(f"alpaca_eval/annotations/{model}.json.gz").read_bytes()))


def assert_as_published(results, model):
    with tiny.shared_data("alpaca_eval/leaderboard.csv").open() as stream:
        published = next(row for row in csv.DictReader(stream) if row[""] == model)
    for name in ("win_rate", "standard_error", "discrete_win_rate", "avg_length", "n_wins", "n_draws", "n_total"):
        assert results[name] == pytest.approx(float(published[name]), abs=1e-6), name
    assert results["length_controlled_winrate"] == pytest.approx(
        float(published["length_controlled_winrate"]), abs=0.25
    )


@pytest.mark.parametrize("model", MODELS)
def test_recorded_annotations_give_the_leaderboard_in_any_order(model, evaluate, alpaca_dir):
    rows = recorded(model)
    random.Random(0).shuffle(rows)
    results = evaluate("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)
    assert_as_published(results, model)
    assert list(results["protocol"]["altered_files"]) == ["df_gamed.csv"]


def test_a_replayed_judge_with_faults_gives_the_leaderboard_and_is_paid_once(evaluate, alpaca_dir, service, capsys):
    rows = recorded("claude-2")
    by_instruction, tries = {row["instruction"]: row for row in rows}, Counter()
    numbers = {row["instruction"]: number for number, row in enumerate(rows)}

    def replay(request):
        instruction = re.search(r'"instruction": """(.*?)""",\n}\n\n## Model', request["messages"][1]["content"], re.S)[
            1
        ]
        tries[instruction] += 1
        number = numbers[instruction] if tries[instruction] == 1 else -1
        if number == 5:
            time.sleep(2.5)
        faults = [rate_limit(), Raw(200, "{not json"), Raw(200, {"choices": []}), error(503, "", {"retry-after-ms": 1})]
        return (
            faults[number % 40]
            if number % 40 < 4
            else Raw(200, {"choices": [by_instruction[instruction]["raw_completion"]]})
        )

    service.reply = replay
    outputs = [{"instruction": row["instruction"], "output": row["output_2"], "generator": "claude-2"} for row in rows]
    settings = {"data_dir": alpaca_dir, "judge": "gpt-4", "judge_url": service.url, "request_timeout": 2}
    results = evaluate("alpaca_eval", model_outputs=saved(outputs[::-1]), **settings)
    assert_as_published(results, "claude-2")
    assert (results["protocol"]["judge"], results["protocol"]["judge_mode"]) == ("gpt-4", "log-probs")
    assert "at most 805 calls" in capsys.readouterr().out
    assert tries[rows[5]["instruction"]] > 1
    fields = {"max_tokens": 1, "temperature": 1, "top_p": 1, "logprobs": True, "top_logprobs": 5, "model": "gpt-4"}
    assert {name: value for name, value in service.requests[0].items() if name != "messages"} == fields
    assert [message["role"] for message in service.requests[0]["messages"]] == ["system", "user"]

    # The recorded verdicts name a position, so they only give these preferences if every swap is the original's.
    written = json.loads(Path("out/annotations.json").read_text())
    assert [row["preference"] for row in written] == pytest.approx([row["preference"] for row in rows], abs=1e-8)
    first_is_ours = [
        f'"m",\n        "output": """{row["output_2"]}"""' in request["messages"][1]["content"]
        for request in service.requests[:1]
        for row in rows[:1]
    ]
    assert first_is_ours == [True], "the first row's judge said M for the baseline"

    calls = len(service.requests)
    assert evaluate("alpaca_eval", model_outputs="out/model_outputs.json", **settings) == results
    assert len(service.requests) == calls
    assert_as_published(evaluate("alpaca_eval", annotations="out/annotations.json", data_dir=alpaca_dir), "claude-2")
    assert json.loads(Path("out/earlier-1/annotations.json").read_text()) == written


def test_a_few_unusable_annotations_barely_move_the_length_control(evaluate, alpaca_dir):
    rows = recorded("alpaca-7b")[1:]
    rows[0]["preference"], rows[1]["preference"], rows[2]["preference"] = None, 7, 0
    results = evaluate("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)
    assert results["length_controlled_winrate"] == pytest.approx(5.9, abs=0.5)
