"""A judge that is not a chat model, and a benchmark that the package does not have."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from fdpo_ds.commands import cli
from fdpo_ds.data.messages import turn
from fdpo_ds.evaluation.benchmark import Benchmark, json_lines
from fdpo_ds.evaluation.settings import EvalSettings
from fdpo_ds.judging.judge import Judge, Judgment, rating
from fdpo_ds.reports import result_figures, result_tables
from fdpo_ds.runs.results import results_in
from tests import tiny
from tests.evaluation import alpaca_files
from tests.evaluation.scripted import chat_pair
from tests.evaluation.service import said


class LengthReward(Judge):
    """As a reward model does, it gives each answer a number, and reads no judge prompt."""

    def __init__(self):
        super().__init__("length", "version 1")
        self.cases = []

    def _compare(self, cases, verdict_format):
        self.cases += cases
        return [Judgment(chance(*case.answers), mode="reward") for case in cases]

    def rate(self, cases):
        self.cases += cases
        return [rating(len(case.answers[0]), "reward") for case in cases]


def chance(answer, other):
    return 1 / (1 + math.exp((len(other) - len(answer)) / 10))


@pytest.fixture
def reward(monkeypatch):
    judge = LengthReward()
    monkeypatch.setattr("fdpo_ds.evaluation.evaluate.open_judge", lambda settings: judge)
    return judge


def test_validation_takes_any_judge(reward, evaluate, service, model_dir):
    chosen = ["Yes.", "Tea, please.", "Tea, with milk and sugar.", "Y"]
    rows = [chat_pair(f"Question {number}?", text) for number, text in enumerate(chosen)]
    service.reply = lambda request: said("Tea, please.")
    settings = {"dataset_name": tiny.write_jsonl(Path("chat.jsonl"), rows), "against": "chosen", "judge": "length"}
    results = evaluate("validation", model_dir, server_url=service.url, served_model_name="m", **settings)
    assert [results[name] for name in ("n_wins", "n_ties", "n_losses", "order_agreement")] == [2, 1, 1, 1]
    assert results["soft_win_rate"] == pytest.approx(100 * np.mean([chance("Tea, please.", text) for text in chosen]))
    assert (results["protocol"]["judge"], results["protocol"]["judge_mode"]) == ("length", "reward")
    assert [case.conversation for case in reward.cases[::2]] == [rows[row]["prompt"] for row in (0, 2, 3)]


def test_alpaca_eval_takes_any_judge(reward, evaluate, alpaca_dir):
    rows = alpaca_files.annotations()
    outputs = tiny.write_jsonl(Path("outputs.jsonl"), [row | {"output": row["output_2"]} for row in rows])
    results = evaluate("alpaca_eval", model_outputs=outputs, data_dir=alpaca_dir, judge="length")
    assert results["win_rate"] == pytest.approx(
        100 * np.mean([chance(row["output_2"], row["output_1"]) for row in rows])
    )
    assert reward.cases[3].conversation == [turn("user", "the cat 3")]


def test_mt_bench_takes_any_judge(reward, evaluate, mt_bench_dir):
    rows = [{"question_id": i, "choices": [{"turns": ["a" * (i + 1), "b" * 8]}]} for i in range(3)]
    answers = tiny.write_jsonl(Path("a.jsonl"), rows)
    results = evaluate("mt_bench", answers=answers, data_dir=mt_bench_dir, judge="length")
    assert [results[name] for name in ("turn_1", "turn_2", "score")] == [2, 8, 5]
    first_turn = [turn("user", "the cat 2")]
    assert reward.cases[2].conversation == first_turn
    assert reward.cases[5].conversation == [*first_turn, turn("assistant", "aaa"), turn("user", "and then")]


class BrevitySettings(EvalSettings):
    """The share of answers that are one word long."""

    benchmark = "brevity"
    implementation = f"{__name__}:Brevity"
    prompts = 2


class Brevity(Benchmark):
    def prepare(self):
        self.chats = [[turn("user", f"In one word: {question}")] for question in ("Why?", "Who?")]
        return [len(self.chats)] * len(self.candidates)

    def outcomes(self):
        for candidate in self.candidates:
            replies = self.answerer.answer(candidate, self.chats)
            outcome = self.generated(candidate, replies)
            outcome.protocol["prompts"] = len(replies)
            words = np.array([len(reply.text.split()) for reply in replies])
            outcome.metrics |= {"one_word_share": np.mean(words == 1), "score": words.mean()}
            outcome.files["words.jsonl"] = json_lines(reply.text for reply in replies)
            yield outcome


def test_a_new_benchmark_needs_only_its_settings_and_its_class(evaluate, service, monkeypatch, capsys):
    monkeypatch.setitem(cli.COMMANDS, "eval brevity", (BrevitySettings, cli.COMMANDS["eval mt_bench"][1]))
    service.models = [{"id": "m"}]
    service.reply = lambda request: said("Me." if "Who" in str(request) else "Why not, then?")
    results = evaluate("brevity", "m", server_url=service.url)
    assert (results["one_word_share"], results["score"]) == (0.5, 2)
    shown = capsys.readouterr().out
    assert ("brevity; 2 prompts" in shown, "one_word_share" in shown, "0.50" in shown) == (True, True, True)
    series = result_tables.in_series((result.model, result) for result in results_in(Path("out")))
    assert (len(series), result_figures.radar(series, ["m"]), result_tables.benchmark_table(series).rows) == (
        1,
        None,
        [],
    )

    service.reply = lambda request: said("You." if "Who" in str(request) else "Why not, then?")
    assert evaluate("brevity", "m", server_url=service.url) == results
    assert json.loads(Path("out/earlier-1/words.jsonl").read_text().splitlines()[1]) == "Me."
