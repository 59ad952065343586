import math
import random
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from fdpo_ds import Pairs, UserError, tokenize_pairs
from fdpo_ds.commands import cli
from fdpo_ds.data.holdout import load_splits
from fdpo_ds.data.numeric import MOST_COLUMNS, as_number
from fdpo_ds.data.settings import DataSettings
from tests import tiny
from tests.data.test_preview import OWN_FILES
from tests.data.test_sources import load
from tests.ranks import flags

NAN = math.nan
TEXTS = tiny.records(4)
NUMBERS = {"Margin": [0.5, -2.0, None, 1e-3], "votes": [3, 0, 1, 2], "checked": [True, False, True, True]}
TABLE = pd.DataFrame(TEXTS).assign(**NUMBERS, note="fine")
WRITERS = {
    "a.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "a.json": lambda path: TABLE.to_json(path, orient="records"),
    "a.csv": lambda path: TABLE.to_csv(path, index=False),
    "german.csv": lambda path: TABLE.to_csv(path, index=False, sep=";", decimal=","),
    "a.tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t", na_rep="NA"),
    "a.parquet": TABLE.to_parquet,
    "saved": lambda path: datasets.Dataset.from_pandas(TABLE).save_to_disk(path),
}


def assert_columns(pairs, expected):
    assert list(pairs.columns) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(pairs.columns[name], np.array(values, np.float32), strict=True)


@pytest.mark.parametrize("name", WRITERS)
def test_every_source_gives_the_same_numbers_and_unchanged_tokens(name, tokenizer):
    WRITERS[name](name)
    pairs, _ = load(name, tokenizer)
    assert_columns(pairs, NUMBERS)
    assert pairs.fingerprint() == tokenize_pairs(TEXTS, tokenizer).fingerprint()


def test_records_in_memory(tokenizer):
    dataset = datasets.Dataset.from_pandas(TABLE)
    of_numpy = [{name: TABLE[name].to_numpy()[row] for name in TABLE} for row in range(4)]
    for records in (dataset, dataset.with_format("numpy"), iter(TABLE.to_dict("records")), of_numpy):
        assert_columns(tokenize_pairs(records, tokenizer), NUMBERS)


def test_what_counts_as_a_number():
    numbers = {" +1.5 ": 1.5, "-.5": -0.5, "1E-02": 0.01, "2.": 2, "0,125": 0.125, "12,5": 12.5, "1.250": 1.25}
    numbers |= {"−2": -2, "TRUE": 1, "-inf": -math.inf, Decimal("0.25"): 0.25, np.int8(3): 3, 10**400: math.inf}
    assert {cell: as_number(cell) for cell in numbers} == numbers
    for cell in ("", "NA", "1,250", "1,250.5", "1_000", "5%", "1 2", "2024-01-31", "falsely", "٣", None, [1], {}, b"1"):
        assert as_number(cell) is None


@pytest.mark.parametrize("layout", OWN_FILES)
def test_no_layout_takes_numbers_for_its_own(layout, tokenizer):
    command, record, _ = OWN_FILES[layout]
    options = (option.split() for option in command.split(" --")[1:])
    settings = {name: values if name.endswith("s") else values[0] for name, *values in options}
    numbers = {"margin": "1.5", "weight": 2, "weight_per_prompt": "0.25", "score_chosen": "8"}
    pairs = tokenize_pairs([record | numbers], tokenizer, **settings)
    assert_columns(pairs, {name: [float(value)] for name, value in numbers.items()})
    assert pairs.fingerprint() == tokenize_pairs([record], tokenizer, **settings).fingerprint()


def test_texts_that_are_numbers_stay_texts(tokenizer):
    record = {"prompt": "12", "chosen": "144", "rejected": "24", "id": "7", "level": "2"}
    assert_columns(tokenize_pairs([record], tokenizer, ignore_columns=["ID"]), {"level": [2]})
    with pytest.raises(UserError, match="context looks like part of the prompt"):
        tokenize_pairs([record | {"context": "1999"}], tokenizer)


