"""Nulls in a call's arguments are kept, and those that Arrow adds are not."""

import json

import datasets
import pytest

from fdpo_ds import tokenize_pairs
from tests import tiny
from tests.data.test_sources import load
from tests.data.test_templates import template, with_template

BODY = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
MEANT = {"edit": {"id": 7, "due": None}, "add": {"title": "tea"}}
WITHOUT = {"edit": {"id": 7}, "add": {"title": "tea"}}


def records(calls):
    return [
        {
            "prompt": [{"role": "user", "content": name}],
            "chosen": [{"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}],
            "rejected": [{"role": "assistant", "content": "no"}],
        }
        for name, arguments in calls.items()
    ]


def arguments_read(data, save, tmp_path):
    tokenizer = with_template(tiny.byte_level_tokenizer, template(BODY, end="</s>"))
    if save:
        path = tmp_path / {"to_parquet": "a.parquet", "to_json": "a.jsonl", "save_to_disk": "saved"}[save]
        getattr(data, save)(path)
    pairs = load(path, tokenizer)[0] if save else tokenize_pairs(data, tokenizer)
    return [json.loads(tokenizer.decode(pairs.ids(row)[1][:-1]))["arguments"] for row in range(len(pairs))]


SAVES = [None, "to_parquet", "to_json", "save_to_disk"]


@pytest.mark.parametrize("save", SAVES)
def test_arrows_padding_is_dropped(save, tmp_path):
    data = datasets.Dataset.from_list(records(WITHOUT))
    assert data[0]["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"id": 7, "title": None}
    assert arguments_read(data, save, tmp_path) == list(WITHOUT.values())


JSON = datasets.Json()
CALLS = datasets.List({"function": {"name": datasets.Value("string"), "arguments": JSON}})


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    "chosen", [JSON, datasets.List(JSON), datasets.List({"role": datasets.Value("string"), "tool_calls": CALLS})]
)
def test_values_of_the_json_type_are_decoded_with_their_nulls(chosen, save, tmp_path):
    features = datasets.Features(prompt=JSON, chosen=chosen, rejected=JSON)
    data = datasets.Dataset.from_list(records(MEANT), features=features)
    assert arguments_read(data, save, tmp_path) == list(MEANT.values())


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_numbers_of_the_json_type_keep_their_digits(save, tmp_path):
    calls = {"scale": {"by": 0.3, "id": 2**62}}
    rows = [{name: json.dumps(value) for name, value in record.items()} for record in records(calls)]
    data = datasets.Dataset.from_list(rows, features=datasets.Features(prompt=JSON, chosen=JSON, rejected=JSON))
    assert arguments_read(data, save, tmp_path) == list(calls.values())


def test_a_null_in_plain_json_lines_is_kept(tmp_path):
    tokenizer = with_template(tiny.byte_level_tokenizer, template(BODY, end="</s>"))
    pairs, _ = load(tiny.write_jsonl(tmp_path / "a.jsonl", records(MEANT)), tokenizer)
    assert '{"id": 7, "due": null}' in tokenizer.decode(pairs.ids(0)[1])


def test_text_of_the_json_type_loses_its_quotes(tokenizer):
    features = datasets.Features(dict.fromkeys(("prompt", "chosen", "rejected"), JSON))
    datasets.Dataset.from_list(tiny.records(3), features=features).to_parquet("a.parquet")
    assert load("a.parquet", tokenizer)[0].fingerprint() == tokenize_pairs(tiny.records(3), tokenizer).fingerprint()


def test_two_functions_with_the_same_arguments_keep_their_nulls(tmp_path):
    calls = {"edit": {"id": 7, "due": None}, "add": {"id": 8, "due": "May"}}
    assert arguments_read(records(calls), None, tmp_path) == list(calls.values())
