"""Chat messages in any of the usual spellings, turned into the one that chat templates read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fdpo_ds.errors import UserError

Messages = list[dict[str, Any]]

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "ipython": "tool"}


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def read_messages(value: Any, column: str) -> Messages:
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise UserError(f"{column} must be text, or messages with a role and content, not {value!r:.60}.")
    return [_message(without_nulls(item), column) for item in items]


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, and a template would print them."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parsed(value: Any, column: str) -> Any:
    """Structures that differ from row to row are often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else without_nulls(value)
    except ValueError:
        raise UserError(f"{column} is not valid JSON.") from None


def _message(item: dict[str, Any], column: str) -> dict[str, Any]:
    speaker = str(item.pop("role", None) or item.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise UserError(f"{column} has a message with the role {speaker!r}. Use system, user, assistant or tool.")
    content = item.pop("content") if "content" in item else item.pop("value", None)
    if speaker == "function_call":
        calls, content = parsed(content, f"A function_call in {column}"), None
        item["tool_calls"] = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
    if not item.get("tool_calls"):
        item.pop("tool_calls", None)
        if content is None:
            raise UserError(f"{column} has a message with no content.")
    for call in item.get("tool_calls", []):
        # OpenAI stores arguments as JSON text, and templates expect the object.
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return turn(_ROLES[speaker], _text("" if content is None else content, column)) | item


def _text(content: Any, column: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [
        part.get("text") if isinstance(part, Mapping) and part.get("type", "text").endswith("text") else part
        for part in parts
    ]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{column} has content that is not text: {content!r:.60}. Only text can be trained on.")
    return "".join(texts)