def test_a_label_swaps_the_responses_and_not_the_numbers(tokenizer):
    records = [{"prompt": "a", "one": " b", "two": " c", "won": won, "score_1": 5 + won} for won in (2, 0, 1)]
    settings = {"response_columns": ["one", "two"], "label_column": "won", "label_values": [1, 2, 0]}
    assert_columns(tokenize_pairs(records, tokenizer, **settings), {"won": [2, 1], "score_1": [7, 6]})


@pytest.mark.parametrize("seed", range(3))
def test_numbers_stay_with_their_rows(seed, tokenizer):
    """Through two files, a slice, both ways of skipping, the cache, both ways of validating and a filter."""
    draw = random.Random(seed)
    records = []
    for row in range(1200):
        same_start = " the cat" * 20
        sides = draw.choice([(" a", " b"), (" a", " b"), (" a", " c"), (" a", ""), (same_start, f"{same_start} b")])
        record = {"prompt": f"{draw.randrange(900)}", "chosen": sides[0], "rejected": sides[1], "row": row}
        records.append(record | ({draw.choice(["Rare", "rare "]): -row} if row > 50 and row % 3 else {}))
    files = [tiny.write_jsonl(Path("a.jsonl"), records[:500]), tiny.write_jsonl(Path("b.jsonl"), records[500:])]
    settings = DataSettings(dataset_name=files, dataset_train_split="train[20:]", max_length=12, max_skipped_share=1)
    for size, split in ((0.2, None), (None, "train[:20]")):
        splits = load_splits(settings, size, split, tokenizer)
        assert {"empty response", "identical once cut"} == {reason for _, reason in splits["train"].counts.skipped}
        filtered = splits["train"].keeping(np.array(draw.sample(range(300), 100)), "high CHES")
        for pairs in (data.pairs for data in (*splits.values(), filtered)):
            assert pairs.columns["row"].tolist() == pairs.rows.tolist()
            rare = [values for name, values in pairs.columns.items() if name != "row"]
            expected = [-row if row > 50 and row % 3 else NAN for row in pairs.rows.tolist()]
            np.testing.assert_array_equal(rare, [expected] if pairs.rows.max() > 50 else [])


@pytest.mark.parametrize("name", ["columns.npy", "columns.json"])
def test_damaged_numbers_in_the_cache_are_read_again(name, tokenizer):
    TABLE.to_parquet("a.parquet")
    load("a.parquet", tokenizer)
    (file,) = Path("cache").glob(f"pairs/*/{name}")
    file.write_bytes(file.read_bytes()[:-3] + b'x"]')
    assert_columns(load("a.parquet", tokenizer)[0], NUMBERS)


def test_a_wider_table_still_trains_with_its_first_columns(tokenizer):
    numbers = {f"feature {number}": number for number in range(MOST_COLUMNS + 5)}
    assert list(tokenize_pairs([TEXTS[0] | numbers], tokenizer).columns) == list(numbers)[:MOST_COLUMNS]


def test_own_ids_take_one_number_for_each_pair():
    ids = [([1], [2], [3])] * 3
    assert_columns(Pairs.from_ids(ids, {"margin": [1, 2, 3]})[[2, 0]], {"margin": [3, 1]})
    with pytest.raises(UserError, match=r"'margin' has shape \(2,\), not one number for each of 3"):
        Pairs.from_ids(ids, {"margin": [1, 2]})


def test_the_preview_lists_the_numbers(model_dir, capsys):
    TABLE.to_csv("a.csv", index=False)
    cli.main(["data", *flags(model_name_or_path=model_dir, dataset_name="a.csv")])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Margin", "-0.4997", "-2", "0.5", "1"] in lines
    assert ["votes", "1.5", "0", "3", "0"] in lines
