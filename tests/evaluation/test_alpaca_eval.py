import json
import math
import random
import shutil
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from tests import tiny
from tests.evaluation.alpaca_files import COUNT, DIFFICULTY, GAMED, annotations, saved
from tests.evaluation.service import Raw, error, rate_limit, said


def plain_length_control(rows):
    """The weighted logistic regression, fitted by Newton's method. `rows` may lack instructions or preferences."""
    gaps = [len(row["output_1"]) - len(row["output_2"]) for row in rows]
    points = [(row["std_delta_len"], row["index"], 0, 0.1, row["preference"]) for row in GAMED]
    for row, gap in zip(rows, gaps, strict=True):
        if row["preference"] is not None:
            index = int(row["instruction"].split()[-1])
            points.append((gap / statistics.stdev(gaps), index, 1, 1, row["preference"] - 1))
    x = np.array([(math.tanh(gap), DIFFICULTY[index], is_own) for gap, index, is_own, *_ in points])
    weights, wins = np.array([point[3:] for point in points]).T
    theta = np.zeros(3)
    for _ in range(20):
        p = expit(x @ theta)
        theta += np.linalg.solve(x.T * (weights * p * (1 - p)) @ x, x.T @ (weights * (wins - p)))
    return 100 * expit(theta[1] * DIFFICULTY + theta[2]).mean()


def assert_as_computed(results, rows):
    wins = [row["preference"] - 1 for row in rows]
    expected = {
        "win_rate": 100 * statistics.mean(wins),
        "standard_error": 100 * statistics.stdev(wins) / COUNT**0.5,
        "discrete_win_rate": 100 * sum(win > 0.5 for win in wins) / COUNT,
        "n_wins": sum(win > 0.5 for win in wins),
        "n_total": COUNT,
        "avg_length": sum(len(row["output_2"]) for row in rows) // COUNT,
        "length_controlled_winrate": plain_length_control(rows),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_annotations_in_any_order_give_the_win_rates_and_length_is_taken_out(evaluate, alpaca_dir):
    random.Random(0).shuffle(rows := annotations())
    results = evaluate("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)
    assert_as_computed(results, rows)
    assert results["length_controlled_winrate"] < 50 < results["win_rate"]


def test_a_judge_with_faults_reads_both_orders_and_is_paid_once(evaluate, alpaca_dir, service, capsys):
    rows, tries, firsts = annotations(), Counter(), {}

    def reply(request):
        instruction, first, _ = request["messages"][1]["content"].split("|")
        number = int(instruction.split()[-1])
        tries[number] += 1
        faults = [rate_limit(), Raw(200, "{not json"), Raw(200, {"choices": []}), error(503, "", {"retry-after-ms": 1})]
        if tries[number] == 1 and number < len(faults):
            return faults[number]
        firsts[number], win = first[0], rows[number]["preference"] - 1
        chance = win if first == rows[number]["output_2"] else 1 - win
        return said("m", {"m": math.log(chance), "M": math.log(1 - chance)})

    service.reply = reply
    outputs = [{"instruction": row["instruction"], "output": row["output_2"]} for row in rows]
    settings = {"data_dir": alpaca_dir, "judge": "j", "judge_url": service.url}
    results = evaluate("alpaca_eval", model_outputs=saved(outputs[::-1]), **settings)
    assert_as_computed(results, rows)
    assert f"at most {COUNT} calls" in capsys.readouterr().out
    # Whose answer AlpacaEval's coin puts first, the wordy model's or the baseline's. Stored judgments depend on it.
    assert "".join(firsts[number] for number in range(16)) == "wbwwwbwwbwwbbwww"
    fields = {"max_tokens": 1, "temperature": 1, "top_p": 1, "logprobs": True, "top_logprobs": 5, "model": "j"}
    assert {name: value for name, value in service.requests[0].items() if name != "messages"} == fields
    assert service.requests[0]["messages"][0] == {"role": "system", "content": "Pick one."}

    assert evaluate("alpaca_eval", model_outputs="out/model_outputs.json", **settings) == results
    assert len(service.requests) == COUNT + 4
    assert_as_computed(evaluate("alpaca_eval", annotations="out/annotations.json", data_dir=alpaca_dir), rows)


def test_unusable_annotations_are_counted_and_left_out(evaluate, refused, alpaca_dir):
    rows = annotations()[1:]
    rows[0]["preference"], rows[1]["preference"], rows[2]["preference"] = None, 7, 0
    results = evaluate("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)
    assert results["judging"]["failures"] == {"missing": 1, "no preference": 1, "preference out of range": 1}
    wins = [0.5, *(row["preference"] - 1 for row in rows[3:])]
    assert results["win_rate"] == pytest.approx(100 * statistics.mean(wins))
    assert "50 × missing" in refused("alpaca_eval", annotations=saved(rows[3:13]), data_dir=alpaca_dir)
    rows[1]["preference"], rows[2]["preference"] = None, 1.5
    assert results["length_controlled_winrate"] == pytest.approx(plain_length_control(rows), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[3].update(instruction="Who?"), "row 3: 'Who?' is not one of AlpacaEval's"),
        (lambda rows: rows[3].update(output_1="Another baseline"), "row 3: output_1 is not the baseline's"),
        (lambda rows: rows[3].pop("output_2"), "row 3: output_2: Field required"),
        (lambda rows: rows.append(rows[0] | {"preference": 2}), "row 60: an earlier row has the same"),
        (lambda rows: rows[3].update(annotator="other"), "mixes the judges"),
        (list.clear, "has no rows"),
    ],
)
def test_wrong_annotations_are_refused(change, message, refused, alpaca_dir):
    change(rows := annotations())
    assert message in refused("alpaca_eval", annotations=saved(rows), data_dir=alpaca_dir)


def test_length_control_is_never_guessed(evaluate, refused, alpaca_dir):
    file, bare = saved(annotations()), shutil.copytree(alpaca_dir, "bare", ignore=shutil.ignore_patterns("*.csv"))
    assert "lacks df_gamed.csv" in refused("alpaca_eval", annotations=file, data_dir=bare)
    for settings in ({"data_dir": bare, "length_controlled": False}, {"data_dir": alpaca_dir, "max_prompts": 10}):
        assert evaluate("alpaca_eval", annotations=file, **settings)["length_controlled_winrate"] is None


def test_the_baseline_ties_with_itself_without_a_call(evaluate, alpaca_dir, service):
    baseline = alpaca_dir / "alpaca_eval_gpt4_baseline.json"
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
    judge = tiny.save_model(Path("judge"))
    assert 0 < evaluate("alpaca_eval", model_dir, judge=judge, **settings)["win_rate"] < 100
