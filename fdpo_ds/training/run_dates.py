"""The dates in a run's prompts: chosen when it starts, and read back or recovered when it is resumed or evaluated."""

import logging
import time
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fdpo_ds.data.dates import FIXED_DATE, cache_date, prints_date
from fdpo_ds.data.holdout import TemplateDates, load_splits
from fdpo_ds.data.settings import DataSettings
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.record import Record

log = logging.getLogger(__name__)

_SEARCH_DAYS = 1000
_SEARCH_SECONDS = 60
_LIKELY_DAYS = 4


def recorded_date(record: Record | None) -> date:
    """For prompts that are not from the run's data."""
    return TemplateDates.parse(record.template_dates).train if record and record.template_dates else FIXED_DATE


def run_dates(
    settings: DataSettings,
    size: float | None,
    split: str | None,
    tokenizer: Any,
    record: Record | None,
    folder: RunFolder | None,
) -> TemplateDates | None:
    """What `load_splits` needs, or None if the template prints no date. A new run has no `record`."""
    if not prints_date(tokenizer):
        return None
    given, dates = settings.chat_template_date, None
    if record and record.template_dates:
        dates = TemplateDates.parse(record.template_dates)
    elif record and folder and not record.has("template_dates"):
        dates = _recover(settings, size, split, tokenizer, record, folder)
    if dates is None or given not in (None, dates.train):
        day = given or cache_date(settings.cache_dir)
        return TemplateDates(train=day, validation=day)
    return dates if split else dates.model_copy(update={"validation": dates.train})


def _recover(
    settings: DataSettings, size: float | None, split: str | None, tokenizer: Any, record: Record, folder: RunFolder
) -> TemplateDates | None:
    """A run that recorded no dates had those on which its splits were tokenized. Its fingerprints tell which."""

    def fits(role: str, train: date, validation: date) -> bool:
        dates = TemplateDates(train=train, validation=validation, hash_includes_date=True)
        with TemporaryDirectory() as scratch:
            trial = settings.model_copy(update={"cache_dir": Path(scratch)})
            splits = load_splits(trial, size, split if role == "validation" else None, tokenizer, dates)
            return splits[role].pairs.fingerprint() == record.data_fingerprint(role)

    started = _day_written(folder.record_file)
    # The tokens may have come from the cache, and be older than the run.
    cached = {_day_written(file) for file in settings.cache_dir.glob("pairs/*/tokens.bin")}
    likely = [started, *sorted((day for day in cached if day < started), reverse=True)]
    given = settings.chat_template_date
    train = given or _search(lambda day: fits("train", day, day), likely)
    if train is None or (given and not fits("train", given, given)):
        log.warning(
            "The chat template prints a date, %s did not record it, and none that was tried gives its tokens. "
            "If the data and settings are the run's, give the day on which it started with --chat_template_date.",
            folder.path,
        )
        return None
    has_own_day = split and not size and record.data_fingerprint("validation")
    validation = _search(lambda day: fits("validation", train, day), [train, *likely]) if has_own_day else None
    return TemplateDates(train=train, validation=validation or train, hash_includes_date=True)


def _day_written(file: Path) -> date:
    return date.fromtimestamp(file.stat().st_mtime)


def _search(fits: Callable[[date], bool], likely: list[date]) -> date | None:
    """Each try tokenizes the data, so the search is given up when it takes long."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    around = (likely[0] + timedelta(sign * distance) for distance in range(1, _SEARCH_DAYS) for sign in (-1, 1))
    for tries, day in enumerate(dict.fromkeys([*likely, *around])):
        if tries >= _LIKELY_DAYS and time.monotonic() > deadline:
            break
        if fits(day):
            return day
    return None
