"""Checks that every pair has a usable margin and weight, and explains the first one that has not."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fdpo_ds.common.errors import UserError, suggestion
from fdpo_ds.data.columns import column_key, find_column
from fdpo_ds.data.numeric import MOST_COLUMNS, as_number
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.settings import LayoutSettings
from fdpo_ds.objective.settings import ObjectiveSettings

FindRow = Callable[[int], tuple[str, Mapping[str, Any]]]
"""Gives a row's place in its file and its record. It is called only to word an error."""


def check_named_columns(pairs: Pairs, settings: ObjectiveSettings, find_row: FindRow | None = None) -> None:
    def in_memory(row: int) -> tuple[str, Mapping[str, Any]]:
        position = np.flatnonzero(pairs.rows == row)[0]
        return f"Row {row}", {name: values[position].item() for name, values in pairs.columns.items()}

    for setting in ("margin_column", "weight_column"):
        if getattr(settings, setting):
            _check(pairs, settings, setting, find_row or in_memory)


def _check(pairs: Pairs, settings: ObjectiveSettings, setting: str, find_row: FindRow) -> None:
    name = getattr(settings, setting)
    found = find_column(pairs.columns, name)
    values = np.full(len(pairs), np.nan) if found is None else found
    # Where a label picks the chosen response, a signed margin is usually the first response's lead over the second.
    has_label = isinstance(settings, LayoutSettings) and settings.label_column
    is_bad = ~np.isfinite(values) | ((values < 0) if setting == "weight_column" or has_label else False)
    if not is_bad.any():
        return
    first, others = is_bad.argmax(), is_bad.sum() - 1
    place, record = find_row(int(pairs.rows[first]))
    if np.isfinite(values[first]):
        problem = f"is {values[first]:g}. {_NEGATIVE[setting]}"
    else:
        problem = _why_no_number(name, record, pairs)
    count = f" {others:,} of the other {len(pairs) - 1:,} pairs cannot be used either." * bool(others)
    raise UserError(f"{place}: --{setting} {name} {problem}{count}")


_NEGATIVE = {
    "weight_column": "A weight cannot be negative. To reverse a preference, swap its responses.",
    "margin_column": (
        "A margin is the chosen response's lead, but beside --label_column a negative one may mean that the other "
        "response won. If so, store its absolute value. If not, store the responses as chosen and rejected."
    ),
}


def _why_no_number(name: str, record: Mapping[str, Any], pairs: Pairs) -> str:
    is_numeric = find_column(pairs.columns, name) is not None
    if not is_numeric and column_key(name) not in map(column_key, record):
        known = f"The numeric columns are {', '.join(pairs.columns)}." if pairs.columns else "No column is numeric."
        return f"is not a column.{suggestion(name, map(str, record))} {known}"
    cell = find_column(record, name)
    number = as_number(cell)
    if cell is None or not str(cell).strip() or (number is not None and math.isnan(number)):
        return "has no value. Fill it in, or remove the row."
    if number is None:
        return f"is {cell!r:.40}, which cannot be read as a number. Write it like 1250 or 1.25, or name another column."
    if is_numeric:
        return f"is {number:g}, which is not finite in float32. Correct it, or remove the row."
    return (
        f"is left out, because it is a prompt or a response, is in --ignore_columns, or comes after {MOST_COLUMNS} "
        "other numeric columns. Name another column, or change --ignore_columns."
    )
