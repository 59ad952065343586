"""Outside inputs with their right values."""

import json

import pytest

from fdpo_ds import UserError
from tests import tiny
from tests.data.test_sources import load

CASES = tiny.ROOT.parent / "shared" / "cases"
pytestmark = pytest.mark.skipif(not CASES.exists(), reason="needs the outside files ../shared/cases")
PARTS = ("prompt", "chosen", "rejected")


def texts(file, tokenizer):
    pairs, _ = load(file, tokenizer)
    return [list(map(tokenizer.decode, pairs.ids(position))) for position in range(len(pairs))]


@pytest.mark.parametrize("number", range(1, 13))
def test_chat(number):
    (folder,) = CASES.glob(f"chat/{number:02}_*")
    case = json.loads((folder / "case.json").read_text())
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens({"eos_token": case["eos_token"], "extra_special_tokens": case["special_tokens"]})
    tokenizer.add_tokens(case.get("added_tokens", []))
    tokenizer.chat_template = (folder / "template.jinja").read_text()
    if "formatted" in case.get("or_an_error_that_names", []):
        with pytest.raises(UserError, match=r"line 1: .*already formatted"):
            texts(folder / "pairs.jsonl", tokenizer)
        return
    for found, right in zip(texts(folder / "pairs.jsonl", tokenizer), case["right"], strict=True):
        assert {name: text for name, text in zip(PARTS, found, strict=True) if name in right} == right


HELLO = "<|user|>\nHi</s>\n<|assistant|>\nHello</s>\n"
AS_JSON = '{"role": "assistant", "content": "hi"}'


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("stringified.jsonl", [HELLO]),
        ("name_first.csv", [HELLO]),
        ("json_answer3.csv", [f"Write a chat message as JSON{AS_JSON}</s>"]),
        ("cat_bom.csv", ["qa</s>", "rc</s>"]),
    ],
)
def test_files_that_are_read(name, right, tokenizer):
    assert [prompt + chosen for prompt, chosen, _ in texts(CASES / "files" / name, tokenizer)] == right


@pytest.mark.parametrize(
    ("name", "message"),
    [("cat_reordered.csv", "line 3"), ("quotes3.tsv", "line 2"), ("pandas_default.json", 'orient="records"')],
)
def test_files_that_are_refused(name, message, tokenizer):
    with pytest.raises(UserError, match=message):
        texts(CASES / "files" / name, tokenizer)
