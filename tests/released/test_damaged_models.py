"""A command that meets a damaged model names it."""

import json
from pathlib import Path

import pytest

from fdpo_ds.commands import cli


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("finished/final/tokenizer.json", "{}", "the tokenizer of {}/finished/final"),
        ("finished/final/tokenizer_config.json", "[]", "the tokenizer of {}/finished/final"),
        ("finished/final/adapter_config.json", json.dumps({"base_model_name_or_path": "model"}), "damaged (peft_type"),
        ("finished/final/adapter_model.safetensors", None, "finished/final lacks adapter_model.safetensors"),
        ("model/config.json", "[]", "model/config.json is damaged"),
    ],
)
def test_merging_names_the_damaged_part(file, text, message, capsys):
    Path(file).write_text(text) if text else Path(file).unlink()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["merge", "--model_name_or_path", "finished/final", "--output_dir", "merged"])
    assert message.format(Path.cwd()) in capsys.readouterr().err
    assert not Path("merged").exists()
