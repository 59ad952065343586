"""Records out of data files, each with its place in the file for error messages."""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from fdpo_ds.common.errors import UserError, first_line
from fdpo_ds.data.nulls import from_arrow, without_exported_padding
from fdpo_ds.data.tables import read_table

Records = Iterator[tuple[str, Any]]

_ARROW_ROWS = 64
_FROM_PANDAS = 'From pandas, save with orient="records".'


def _open_text(file: Path) -> Any:
    return fsspec.filesystem("file").open(file, "rt", compression="infer", encoding="utf-8-sig")


def _json_lines(file: Path) -> Records:
    with _open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            # Each of several joined files can start with a byte order mark.
            if text := line.removeprefix("\ufeff").rstrip():
                try:
                    record = json.loads(text)
                except json.JSONDecodeError as error:
                    raise UserError(
                        f"{file}, line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                        f"Each line must hold one whole object. {_FROM_PANDAS}"
                    ) from None
                if number == 1 and _is_whole_table(record):
                    raise UserError(f"{file}, line 1: this object is a whole table, not a row. {_FROM_PANDAS}")
                yield f"line {number}", record


def _json(file: Path) -> Records:
    with _open_text(file) as stream:
        # `datasets` writes JSON Lines under the name .json.
        is_array = stream.read(4096).lstrip().startswith("[")
    if not is_array:
        yield from _json_lines(file)
        return
    with _open_text(file) as stream:
        yield from _numbered(json.load(stream))


def _is_whole_table(record: Any) -> bool:
    """As pandas writes one: by column, by row, or with the cells under data."""
    if not isinstance(record, dict) or not record:
        return False
    if record.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return True
    keys = {frozenset(value) if isinstance(value, dict) else frozenset(["role"]) for value in record.values()}
    return len(keys) == 1 and not keys.pop() & {"role", "from", "messages"}


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records))


def _parquet(file: Path) -> Records:
    with pq.ParquetFile(file) as table:
        yield from _numbered(_arrow_records(table.iter_batches(_ARROW_ROWS)))


def _arrow(file: Path) -> Records:
    with pa.ipc.open_stream(pa.memory_map(str(file))) as batches:
        yield from _numbered(_arrow_records(batches))


def _arrow_records(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        schema = batch.schema
        for start in range(0, len(batch), _ARROW_ROWS):
            yield from (from_arrow(record, schema) for record in batch.slice(start, _ARROW_ROWS).to_pylist())


def _table(file: Path, columns: Collection[str]) -> Records:
    with _open_text(file) as lines:
        yield from read_table(file, lines, columns)


_TABLES = (".csv", ".tsv")
_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": lambda file: without_exported_padding(lambda: _json_lines(file)),
    ".ndjson": lambda file: without_exported_padding(lambda: _json_lines(file)),
    ".json": lambda file: without_exported_padding(lambda: _json(file)),
    ".parquet": _parquet,
    ".arrow": _arrow,
}


def file_format(file: Path) -> str | None:
    """The ending that decides how `file` is read, or None if it is no data file."""
    ending = Path(file.name.lower().removesuffix(".gz")).suffix
    return ending if ending in (*_READERS, *_TABLES) else None


def read_records(file: Path, columns: Collection[str]) -> Records:
    """`columns` are the names by which a table's header is known."""
    ending = file_format(file)
    if ending is None:
        raise UserError(f"{file}: cannot tell the format from the name. Use one of {', '.join([*_READERS, *_TABLES])}.")
    try:
        for place, record in _table(file, columns) if ending in _TABLES else _READERS[ending](file):
            yield f"{file}, {place}", record
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, RecursionError, json.JSONDecodeError, pa.ArrowException) as error:
        raise UserError(
            f"{file} cannot be read as {ending}: {first_line(error)}. Repair it or save it again."
        ) from None
