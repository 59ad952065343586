"""Records out of data files, each with its place in the file for error messages."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from fdpo_ds.errors import UserError, first_line

Records = Iterator[tuple[str, Any]]


def _open_text(file: Path) -> Any:
    return fsspec.filesystem("file").open(file, "rt", compression="infer", encoding="utf-8-sig", newline="")


def _json_lines(file: Path) -> Records:
    with _open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise UserError(
                        f"{file}, line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                        "Each line must hold one whole object."
                    ) from None


def _json(file: Path) -> Records:
    with _open_text(file) as stream:
        # `datasets` writes JSON Lines under the name .json.
        is_array = stream.read(4096).lstrip().startswith("[")
    if not is_array:
        yield from _json_lines(file)
        return
    with _open_text(file) as stream:
        yield from _numbered(json.load(stream))


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records))


def _parquet(file: Path) -> Records:
    with pq.ParquetFile(file) as table:
        yield from _numbered(record for batch in table.iter_batches(1024) for record in batch.to_pylist())


def _arrow(file: Path) -> Records:
    with pa.ipc.open_stream(pa.memory_map(str(file))) as batches:
        yield from _numbered(record for batch in batches for record in batch.to_pylist())


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".arrow": _arrow,
}


def file_format(file: Path) -> str | None:
    """The ending that decides how `file` is read, or None if it is no data file."""
    ending = Path(file.name.lower().removesuffix(".gz")).suffix
    return ending if ending in _READERS else None


def read_records(file: Path) -> Records:
    ending = file_format(file)
    if ending is None:
        raise UserError(f"{file}: cannot tell the format from the name. Use one of {', '.join(_READERS)}.")
    try:
        for place, record in _READERS[ending](file):
            yield f"{file}, {place}", record
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, RecursionError, json.JSONDecodeError, pa.ArrowException) as error:
        raise UserError(
            f"{file} cannot be read as {ending}: {first_line(error)}. Repair it or save it again."
        ) from None
