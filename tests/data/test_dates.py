"""Templates that print today's date."""

import json
import os
import shutil
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import xxhash
from transformers.utils import chat_template_utils

from fdpo_ds import Pairs, UserError, tokenize_pairs
from fdpo_ds.data.holdout import TemplateDates, load_splits
from fdpo_ds.data.rendering import Renderer
from fdpo_ds.data.settings import DataSettings
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.record import Record
from fdpo_ds.training import run_dates as module
from fdpo_ds.training.run_dates import run_dates
from tests import tiny
from tests.ranks import fdpo, flags, on_ranks, run_commands

DATED = "Today is {{ strftime_now('%d %b %Y') }}.\n" + tiny.CHAT_TEMPLATE
MONDAY, FRIDAY = date(2026, 3, 2), date(2026, 3, 6)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def dated():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = DATED
    return tokenizer


@pytest.fixture
def settings(tmp_path):
    file = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.records(40))
    return DataSettings(dataset_name=file, wrap_as_chat=True, cache_dir=tmp_path / "cache")


def on(day, monkeypatch):
    """Sets the clock that transformers gives to templates."""
    clock = type("Clock", (), {"now": staticmethod(lambda: datetime(day.year, day.month, day.day))})
    monkeypatch.setattr(chat_template_utils, "datetime", clock)


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}\n x{% endif %}"])
@pytest.mark.parametrize("form", ["%d %B %Y", "%A, %b %-d, '%y", "%F %H:%M", "100%% %%d"])
def test_the_text_is_what_transformers_writes_on_that_day(start, form, dated, monkeypatch):
    dated.chat_template = start + '{% macro now() %}{{ strftime_now("' + form + '") }}{% endmacro %}{{ now() }}' + DATED
    ours = Renderer(dated, MONDAY).prompt(HI, {})
    on(MONDAY, monkeypatch)
    assert ours == dated.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)


def test_the_default_is_the_day_that_the_cache_first_needed_one(dated, settings):
    def prompt():
        return dated.decode(load_splits(settings, None, None, dated)["train"].pairs.ids(0)[0])

    days = {date.today(), date.today() + timedelta(1)}
    in_memory = dated.decode(tokenize_pairs(tiny.records(1), dated, wrap_as_chat=True).ids(0)[0])
    assert all(any(f"{day:%d %b %Y}" in text for day in days) for text in (prompt(), in_memory))
    (settings.cache_dir / "pairs/date.txt").write_text("2026-03-02")
    assert "02 Mar 2026" in prompt()
    (settings.cache_dir / "pairs/date.txt").write_text("soon")
    with pytest.raises(UserError, match=r"date\.txt"):
        prompt()


def rows(splits):
    return {role: data.pairs.rows.tolist() for role, data in splits.items()}


def test_the_hold_out_and_the_overlap_test_ignore_the_date(dated, settings):
    monday, friday = (
        load_splits(settings, 0.3, None, dated, TemplateDates(train=day, validation=day)) for day in (MONDAY, FRIDAY)
    )
    assert rows(monday) == rows(friday)
    assert monday["train"].pairs.fingerprint() != friday["train"].pairs.fingerprint()

    settings = settings.with_defaults(dataset_train_split="train[:7]")
    splits = load_splits(settings, None, "train[5:10]", dated, TemplateDates(train=MONDAY, validation=FRIDAY))
    assert rows(splits)["validation"] == [8, 9]


def test_a_run_keeps_its_recorded_date(dated, settings):
    first = run_dates(settings.with_defaults(chat_template_date=MONDAY), 5, None, dated, None, None)
    record = Record.model_construct(template_dates=first.model_dump(mode="json"))
    assert run_dates(settings, 5, None, dated, record, None) == TemplateDates(train=MONDAY, validation=MONDAY)
    other = run_dates(settings.with_defaults(chat_template_date=FRIDAY), 5, None, dated, record, None)
    assert other.train == FRIDAY
    assert run_dates(settings, 5, None, tiny.byte_level_tokenizer(), record, None) is None


