"""Content hashes, atomic writes and validated reads, shared by the caches and the outputs."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter, ValidationError

from fdpo_ds.common.errors import UserError, first_line

_LARGE_BYTES = 2**27
Value = TypeVar("Value")
_adapter = cache(TypeAdapter)


def hash_files(files: Iterable[Path]) -> str:
    """Depends on the files' bytes and order alone, never on their names or times."""
    digests = []
    for file in files:
        status = file.stat()
        # Large files are hashed once, since the adapters of all epochs share one base model. Small ones are not
        # cached, because they can be rewritten within one tick of the clock, which would leave the ctime unchanged.
        digest = _digest if status.st_size >= _LARGE_BYTES else _digest.__wrapped__
        digests.append(digest(file.resolve(), status.st_ino, status.st_size, status.st_ctime_ns))
    return hash_values(digests)


@cache
def _digest(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def hash_values(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def publish(draft: Path, target: Path) -> None:
    """Renames a file or folder once its bytes are on disk, so that a crash cannot leave it empty or cut short."""
    for path in [*draft.rglob("*"), draft]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    draft.replace(target)


def unused_path(stem: Path) -> Path:
    return next(path for n in count(1) if not (path := stem.with_name(f"{stem.name}-{n}")).exists())


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yields a path to write a file or folder at; it becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        publish(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


def write_atomically(file: Path, text: str) -> None:
    with atomically(file) as draft:
        draft.write_text(text, encoding="utf-8")


def refuse_to_overwrite(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and a saved model is never overwritten. Choose another folder.")


def file_name(text: str) -> str:
    """`text` reduced to what is safe in one component of a path, or in a metric's name."""
    return re.sub(r"[^\w.-]+", "_", text).strip("._")[-60:] or "unnamed"


class DamagedError(UserError):
    """A stored file is missing, cut short, or does not fit its schema. A newer format raises a plain UserError."""


def read_stored(file: Path, schema: type[Value], way_out: str, version: int | None = None) -> Value:
    """Reads a JSON file as `schema`, which is any type that pydantic can validate. `way_out` ends the error message.

    If `version` is given, the file's `format` must be that version or an earlier one.
    """
    try:
        text = file.read_bytes()
    except OSError as error:
        raise DamagedError(f"Cannot read {file}: {error.strerror}. {way_out}") from None
    return parse_stored(text, schema, str(file), way_out, version)


def parse_stored(
    text: str | bytes, schema: type[Value], origin: str, way_out: str, version: int | None = None
) -> Value:
    """Like `read_stored`, for a part of a file such as one line. `origin` names that part in errors."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{origin} is damaged ({first_line(error)}). {way_out}") from None
    if version is not None:
        # The version is checked first, since a newer format need not fit today's schema.
        found = values.get("format") if isinstance(values, dict) else None
        if type(found) is not int or found < 1:
            raise DamagedError(f"{origin} is damaged (it states no format version). {way_out}")
        if found > version:
            raise UserError(f"{origin} was written by a later fdpo_ds. Upgrade to read it.")
    try:
        return _adapter(schema).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        raise DamagedError(f"{origin} is damaged ({place}: {problem['msg']}). {way_out}") from None
