import gzip
import json
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.service import said

LLAMA = "Meta-Llama-3-8B-Instruct-Normal"


def recorded(name):
    return [
        json.loads(line) for line in gzip.decompress(tiny.shared_data(f"mt_bench/{name}").read_bytes()).splitlines()
    ]


def test_judge_prompts_are_the_recorded_ones_byte_for_byte(evaluate, service):
    rows = [row for row in recorded("judgments/llama3_gpt-4.jsonl.gz") if row["model"] == LLAMA and row["score"] > 0]
    last = {row["user_prompt"]: row for row in rows}
    service.reply = lambda request: said(last[request["messages"][1]["content"]]["judgment"])
    folder = tiny.shared_data("mt_bench")
    answers = folder / f"answers/{LLAMA}.jsonl.gz"
    results = evaluate("mt_bench", answers=answers, data_dir=folder, judge="gpt-4", judge_url=service.url)

    def essence(own):
        return {(row["question_id"], row["turn"]): (row["judge"], row["user_prompt"], row["score"]) for row in own}

    assert essence(tiny.read_jsonl("out/model_judgment.jsonl")) == essence(rows)
    assert results["score"] == pytest.approx(sum(row["score"] for row in last.values()) / 160)
    assert results["protocol"]["altered_files"] == {}
    systems = {row["name"]: row["system_prompt"] for row in tiny.read_jsonl(folder / "judge_prompts.jsonl")}
    for request in service.requests:
        system, user = request["messages"]
        assert system == {"role": "system", "content": systems[last[user["content"]]["judge"][1]]}
        assert (request["temperature"], request["max_tokens"]) == (0, 2048)
    assert Path("out/figure5_categories.png").exists()
    assert evaluate("mt_bench", judgments="out/model_judgment.jsonl", data_dir=folder)["score"] == results["score"]


def test_recorded_judgments(evaluate):
    folder = tiny.shared_data("mt_bench")
    qwen = evaluate("mt_bench", judgments=folder / "judgments/qwen2_gpt-4o.jsonl.gz", data_dir=folder)
    assert [qwen[name] for name in ("turn_1", "turn_2", "score")] == pytest.approx([8.2375, 6.8875, 7.5625])
    maths = [row["score"] for row in recorded("judgments/qwen2_gpt-4o.jsonl.gz") if 111 <= row["question_id"] <= 120]
    assert qwen["category/math"] == pytest.approx(sum(maths) / 20)
    both = evaluate("mt_bench", judgments=folder / "judgments/llama3_gpt-4.jsonl.gz", data_dir=folder)["results"]
    assert sorted((one["reruns"], one["judging"]["judgments"], one["n_failed"]) for one in both) == [
        (0, 160, 0),
        (10, 160, 0),
    ]


def test_each_turn_gets_its_own_judge_prompt_and_the_ratings_read_back(evaluate, service, mt_bench_dir):
    prompts = ["the cat 0|a0", "the cat 1|a1|one", "the cat 2|a2", "and then|b0", "and then|b1|one", "and then|b2"]
    service.reply = lambda request: said(f"[[{1 + prompts.index(request['messages'][1]['content'])}]]")
    rows = [{"question_id": i, "choices": [{"turns": [f"a{i}", f"b{i}"]}]} for i in range(3)]
    answers = tiny.write_jsonl(Path("a.jsonl"), rows)
    judged = evaluate("mt_bench", answers=answers, data_dir=mt_bench_dir, judge="j", judge_url=service.url)
    written = tiny.read_jsonl("out/model_judgment.jsonl")
    assert [row["user_prompt"] for row in written] == prompts
    assert [row["judge"][1] for row in written[3:5]] == ["single-v1-multi-turn", "single-math-v1-multi-turn"]
    sent = {(one["messages"][0]["content"], one["temperature"], one["max_tokens"]) for one in service.requests}
    assert sent == {("Grade.", 0, 2048)}
    assert Path("out/figure5_categories.png").exists()
    names = ("score", "turn_1", "turn_2", "category/stem")
    assert [judged[name] for name in names] == [3.5, 2, 5, 4.5]

    # Of a turn's reruns, the last usable one counts.
    reruns = [written[2] | {"score": 9}, written[2] | {"score": -1}]
    other = [row | {"model": "other", "score": 10} for row in written]
    file = tiny.write_jsonl(Path("judgments.jsonl"), written + other + reruns)
    first, second = evaluate("mt_bench", judgments=file, data_dir=mt_bench_dir)["results"]
    assert [first[name] for name in (*names, "reruns", "n_failed")] == [4.5, 4, 5, 7.5, 2, 0]
    assert (second["model"], second["score"], second["reruns"]) == ("other", 10, 0)


@pytest.mark.parametrize(("settings", "temperatures"), [({}, [0.7, 0, 0.1]), ({"temperature": 0.7}, [0.7] * 3)])
def test_a_served_model_continues_its_own_first_turn(settings, temperatures, evaluate, service, mt_bench_dir):
    service.models = [{"id": "m"}]
    service.reply = lambda request: said(f" re {request['messages'][0]['content']} ({len(request['messages'])})")
    evaluate("mt_bench", "m", data_dir=mt_bench_dir, server_url=service.url, **settings)
    seconds = sorted(
        (one for one in service.requests if len(one["messages"]) == 3), key=lambda one: str(one["messages"])
    )
    assert [one["temperature"] for one in seconds] == temperatures
    assert [message["content"] for message in seconds[1]["messages"]] == ["the cat 1", "re the cat 1 (1)", "and then"]
    assert {one["max_tokens"] for one in service.requests} == {1024}
    answers = tiny.read_jsonl("out/model_answer.jsonl")
    assert answers[2]["choices"] == [{"index": 0, "turns": ["re the cat 2 (1)", "re the cat 2 (3)"]}]


def test_ratings_are_read_as_fastchat_does_and_bad_ones_are_counted(evaluate, service, mt_bench_dir):
    replies = {"a": "[3] then [[7.5]] [[2]]", "b": "[4]", "c": "[[11]]", "d": "Fine.", "e": "[[0]]", "f": "[[10]]"}
    service.reply = lambda request: said(replies[request["messages"][1]["content"].split("|")[1]])
    rows = [{"question_id": i, "choices": [{"turns": list(turns)}]} for i, turns in enumerate(["ab", "cd", "ef"])]
    settings = {"data_dir": mt_bench_dir, "judge": "j", "judge_url": service.url, "max_failed_share": 0.5}
    results = evaluate("mt_bench", answers=tiny.write_jsonl(Path("a.jsonl"), rows), **settings)
    assert results["judging"]["failures"] == {"mark out of range": 2, "no mark": 1}
    assert [results[name] for name in ("score", "turn_1", "turn_2")] == pytest.approx([21.5 / 3, 7.5, 7])
    assert [row["score"] for row in tiny.read_jsonl("out/model_judgment.jsonl")] == [7.5, -1, -1, 4, -1, 10]
