"""What the judge reads of a model that thinks, calls tools, or was trained with its own template arguments."""

import json
from pathlib import Path

import pytest

from tests import tiny
from tests.evaluation.scripted import OPENING, TEMPLATE, chat_pair, scripted_model
from tests.evaluation.service import said
from tests.ranks import fdpo

CALL = {"type": "function", "function": {"name": "book_table", "arguments": {"guests": 4}}}


@pytest.fixture
def judged(evaluate, mt_bench_dir, service, monkeypatch):
    """MT-Bench's results, and the answers as the judge got them."""
    monkeypatch.setattr("fdpo_ds.reports.result_figures.draw_radar", lambda *_: None)

    def run(*models, reply=None, **settings):
        service.reply = lambda request: said("[[5]]") if request["model"] == "j" else reply(request)
        results = evaluate("mt_bench", *models, data_dir=mt_bench_dir, judge="j", judge_url=service.url, **settings)
        read = [one["messages"][1]["content"].split("|")[1] for one in service.requests if one["model"] == "j"]
        return results, set(read)

    return run


@pytest.mark.parametrize(
    ("chain", "options", "limit", "answer"),
    [
        (["\n", "<think>", "Hm, hm.", "</think>", "Tea."], {}, 9, "Tea."),
        (["\n", "<think>", "Hm, hm."], {}, 2, ""),
        (["<think>", "Hm, hm.", "</think>", "Tea."], {"template": OPENING}, 9, "Tea."),
        (["<think>", "Hm, hm.", "</think>", "Tea."], {"template": OPENING}, 1, ""),
        (["<think>", "Tea."], {"template": OPENING}, 9, "Tea."),
        (["\n", "[THINK]", "Hm, hm.", "[/THINK]", "Tea."], {"special": ["[THINK]", "[/THINK]"]}, 9, "Tea."),
        (["\n", "Close it with ", "</think>", " there."], {}, 9, "Close it with </think> there."),
    ],
)
def test_only_the_answer_is_judged_and_counted(chain, options, limit, answer, judged, capsys):
    results, read = judged(scripted_model(Path("model"), chain, **options), max_new_tokens=limit)
    assert (read, results["avg_length"]) == ({answer}, len(answer))
    assert ("still thinking" in capsys.readouterr().out) == (not answer)


@pytest.mark.parametrize(
    ("replies", "answers"),
    [
        ([said("Tea.", reasoning="Hm."), said(None, None, "length", reasoning_content="Hm")], {"Tea.", ""}),
        ([said("Hm.</think>Tea."), said("Hm, hm", None, "length")], {"Tea.", ""}),
        ([said("Tea."), said("Tea, or", None, "length")], {"Tea.", "Tea, or"}),
        ([said(None, tool_calls=[CALL])] * 2, {'Tool call: book_table({"guests": 4})'}),
    ],
)
def test_a_served_models_thinking_and_calls(replies, answers, judged, service):
    service.models = [{"id": "m"}]
    _, read = judged("m", server_url=service.url, reply=lambda request: replies["2" in str(request["messages"][0])])
    assert read == answers


def test_recorded_answers_lose_their_thinking_too(judged):
    rows = [{"question_id": i, "choices": [{"turns": ["<think>Hm.</think>\nTea.", " Tea."]}]} for i in range(3)]
    assert judged(answers=tiny.write_jsonl(Path("a.jsonl"), rows))[1] == {"Tea.", " Tea."}


def test_a_run_answers_with_the_template_and_arguments_that_it_trained_with(judged, service, tokenizer):
    template = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n{% if terse %}<terse>{% endif %}{% endif %}")
    model = scripted_model(Path("model"), ["\n", "At length."], ["<terse>", "In short."], template=template)
    data = tiny.write_jsonl(Path("chat.jsonl"), [chat_pair("One?"), chat_pair("Two?")])
    Path("own.jinja").write_text(template.replace("assistant\n", "bot\n"))
    runs = {"output_dir": "run"}, {"output_dir": "own", "chat_template_path": "own.jinja"}
    shared = {"model_name_or_path": model, "dataset_name": data, "report_to": "none"}
    fdpo("train", *runs, chat_template_kwargs='{"terse": true}', **shared)

    def answers(*models, **settings):
        judged(*models, **settings)
        return {text for row in tiny.read_jsonl("out/model_answer.jsonl") for text in row["choices"][0]["turns"]}

    assert answers("run") == answers(model, chat_template_kwargs='{"terse": true}') == {"In short."}
    assert answers("run", chat_template_kwargs="{}") == answers(model) == {"At length."}

    served = {"server_url": service.url, "reply": lambda request: said("Tea.")}
    answers("run", served_model_name="a", **served)
    answers("own", served_model_name="b", **served)
    first, second = ([one for one in service.requests if one["model"] == name] for name in "ab")
    assert [one["chat_template_kwargs"] for one in first] == [{"terse": True}] * 6
    tokenizer = type(tokenizer).from_pretrained(model)
    assert [tokenizer.decode(one["prompt"]).endswith("bot\n<terse>") for one in second] == [True] * 6
    assert tokenizer.eos_token_id in second[0]["stop_token_ids"]


def test_the_judge_reads_the_datas_calls_and_tools_and_not_its_thinking(service):
    call = {"content": "", "tool_calls": [CALL]}
    history = [
        {"role": "user", "content": "Again?"},
        {"role": "assistant", **call},
        {"role": "tool", "content": "Full"},
    ]
    tools = [{"type": "function", "function": {"name": "book_table", "description": "Reserves seats"}}]
    rows = [chat_pair("Dinner?", call, tools=tools), chat_pair(history, "<think>Pity.</think>It is full.")]
    model = scripted_model(Path("model"), ["\n", "Tea."], template="{{ tools or '' }}" + TEMPLATE)
    Path("prompt.txt").write_text("{prompt} {response_a} {response_b} Explain, then end on A or B.")
    service.reply = lambda request: said("A", None, "length") if "max_tokens" in request else said("A toss-up.\nB")
    settings = {"dataset_name": tiny.write_jsonl(Path("chat.jsonl"), rows), "judge": "j", "judge_url": service.url}
    fdpo(f"eval validation {model}", against="chosen", judge_prompt="prompt.txt", output_dir="out", **settings)
    written = 'Tool call: book_table({"guests": 4})'
    first, second = tiny.read_jsonl("out/judgments.jsonl")
    assert (first["opponent_answer"], second["opponent_answer"]) == (written, "It is full.")
    assert (first["wins_as_a"], first["wins_as_b"]) == (0, 1)
    assert ("Reserves seats" in first["prompt"], written in second["prompt"]) == (True, True)
    assert [written in one["messages"][0]["content"] for one in service.requests] == [True] * 4
    assert json.loads(Path("out/results.json").read_text())["opponent_avg_length"] == (len(written) + 11) / 2
