"""Looks up a record's columns, whatever their case and spacing, and reads its preference label."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fdpo_ds.common.errors import UserError
from fdpo_ds.data.messages import read_messages
from fdpo_ds.data.serialized import decoded, looks_like_messages
from fdpo_ds.data.settings import LayoutSettings

TIE = "tie"
_LABEL = re.compile(r"(?:model|response|answer|output)_?(\d)|(?:(?:model|response|answer|output)_?)?([ab])")


class Unusable(Exception):
    """A row that is well formed but cannot be trained on, and is skipped. The message is the reason."""


@lru_cache(maxsize=1024)
def column_key(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def find_column(columns: Mapping[str, Any], name: str) -> Any:
    """The column of that name, whatever its case and spacing, or None."""
    return next((value for own, value in columns.items() if column_key(own) == column_key(name)), None)


def named_columns(settings: LayoutSettings) -> list[str]:
    names = [settings.chosen_column, settings.rejected_column, settings.label_column]
    return [*settings.prompt_columns, *settings.response_columns, *filter(None, names)]


class Row:
    """A record whose columns are removed as they are used, so that the unused ones can be checked at the end."""

    def __init__(self, record: Any, settings: LayoutSettings) -> None:
        if not isinstance(record, Mapping):
            raise UserError(f"expected an object with a prompt and two responses, not {record!r:.40}.")
        self.found = f"The columns are {', '.join(map(str, record))}."
        self.left = {column_key(name): value for name, value in record.items()}
        if len(self.left) < len(record):
            raise UserError(f"two columns have the same name. {self.found}")
        for name in named_columns(settings):
            if column_key(name) not in self.left:
                raise UserError(f"there is no column {name}. {self.found}")
        for name in settings.ignore_columns:
            self.left.pop(column_key(name), None)
        self._saves_messages_as_text = False

    def decode(self, name: str) -> None:
        """Unwraps a column whose messages are saved as text, or are in an object beside "system" and "tools"."""
        value = decoded(self.left[name], name)
        self._saves_messages_as_text |= value is not self.left[name]
        if isinstance(value, Mapping) and "messages" in value:
            for other in filter(value.get, ("system", "tools", "functions")):
                if self.has(other) and self.left[other] != value[other]:
                    raise UserError(f"{name} has {other} of its own, and the rest of the row has others. Keep one.")
                self.left[other] = value[other]
            value = decoded(value["messages"], name)
        self.left[name] = value

    def take_responses(self, first: str, second: str) -> tuple[Any, Any]:
        """A response can be JSON on purpose, so it is read as messages only if the other one or the prompt is too."""
        keys = [column_key(first), column_key(second)]
        values = [self.left.get(key) for key in keys]
        are_messages = all(looks_like_messages(value) or isinstance(value, list | Mapping) for value in values)
        are_messages = are_messages and all(map(_is_reply, map(decoded, values, keys)))
        are_messages |= self._saves_messages_as_text
        for key, value in zip(keys, values, strict=True):
            if value is not None and (are_messages or not isinstance(value, str)):
                self.decode(key)
        return self.take(first), self.take(second)

    def has(self, name: str) -> bool:
        return self.left.get(name) not in (None, "", [], {})

    def take(self, name: str) -> Any:
        """Removes a column and returns its text or its messages."""
        value = self.left.pop(column_key(name), None)
        if value is None:
            raise UserError(f"{name} has no value. Fill it in, or remove the row.")
        return value if isinstance(value, str) else read_messages(value, name)

    def take_text(self, name: str) -> str:
        value = self.take(name) if self.has(column_key(name)) else ""
        if not isinstance(value, str):
            raise UserError(f"{name} must be text.")
        return value


def _is_reply(value: Any) -> bool:
    return not isinstance(value, str) and not (isinstance(value, Mapping) and value.get("role") in ("user", "system"))


def _label(value: Any) -> str:
    return column_key(str(value)).removesuffix(".0")


def chosen_index(value: Any, settings: LayoutSettings) -> int:
    """Which of the two response columns the label `value` chooses."""
    label = _label(value)
    if len(settings.label_values) == 1:
        raise UserError("--label_values takes the first response's label, the second's, and then any for ties.")
    labels = [_label(name) for name in settings.label_values or settings.response_columns]
    if label in labels[:2]:
        return labels.index(label)
    if label in labels[2:] or label.startswith(TIE):
        raise Unusable(TIE)
    # model1 names response1, and b names response_b. A bare number could count from 0 or from 1.
    found = _LABEL.fullmatch(label)
    mark, endings = found and (found[1] or found[2]), [name[-1] for name in labels]
    if mark and not settings.label_values and endings.count(mark) == 1 and "0" not in endings:
        return endings.index(mark)
    raise UserError(
        f"cannot tell which response {settings.label_column} = {value!r} means. Give --label_values FIRST SECOND, "
        "followed by any labels for ties."
    )
