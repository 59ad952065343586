import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest

from fdpo_ds import UserError, tokenize_pairs
from fdpo_ds.common.schema import Effect
from fdpo_ds.data import prepare
from fdpo_ds.data.settings import DataSettings, TokenSettings
from tests import tiny

RECORDS = tiny.records(10)


def load(name, tokenizer, split="train", **settings):
    data = prepare.load_usable_pairs(DataSettings(dataset_name=name, **settings), split, tokenizer)
    return data.pairs, data.counts


def write_folder(path):
    path.mkdir()
    tiny.write_jsonl(path / "train.jsonl", RECORDS)
    tiny.write_jsonl(path / "test.jsonl", RECORDS[:2])


LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
WRITERS = {
    "a.jsonl": lambda path: path.write_text(LINES),
    "windows.JSONL": lambda path: path.write_bytes(LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "joined.jsonl": lambda path: path.write_text(LINES.replace("{", "\ufeff{")),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "array.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "array.json.gz": lambda path: path.write_bytes(gzip.compress(json.dumps(RECORDS).encode("utf-8-sig"))),
    "a.ndjson": lambda path: path.write_text(LINES),
    "a.csv.gz": lambda path: pd.DataFrame(RECORDS).to_csv(path, index=False),
    "shards": lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path, num_shards=3),
    "lines.json": lambda path: path.write_text(LINES),
    "a.parquet": lambda path: datasets.Dataset.from_list(RECORDS).to_parquet(path),
    "saved": lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path),
    "saved_dict": lambda path: datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(path),
    "folder": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_source_gives_the_same_pairs(name, tmp_path, tokenizer):
    WRITERS[name](tmp_path / name)
    pairs, _ = load(tmp_path / name, tokenizer)
    assert pairs.fingerprint() == tokenize_pairs(RECORDS, tokenizer).fingerprint()
    assert pairs.rows.tolist() == list(range(10))


@pytest.mark.parametrize("in_memory_bytes", [0, 2**30])
def test_hub_data_set(in_memory_bytes, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", in_memory_bytes)
    write_folder(tmp_path / "repository")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *_, **options: real(str(tmp_path / "repository"), cache_dir=tmp_path / "hf", **options),
    )
    assert [len(load("someone/pairs", tokenizer, split)[0]) for split in ("train", "test")] == [10, 2]


@pytest.mark.parametrize(("split", "rows"), [("train[:3]", [0, 1, 2]), ("train[80%:]", [8, 9]), ("train[-1:]", [9])])
def test_slices_keep_their_row_numbers(split, rows, tmp_path, tokenizer):
    assert load(tiny.write_jsonl(tmp_path / "a.jsonl", RECORDS), tokenizer, split)[0].rows.tolist() == rows


def test_a_slice_of_a_saved_data_set_runs_across_its_shards(tokenizer, monkeypatch):
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 2**30)
    records = tiny.records(300)[::-1]
    datasets.Dataset.from_list(tiny.records(300)).select(range(299, -1, -1)).save_to_disk("saved", num_shards=2)
    pairs, _ = load("saved", tokenizer, "train[60:-10]")
    assert pairs.rows.tolist() == list(range(60, 290))
    assert pairs.fingerprint() == tokenize_pairs(records[60:290], tokenizer).fingerprint()


def cache_entries(tmp_path):
    return len(list(tmp_path.glob("cache/pairs/*/tokens.bin")))


def test_the_cache_key_has_every_setting_that_is_declared_to_change_the_result(tmp_path, tokenizer):
    """Settings that name content are in the key through the files' bytes."""
    assert DataSettings.names_with(Effect.RESULT, Effect.SEED) <= set(TokenSettings.model_fields)
    records = [one | {"note": "a", "best": "chosen"} for one in RECORDS]
    labelled = {"response_columns": ["chosen", "rejected"], "label_column": "best"}
    changes = [
        {},
        {"prompt_columns": ["prompt"]},
        {"chosen_column": "chosen"},
        {"rejected_column": "rejected"},
        {"ignore_columns": ["note"]},
        labelled,
        labelled | {"label_values": ["rejected", "chosen"]},
        {"wrap_as_chat": True},
        {"chat_template_kwargs": {"a": 1}},
        {"max_length": 99},
    ]
    for count, change in enumerate(changes, 1):
        load(tiny.write_jsonl(tmp_path / "a.jsonl", records), tokenizer, **change)
        assert cache_entries(tmp_path) == count, change
    moved = tiny.write_jsonl(tmp_path / "moved.jsonl", records)
    load(moved, tokenizer, max_skipped_share=0.1, chat_template_date="2026-01-31")
    assert cache_entries(tmp_path) == len(changes)


def test_template_arguments_in_another_order_give_their_own_tokens(data_file):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = "{{ facts | tojson }}" + tiny.CHAT_TEMPLATE
    for facts in ({"a": 1, "b": 2}, {"b": 2, "a": 1}):
        pairs, _ = load(data_file, tokenizer, wrap_as_chat=True, chat_template_kwargs={"facts": facts})
        assert tokenizer.decode(pairs.ids(0)[0]).startswith(json.dumps(facts))