def tokenized_on(day, records, tokenizer, monkeypatch):
    """The pairs and their prompts' hashes, by transformers alone."""
    on(day, monkeypatch)
    texts = [
        tokenizer.apply_chat_template([HI[0] | {"content": one["prompt"]}], tokenize=False, add_generation_prompt=True)
        for one in records
    ]
    ids = [
        [tokenizer.encode(part) for part in (text, one["chosen"] + "</s>\n", one["rejected"] + "</s>\n")]
        for text, one in zip(texts, records, strict=True)
    ]
    return Pairs.from_ids(ids), np.array([xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in texts])


@pytest.fixture
def folder(tmp_path):
    """Of a run that last started on the Friday."""
    (tmp_path / "run.json").touch()
    os.utime(tmp_path / "run.json", (datetime(2026, 3, 6, 12).timestamp(),) * 2)
    return RunFolder(tmp_path)


def test_a_run_that_recorded_no_date_keeps_its_tokens_and_hold_out(dated, settings, folder, monkeypatch):
    pairs, hashes = tokenized_on(MONDAY, tiny.records(40), dated, monkeypatch)
    is_held_out = hashes <= np.sort(hashes)[9]
    record = Record.model_construct(identity={"train data": pairs[~is_held_out].fingerprint()})
    splits = load_splits(settings, 10, None, dated, run_dates(settings, 10, None, dated, record, folder))
    assert splits["train"].pairs.fingerprint() == record.identity["train data"]
    assert rows(splits)["validation"] == np.flatnonzero(is_held_out).tolist()


def test_its_splits_may_be_of_different_days(dated, settings, folder, monkeypatch):
    train, _ = tokenized_on(MONDAY, tiny.records(40)[:8], dated, monkeypatch)
    validation, _ = tokenized_on(FRIDAY, tiny.records(40)[8:12], dated, monkeypatch)
    record = Record.model_construct(
        identity={"train data": train.fingerprint(), "validation data": validation.fingerprint()}
    )
    dates = run_dates(
        settings.with_defaults(dataset_train_split="train[:8]"), None, "train[8:12]", dated, record, folder
    )
    assert (dates.train, dates.validation) == (MONDAY, FRIDAY)


def test_a_date_that_is_not_found_can_be_given(dated, settings, folder, monkeypatch, caplog):
    pairs, _ = tokenized_on(date(2025, 1, 1), tiny.records(40), dated, monkeypatch)
    record = Record.model_construct(identity={"train data": pairs.fingerprint()})
    monkeypatch.setattr(module, "_SEARCH_SECONDS", 0)
    assert not run_dates(settings, None, None, dated, record, folder).hash_includes_date
    assert "--chat_template_date" in caplog.text
    given = settings.with_defaults(chat_template_date="2025-01-01")
    assert run_dates(given, None, None, dated, record, folder).hash_includes_date


def test_a_run_is_resumed_and_evaluated_on_another_day(model_dir, data_file):
    Path("dated.jinja").write_text(DATED)
    settings = {"model_name_or_path": model_dir, "dataset_name": data_file, "chat_template_path": "dated.jinja"}
    settings |= {"wrap_as_chat": True, "validation_size": 3, "num_train_epochs": 2, "learning_rate": 0.01}
    settings |= {"report_to": "none", "output_dir": "run"}
    fdpo("train", chat_template_date=MONDAY, **settings)
    whole = tiny.read_jsonl("run/metrics.jsonl")[-1]
    for later in ("final", "epoch-2", max(Path("run/checkpoints").glob("step-*")).relative_to("run")):
        shutil.rmtree(Path("run", later))
    shutil.rmtree("cache")

    evaluate = ["eval", "validation", "run", *flags(max_new_tokens=2, output_dir="out", report_to="none")]
    on_ranks(1, run_commands, [["train", *flags(**settings)], evaluate])
    assert tiny.read_jsonl("run/metrics.jsonl")[-1]["eval_loss"] == whole["eval_loss"]
    assert not list(Path("run").glob("unfinished*"))
    (result,) = Path("run/evaluations").glob("step-2/validation-*.json")
    assert json.loads(result.read_text())["loss"] == pytest.approx(whole["eval_loss"], abs=1e-4)
