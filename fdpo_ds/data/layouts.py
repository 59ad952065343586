"""From a record as people store it to one comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fdpo_ds.errors import UserError

Messages = list[dict[str, Any]]
_COLUMNS = ("prompt", "chosen", "rejected")


@dataclass(frozen=True)
class Comparison:
    """Three strings, or three lists of messages."""

    prompt: Any
    chosen: Any
    rejected: Any


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
        for message in value
    )


def read_comparison(record: Any) -> Comparison:
    if not isinstance(record, Mapping):
        raise UserError(f"expected an object with prompt, chosen and rejected, not a {type(record).__name__}.")
    if missing := [column for column in _COLUMNS if record.get(column) is None]:
        raise UserError(f"no {' or '.join(missing)}. The columns are {', '.join(record)}.")
    values = [record[column] for column in _COLUMNS]
    if not (all(isinstance(value, str) for value in values) or all(map(_is_messages, values))):
        raise UserError("prompt, chosen and rejected must be three strings, or three lists of role and content.")
    return Comparison(*values)
