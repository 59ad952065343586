"""Keeping validation apart from training: no prompt is on both sides."""

import logging
from datetime import date
from typing import Any

import numpy as np

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.schema import Settings
from fdpo_ds.data.prepare import Prepared, load_usable_pairs
from fdpo_ds.data.settings import DataSettings

log = logging.getLogger(__name__)


class TemplateDates(Settings):
    """The date that the chat template prints in each split of a run."""

    train: date
    validation: date
    hash_includes_date: bool = False
    """Whether the date has a part in which prompts are held out. It has in runs that began without recording it."""


def hold_out(data: Prepared, size: float) -> tuple[Prepared, Prepared]:
    """Training and validation pairs. A prompt's hash decides its side, so every seed gets the same validation."""
    count = round(size * len(data.pairs)) if size < 1 else int(size)
    is_held_out = data.pairs.prompts <= np.sort(data.pairs.prompts)[np.clip(count, 1, len(data.pairs)) - 1]
    if is_held_out.all():
        raise UserError(
            f"--validation_size {size:g} leaves nothing of {len(data.pairs):,} pairs to train on. Lower it."
        )
    return data.keeping(~is_held_out), data.keeping(is_held_out).without_skipped()


def without_seen_prompts(validation: Prepared, train: Prepared) -> Prepared | None:
    """None if every prompt is a training prompt, which only happens on purpose."""
    is_new = ~np.isin(validation.pairs.prompts, train.pairs.prompts)
    return validation.keeping(is_new, "prompt is in the training data") if is_new.any() else None


def load_splits(
    settings: DataSettings, size: float | None, split: str | None, tokenizer: Any, dates: TemplateDates | None = None
) -> dict[str, Prepared]:
    """train, and validation if `size` holds some out or else `split` names it."""

    def load(name: str, role: str) -> Prepared:
        if dates is None:
            return load_usable_pairs(settings, name, tokenizer)
        dated = settings.model_copy(update={"chat_template_date": getattr(dates, role)})
        return load_usable_pairs(dated, name, tokenizer, dates.hash_includes_date)

    train = load(settings.dataset_train_split, "train")
    if size:
        train, validation = hold_out(train, size)
    elif split:
        named = load(split, "validation")
        validation = without_seen_prompts(named, train) or named
        if validation is named:
            log.warning("Every validation prompt is a training prompt, so validation shows fit and not generalisation.")
    else:
        return {"train": train}
    return {"train": train, "validation": validation}