def test_cache_follows_content_tokenizer_and_length(data_file, tokenizer, monkeypatch):
    first, _ = load(data_file, tokenizer)
    assert isinstance(first.tokens.base, np.memmap)
    assert load(data_file, tokenizer, max_length=18)[0].fingerprint() != first.fingerprint()
    assert load(data_file, tiny.sentencepiece_tokenizer())[0].fingerprint() != first.fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(prepare, "_write_pairs")
        assert load(data_file, tokenizer)[0].fingerprint() == first.fingerprint()
    data_file.write_text(data_file.read_text().replace("cat", "mat"))
    assert load(data_file, tokenizer)[0].fingerprint() != first.fingerprint()


DAMAGE = {
    "cut": lambda data: data[:-8],
    "zeroed": lambda data: data[:-32] + bytes(32),
    "one bit": lambda data: data[:-28] + bytes([data[-28] ^ 1]) + data[-27:],
}


@pytest.mark.parametrize("name", ["tokens.bin", "index.npy", "counts.json", "checksum"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_rebuilt(name, damage, data_file, tokenizer, tmp_path):
    pairs, counts = load(data_file, tokenizer)
    expected = pairs.fingerprint(), counts
    (file,) = (tmp_path / "cache").rglob(name)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    pairs, counts = load(data_file, tokenizer)
    assert (pairs.fingerprint(), counts) == expected


def test_unusable_rows_are_counted(tmp_path, tokenizer):
    odd = [{"prompt": "a", "chosen": " b", "rejected": " b"}, {"prompt": "a", "chosen": " ", "rejected": " b"}]
    pairs, counts = load(tiny.write_jsonl(tmp_path / "a.jsonl", odd + RECORDS), tokenizer)
    assert pairs.rows.tolist() == list(range(2, 12))
    assert counts.skipped == [[0, "identical responses"], [1, "empty response"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", (LINES + "{oops\n").encode(), "a.jsonl, line 11: not valid JSON"),
        ("a.jsonl", (LINES + '{"prompt": "a", "chosen": "b", "rejected": null}').encode(), "line 11: .*rejected"),
        ("a.jsonl", LINES.encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", (LINES + '{"chosen": "a b", "rejected": "a c"}').encode(), "line 11: some rows have a prompt"),
        ("a.jsonl", b"", "nothing to train on"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz cannot be read"),
        ("a.parquet", b"text", "a.parquet cannot be read"),
        ("a.arrow", b"text", "a.arrow cannot be read"),
        ("a.xlsx", b"", "cannot tell the format"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path, tokenizer):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name, tokenizer)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_pandas_other_layouts_are_named(orient, indent, tokenizer):
    pd.DataFrame(RECORDS).to_json("a.json", orient=orient, indent=indent)
    with pytest.raises(UserError, match=r'a.json, line 1: .*orient="records"'):
        load("a.json", tokenizer)


def test_long_rows_are_tokenized_a_few_at_a_time(tokenizer, monkeypatch):
    sizes, encode = [], prepare.PairTokenizer.encode
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(
        prepare.PairTokenizer, "encode", lambda own, batch: sizes.append(len(batch)) or encode(own, batch)
    )
    assert len(tokenize_pairs([one | {"prompt": "the " * 150} for one in RECORDS], tokenizer)) == 10
    assert sizes == [2] * 5


def test_missing_file_and_split(data_file, tokenizer):
    with pytest.raises(UserError, match="no file or folder"):
        load("missing.jsonl", tokenizer)
    with pytest.raises(UserError, match="no split 'test', only train"):
        load(data_file, tokenizer, "test")


def test_several_files_are_numbered_through(tmp_path, tokenizer):
    tiny.write_jsonl(tmp_path / "part1.jsonl", RECORDS[:4])
    datasets.Dataset.from_list(RECORDS[4:]).to_parquet("part2.parquet")
    for names in (["part1.jsonl", "part2.parquet"], "part*"):
        pairs, _ = load(names, tokenizer)
        assert (pairs.fingerprint(), pairs.rows.tolist()) == (
            tokenize_pairs(RECORDS, tokenizer).fingerprint(),
            list(range(10)),
        )


@pytest.mark.parametrize("pattern", ["{}.jsonl", "data/{}-00000-of-00001.jsonl"])
def test_ultrafeedbacks_preference_splits_are_found(pattern, tmp_path, tokenizer):
    (tmp_path / "set/data").mkdir(parents=True)
    for split, count in {"train_prefs": 6, "train_sft": 9, "test_prefs": 2, "test_gen": 3}.items():
        tiny.write_jsonl(tmp_path / "set" / pattern.format(split), RECORDS[:count])
    assert [len(load("set", tokenizer, split)[0]) for split in ("train", "test", "train_prefs")] == [6, 2, 6]


def test_too_many_skipped_rows_stop_the_run(tmp_path, tokenizer):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": " b", "rejected": " b"}] * 3 + RECORDS[:2])
    with pytest.raises(UserError, match=r"too little to train on: 2 pairs .* 3 skipped \(identical responses\)"):
        load(data, tokenizer)
    assert len(load(data, tokenizer, max_skipped_share=0.6)[0]) == 2
