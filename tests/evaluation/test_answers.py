from pathlib import Path

import pytest
import torch

from fdpo_ds.generation import workers
from tests import tiny
from tests.evaluation.service import Raw, error, said


@pytest.fixture
def answers(evaluate, mt_bench_dir, capsys):
    """MT-Bench's answers, and whether any had to be generated."""

    def run(model, **settings):
        evaluate("mt_bench", model, **{"data_dir": mt_bench_dir, "max_new_tokens": 6, "temperature": 1} | settings)
        rows = tiny.read_jsonl("out/model_answer.jsonl")
        return [row["choices"][0]["turns"] for row in rows], capsys.readouterr().out.count(": 0 of 3 answers") < 2

    return run


def test_answers_are_reused_only_for_the_same_weights_and_sampling(answers):
    model = tiny.save_model(Path("model"))
    first, _ = answers(model)
    assert answers(model.rename("moved")) == (first, False)
    assert answers("moved", cache_dir="elsewhere", generation_batch_size=1) == (first, True)
    for change in ({"seed": 1}, {"temperature": 0.5}, {"top_p": 0.5}, {"max_new_tokens": 5}, {"dtype": "bfloat16"}):
        other, is_new = answers("moved", **change)
        assert is_new and other != first, change
    other, is_new = answers(tiny.save_model(Path("moved"), seed=1))
    assert is_new and other != first


def test_greedy_answers_are_those_of_generate(answers, model_dir, tokenizer):
    adapted = tiny.with_lora(tiny.model())
    adapted.peft_config["default"].base_model_name_or_path = str(model_dir)
    adapted.save_pretrained("adapter")
    chat = []
    for question, answer in zip(["the cat 2", "and then"], answers("adapter", temperature=0)[0][2], strict=True):
        chat.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = adapted.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert answer == tokenizer.decode(new, skip_special_tokens=True).strip()
        chat.append({"role": "assistant", "content": answer})


def test_an_interrupted_generation_continues(answers, model_dir, monkeypatch, capsys):
    expected, _ = answers(model_dir, cache_dir="elsewhere")
    decode = workers.decode

    def interrupted(*arguments):
        yield next(decode(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(workers, "decode", interrupted)
        answers(model_dir)
    counts = []
    monkeypatch.setattr(workers, "decode", lambda *given: counts.append(len(given[1])) or decode(*given))
    assert (answers(model_dir)[0], counts) == (expected, [2, 3])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_devices_give_the_answers_of_one(device, evaluate, alpaca_dir, model_dir, monkeypatch):
    # The kernels are tested in test_decoding.py, and checking them in three processes would take most of the time.
    settings = {"data_dir": alpaca_dir, "max_prompts": 16, "max_new_tokens": 2, "dtype": "float32", "kernels": "none"}
    evaluate("alpaca_eval", model_dir, output_dir="one", cache_dir="elsewhere", **settings)
    monkeypatch.setattr(workers, "visible_devices", lambda: [torch.device(device)] * 2)
    monkeypatch.setattr(workers, "decode", None)
    evaluate("alpaca_eval", model_dir, output_dir="two", **settings)
    assert Path("one/model_outputs.json").read_text() == Path("two/model_outputs.json").read_text()


def test_served_answers_continue_but_are_never_reused(answers, service, capsys):
    service.models = [{"id": "tuned", "root": str(Path("weights").resolve())}]
    service.reply = lambda request: Raw(500) if len(request["messages"]) > 1 else said("old")
    with pytest.raises(SystemExit):
        answers("weights", server_url=service.url, max_retries=0)
    assert "gave no answer to 3 prompts: HTTP 500" in capsys.readouterr().err
    service.reply = lambda request: said("new")
    assert answers("weights", server_url=service.url)[0] == [["old", "new"]] * 3
    assert answers("weights", server_url=service.url)[0] == [["new", "new"]] * 3
    assert {request["model"] for request in service.requests} == {"tuned"}
    assert all("seed" in request for request in service.requests)


def test_a_server_must_have_the_model_and_take_the_temperature(refused, service, mt_bench_dir):
    service.models = [{"id": "other"}]
    settings = {"data_dir": mt_bench_dir, "server_url": service.url}
    assert "lists other, and not mine" in refused("mt_bench", "mine", **settings)
    service.reply = lambda request: error(400, "No temperature") if "temperature" in request else said("x")
    assert "No temperature" in refused("mt_bench", "mine", served_model_name="other", **settings)
