"""Removes the nulls that Arrow adds, and keeps those that the data means.

Arrow gives each object the keys of all the others in its column, and fills them with null. That is "padding" here.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import pyarrow as pa


def from_arrow(rows: Iterable[Mapping[str, Any]], schema: pa.Schema, is_decoded: bool = False) -> Iterator[Any]:
    """The rows without padding. Values of the type Json are decoded unless `is_decoded`, and keep their nulls."""
    types = dict(zip(schema.names, schema.types, strict=True))
    return ({name: _value(value, types.get(name), is_decoded) for name, value in row.items()} for row in rows)


def _value(value: Any, kind: Any, is_decoded: bool) -> Any:
    if isinstance(kind, pa.JsonType):
        return value if is_decoded or value is None else json.loads(value)
    if isinstance(kind, pa.StructType) and isinstance(value, Mapping):
        items = ((field, value.get(field.name)) for field in kind)
        return {field.name: _value(item, field.type, is_decoded) for field, item in items if item is not None}
    if isinstance(kind, pa.MapType) and isinstance(value, list):
        return {key: _value(item, kind.item_type, is_decoded) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_value(item, kind.value_type, is_decoded) for item in value]
    return value


def without_exported_padding(read: Callable[[], Iterable[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
    """For JSON that may have been exported from Arrow. It is read a second time only if a call has a null argument."""
    is_padded = cache(lambda: _is_padded(record for _, record in read()))
    for place, record in read():
        if any(None in call["arguments"].values() for _, call in _calls(record)) and is_padded():
            record = {name: _without_nulls(value) for name, value in record.items()}
        yield place, record


def without_padding(records: Iterable[Any]) -> Iterable[Any]:
    """For records in memory. A `datasets.Dataset` states its types, and a list can be scanned like a JSON file."""
    if schema := getattr(getattr(records, "features", None), "arrow_schema", None):
        return from_arrow(records, schema, is_decoded=True)
    if isinstance(records, Sequence):
        return (record for _, record in without_exported_padding(lambda: (("", record) for record in records)))
    return records


def without_padded_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """A JSON schema never describes a parameter as null, so a tool that does so has been padded by Arrow."""
    parameters = tool.get("function", tool).get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    return _without_nulls(tool) if isinstance(properties, Mapping) and None in properties.values() else tool


def _is_padded(records: Iterable[Any]) -> bool:
    """Whether all calls in a column have the same keys, and two functions each fill a key that the other never does."""
    keys: dict[str, list[str]] = {}
    filled: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for column, call in (found for record in records for found in _calls(record)):
        arguments = call["arguments"]
        if keys.setdefault(column, list(arguments)) != list(arguments):
            return False
        filled[column][str(call.get("name"))] |= {key for key, value in arguments.items() if value is not None}
    kinds = [set(map(frozenset, by_function.values())) for by_function in filled.values()]
    return any(one - other and other - one for own in kinds for one, other in combinations(own, 2))


def _calls(record: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The record's tool calls whose arguments are an object, each with the name of its column."""
    for column, value in record.items() if isinstance(record, dict) else ():
        messages = value.get("messages", [value]) if isinstance(value, dict) else value
        for message in messages if isinstance(messages, list) else ():
            calls = message.get("tool_calls") if isinstance(message, dict) else None
            for call in calls if isinstance(calls, list) else ():
                function = (call.get("function") or call) if isinstance(call, dict) else None
                if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
                    yield column, function


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
