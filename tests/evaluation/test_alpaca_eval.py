import csv
import gzip
import json
import random
import re
import time
from collections import Counter
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.service import Raw, error, rate_limit, said

MODELS = ["claude-2", "alpaca-7b", "gpt4_gamed", "FuseChat-Gemma-2-9B-Instruct", "FuseChat-Llama-3.2-1B-Instruct"]


def recorded(model):
    return json.loads(gzip.decompress(tiny.shared_data(f"alpaca_eval/annotations/{model}.json.gz").read_bytes()))


def saved(rows, name="rows.json"):
    Path(name).write_text(json.dumps(rows))
    return name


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


def test_unusable_annotations_are_counted_and_never_scored(evaluate, refused, alpaca_dir):
    rows = recorded("alpaca-7b")[1:]
    rows[0]["preference"], rows[1]["preference"], rows[2]["preference"] = None, 7, 0
    results = evaluate("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)
    assert results["judging"]["failures"] == {"missing": 1, "no preference": 1, "preference out of range": 1}
    assert results["win_rate"] == pytest.approx(100 * (0.5 + sum(row["preference"] - 1 for row in rows[3:])) / 802)
    assert results["length_controlled_winrate"] == pytest.approx(5.9, abs=0.5)
    assert "705 × missing" in refused("alpaca_eval", annotations=saved(rows[3:103]), data_dir=alpaca_dir)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[3].update(instruction="Who?"), "row 3: 'Who?' is not one of AlpacaEval's"),
        (lambda rows: rows[3].update(output_1="Another baseline"), "row 3: output_1 is not the baseline's"),
        (lambda rows: rows[3].pop("output_2"), "row 3: output_2: Field required"),
        (lambda rows: rows.append(rows[0] | {"preference": 2}), "row 805: an earlier row has the same"),
        (lambda rows: rows[3].update(annotator="other"), "mixes the judges"),
        (list.clear, "has no rows"),
    ],
)
def test_wrong_annotations_are_refused(change, message, refused, alpaca_dir):
    change(rows := recorded("gpt4_gamed"))
    assert message in refused("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)


def test_length_control_is_never_guessed(evaluate, refused, alpaca_dir):
    file, bare = saved(recorded("gpt4_gamed")), tiny.shared_data("alpaca_eval")
    assert "lacks df_gamed.csv" in refused("alpaca_eval", annotations=file, data_dir=bare)
    for settings in ({"data_dir": bare, "length_controlled": False}, {"data_dir": alpaca_dir, "max_prompts": 100}):
        assert evaluate("alpaca_eval", annotations=file, **settings)["length_controlled_winrate"] is None


def test_the_baseline_ties_with_itself_without_a_call(evaluate, alpaca_dir, service):
    baseline = alpaca_dir / "alpaca_eval_gpt4_baseline.json.gz"
    results = evaluate("alpaca_eval", model_outputs=baseline, data_dir=alpaca_dir, judge="j", judge_url=service.url)
    assert (results["win_rate"], results["length_controlled_winrate"], service.requests) == (50, 50, [])


def test_a_model_answers_and_a_local_judge_needs_no_key(evaluate, alpaca_dir, model_dir, service):
    settings = {"data_dir": alpaca_dir, "max_prompts": 2, "max_new_tokens": 4}
    assert "win_rate" not in evaluate("alpaca_eval", model_dir, **settings)
    outputs = json.loads(Path("out/model_outputs.json").read_text())
    assert [sorted(row) for row in outputs] == [["dataset", "generator", "instruction", "output"]] * 2
    service.reply = lambda request: said("M")
    evaluate("alpaca_eval", model_dir, judge="j", judge_url=service.url, **settings)
    assert [row["output_2"] for row in json.loads(Path("out/annotations.json").read_text())] == [
        row["output"] for row in outputs
    ]
    judge = tiny.save_model(Path("judge"), max_position_embeddings=8192)
    assert 0 < evaluate("alpaca_eval", model_dir, judge=judge, **settings)["win_rate"] < 100
