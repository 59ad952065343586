import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from fdpo_ds.commands import cli
from tests import plain, tiny
from tests.data.test_layouts import say
from tests.ranks import flags


def test_preview_and_ids_without_weights(tokenizer, tmp_path, capsys):
    tiny.model().config.save_pretrained("model")
    tokenizer.save_pretrained("model")
    records = [
        {"prompt": "a\x1b[2J", "chosen": " cat", "rejected": " mat"},
        {"prompt": "a", "chosen": "", "rejected": " b"},
        *tiny.records(4),
    ]
    tiny.write_jsonl(tmp_path / "a.jsonl", records)
    cli.main(["data", *flags(model_name_or_path="model", dataset_name="a.jsonl", output="ids.jsonl")])
    output = capsys.readouterr().out
    for expected in ("5 pairs (TRL plain, as plain text", "empty response: rows 1", "⟦ cat</s>⟧", "a\\x1b[2J", "90%"):
        assert expected in output
    lines = tiny.read_jsonl("ids.jsonl")
    assert [line["row"] for line in lines] == [0, 2, 3, 4, 5]
    assert [(line["prompt_ids"], line["chosen_ids"], line["rejected_ids"]) for line in lines[1:]] == plain.tokenize(
        tokenizer, records[2:]
    )


def test_the_input_is_never_the_output(model_dir, data_file, capsys):
    before = data_file.read_text()
    with pytest.raises(SystemExit):
        cli.main(["data", *flags(model_name_or_path=model_dir, dataset_name=data_file, output=data_file.name)])
    assert "would overwrite the data" in capsys.readouterr().err
    assert data_file.read_text() == before


SIDES = {"chosen": "far", "rejected": "home"}
PLAIN = ["the cat:", "far</s>", "home</s>"]
CHAT = ["<|user|>\nthe cat:</s>\n<|assistant|>\n", "far</s>\n", "home</s>\n"]
ASKED, FAR, HOME = [say("user", "the cat:")], [say("assistant", "far")], [say("assistant", "home")]
OWN_FILES = {
    "TRL plain": ("a.parquet", {"prompt": "the cat:", **SIDES}, PLAIN),
    "TRL conversational": ("a.jsonl", {"prompt": json.dumps(ASKED), "chosen": FAR, "rejected": HOME}, CHAT),
    "TRL implicit prompt": ("a.csv", {"chosen": ASKED + FAR, "rejected": ASKED + HOME}, CHAT),
    "hh-rlhf": (
        "a.jsonl.gz",
        {name: f"\n\nHuman: a\n\nAssistant: {text}" for name, text in SIDES.items()},
        ["\n\nHuman: a\n\nAssistant:", " far</s>", " home</s>"],
    ),
    "UltraFeedback Binarized": (
        "a.parquet",
        {"prompt": "the cat:", "chosen": ASKED + FAR, "rejected": ASKED + HOME, "messages": ASKED + FAR},
        CHAT,
    ),
    "Orca": ("a.csv", {"system": "", "question": "the cat:", **SIDES}, CHAT),
    "Alpaca": ("a.json.gz", {"instruction": "the cat:", "input": "", "output": "a", **SIDES}, CHAT),
    "ShareGPT": ("a.json.gz", {"conversations": [{"from": "human", "value": "the cat:"}], **SIDES}, CHAT),
    "OpenAI DPO": (
        "a.jsonl.gz",
        {"input": {"messages": ASKED}, "preferred_output": FAR, "non_preferred_output": HOME},
        CHAT,
    ),
    "chosen_messages and": ("a.jsonl", {"chosen_messages": ASKED + FAR, "rejected_messages": ASKED + HOME}, CHAT),
    "messages and rejected_response": ("a.jsonl", {"messages": ASKED + FAR, "rejected_response": "home"}, CHAT),
    "mapped columns": (
        "a.csv --prompt_columns q --chosen_column good --rejected_column bad",
        {"q": "the cat:", "good": "far", "bad": "home"},
        PLAIN,
    ),
    "two responses": (
        "a.jsonl.gz --response_columns response1 response2 --label_column human",
        {"prompt": "the cat:", "response1": "home", "response2": "far", "human": "model2"},
        PLAIN,
    ),
}


@pytest.mark.parametrize("layout", OWN_FILES)
def test_each_layout_from_a_file_to_its_tokens(layout, model_dir, tokenizer, capsys):
    arguments, record, expected = OWN_FILES[layout]
    name, *extra = arguments.split()
    if name.endswith((".csv", ".parquet")):
        getattr(pd.DataFrame([record]), f"to_{Path(name).suffix[1:]}")(name, index=False)
    else:
        text = json.dumps(record if ".jsonl" in name else [record]).encode()
        Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    cli.main(["data", *flags(model_name_or_path=model_dir, dataset_name=name, output="ids.jsonl"), *extra])
    assert f"1 pairs ({layout}" in capsys.readouterr().out
    (line,) = tiny.read_jsonl("ids.jsonl")
    assert [tokenizer.decode(line[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")] == expected


@pytest.mark.parametrize(
    ("name", "count", "layout"),
    [
        ("tldr_1000.jsonl.gz", 1000, "TRL plain"),
        ("tldr_1000.parquet", 1000, "TRL plain"),
        (
            "tldr_human_llmeval2.jsonl.gz --response_columns response1 response2 --label_column human",
            160,
            "two responses",
        ),
        ("ultrafeedback_train1000.jsonl.gz", 994, "TRL plain"),
        ("ultrafeedback_eval200.jsonl.gz", 199, "TRL plain"),
        ("llamafactory_dpo_en_demo.json.gz", 300, "ShareGPT"),
        ("orca_openai_dpo_format.jsonl.gz", 284, "OpenAI DPO"),
        ("alpaca_style_rasbt.json.gz", 1094, "Alpaca"),
    ],
)
def test_real_files(name, count, layout, capsys):
    name, *extra = name.split()
    settings = flags(
        model_name_or_path=tiny.SMOLLM, dataset_name=tiny.shared_data(f"preferences/{name}"), output="ids.jsonl"
    )
    cli.main(["data", *settings, *extra])
    assert f"{count:,} pairs ({layout}" in capsys.readouterr().out
    assert len(Path("ids.jsonl").read_text().splitlines()) == count
