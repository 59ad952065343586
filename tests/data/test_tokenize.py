import gzip
import json
import random

import pytest
from transformers import AutoTokenizer

from fdpo_ds import UserError, tokenize_pairs
from tests import tiny

KINDS = [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer]


def ids_of(pairs):
    return [[part.tolist() for part in pairs.ids(position)] for position in range(len(pairs))]


def assert_same_as_joined(tokenizer, records):
    pairs = tokenize_pairs(records, tokenizer, max_length=100_000)
    assert len(pairs) > 0.9 * len(records)
    for row, (prompt, *responses) in zip(pairs.rows, ids_of(pairs), strict=True):
        for side, response in zip(("chosen", "rejected"), responses, strict=True):
            joined = tokenizer(records[row]["prompt"] + records[row][side]).input_ids
            assert prompt + response == [*joined, tokenizer.eos_token_id]


@pytest.mark.parametrize("make_tokenizer", KINDS)
def test_plain_text_is_tokenized_as_if_joined(make_tokenizer):
    rng, seams = random.Random(0), ["", " ", "  ", "\n", "\n\n", ":", ": ", ".", "th", "e"]
    records = [
        {
            "prompt": "home: " + tiny.sentence(rng, 30) + " today" + rng.choice(seams),
            "chosen": rng.choice(seams) + tiny.sentence(rng, 5),
            "rejected": rng.choice(seams) + tiny.sentence(rng, 5) + "!",
        }
        for _ in range(500)
    ]
    assert_same_as_joined(make_tokenizer(), records)


@pytest.mark.parametrize("name", ["tldr_1000.jsonl.gz", "ultrafeedback_eval200.jsonl.gz"])
def test_real_text_is_tokenized_as_if_joined(name):
    with gzip.open(tiny.shared_data(f"preferences/{name}")) as lines:
        assert_same_as_joined(AutoTokenizer.from_pretrained(tiny.SMOLLM), [json.loads(line) for line in lines])


def test_start_and_end_tokens_are_not_doubled():
    tokenizer = tiny.sentencepiece_tokenizer()
    records = [{"prompt": "<s>the cat:", "chosen": " sat</s>", "rejected": " ran"}]
    ((prompt, chosen, rejected),) = ids_of(tokenize_pairs(records, tokenizer))
    assert (prompt.count(0), chosen.count(1), rejected.count(1)) == (1, 1, 1)


@pytest.mark.parametrize("make_tokenizer", KINDS)
@pytest.mark.parametrize("answer", ["the mat", "\nthe mat"])
def test_messages_use_the_chat_template(make_tokenizer, answer):
    tokenizer = make_tokenizer()
    history = [{"role": "system", "content": "a cat"}, {"role": "user", "content": "sat on"}]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in (answer, "far away"))
    ((prompt, ids, _),) = ids_of(
        tokenize_pairs([{"prompt": history, "chosen": chosen, "rejected": rejected}], tokenizer)
    )
    assert prompt == tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(ids).endswith(f"{answer}</s>\n")
    assert ids.count(tokenizer.eos_token_id) == 1


def test_long_responses_are_cut_without_a_forged_end(tokenizer):
    records = [
        {"prompt": "the cat", "chosen": " sat" * 20, "rejected": " ran"},
        {"prompt": "the cat" + " sat" * 20, "chosen": " on", "rejected": " ran"},
        {"prompt": "the cat", "chosen": " sat" * 20 + " on", "rejected": " sat" * 20},
    ]
    pairs = tokenize_pairs(records, tokenizer, max_length=8)
    (prompt, chosen, rejected), cut_prompt = ids_of(pairs)
    assert pairs.rows.tolist() == [0, 1]
    assert tokenizer.decode(prompt + chosen) == "the cat" + " sat" * 6
    assert tokenizer.decode(rejected) == " ran</s>"
    assert list(map(tokenizer.decode, cut_prompt)) == [" sat" * 6, " on</s>", " ran</s>"]


def test_a_cut_prompt_keeps_its_start_token():
    record = {"prompt": "the cat " * 30 + "sat:", "chosen": " on a mat" * 9, "rejected": " far" * 20}
    ((prompt, chosen, _),) = ids_of(tokenize_pairs([record], tiny.sentencepiece_tokenizer(), max_length=16))
    assert (prompt[0], prompt.count(0), len(prompt), len(chosen)) == (0, 1, 12, 4)


def test_a_malformed_row_is_named(tokenizer):
    with pytest.raises(UserError, match=r"Row 1: .*rejected"):
        tokenize_pairs([*tiny.records(1), {"prompt": "a", "chosen": "b"}], tokenizer)


def test_whole_texts_beside_a_prompt_column_are_not_read_twice(tokenizer):
    whole = [{"prompt": "the cat", "chosen": f"the cat {word}", "rejected": "the cat ran"} for word in ("sat", "far")]
    with pytest.raises(UserError, match="both responses repeat the prompt"):
        tokenize_pairs(whole, tokenizer)
    assert tokenizer.decode(tokenize_pairs(whole, tokenizer, ignore_columns="prompt").ids(0)[1]) == " sat</s>"
    assert len(tokenize_pairs(whole + tiny.records(2), tokenizer)) == 4
