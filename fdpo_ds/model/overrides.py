"""Temporary attribute swaps. The fast path is made of these, so outside scoring a model is untouched."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Override = tuple[Any, str, Any]
"""An object, the name of one of its attributes, and the value it has while scoring."""

_ABSENT = object()


@contextmanager
def applied(overrides: Iterable[Override]) -> Iterator[None]:
    # Through __dict__: nn.Module's __setattr__ is too slow to call hundreds of times a pack.
    undo = []
    for owner, name, value in overrides:
        attributes = owner.__dict__
        undo.append((attributes, name, attributes.get(name, _ABSENT)))
        attributes[name] = value
    try:
        yield
    finally:
        for attributes, name, value in reversed(undo):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value
