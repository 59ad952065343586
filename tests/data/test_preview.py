from pathlib import Path

import pytest

from fdpo_ds.commands import cli
from tests import plain, tiny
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
