"""Records out of data files, each with its place in the file for error messages."""

import ast
import csv
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from fdpo_ds.data.columns import column_key
from fdpo_ds.errors import UserError, first_line

Records = Iterator[tuple[str, Any]]

_TITLE_LINES = 20
_LARGEST_CELL = 2**26
_STRUCTURE = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


def _open_text(file: Path) -> Any:
    return fsspec.filesystem("file").open(file, "rt", compression="infer", encoding="utf-8-sig")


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


def _table(file: Path, columns: Collection[str]) -> Records:
    """CSV or TSV. The header is the first line that some separator splits into two known columns."""
    csv.field_size_limit(_LARGEST_CELL)
    with _open_text(file) as lines:
        top = list(islice(lines, _TITLE_LINES))
        splits = [(number, sign) for number in range(len(top)) for sign in ",;\t|"]
        cells = {
            (number, sign): next(csv.reader([top[number]], delimiter=sign, skipinitialspace=True))
            for number, sign in splits
        }
        found = next((split for split in splits if sum(column_key(cell) in columns for cell in cells[split]) > 1), None)
        # Otherwise the widest, so that the error about unknown columns lists the real ones.
        first, sign = found or max(splits[:4], key=lambda split: len(cells[split]), default=(0, ","))
        header = cells.get((first, sign), [])
        if len({column_key(name) for name in header if name.strip()}) < sum(bool(name.strip()) for name in header):
            raise UserError(f"{file}, line {first + 1}: two columns have the same name. Rename one.")
        is_spaced = bool(top) and top[first].rstrip("\n") == f"{sign} ".join(name.strip() for name in header)
        reader = csv.reader(chain(top[first + 1 :], lines), delimiter=sign, strict=True)
        place = f"line {first + 2}"
        try:
            for values in reader:
                if any(value.strip() for value in values) and values != header:
                    if is_spaced and len(values) > 1 and all(value.startswith(" ") for value in values[1:]):
                        raise UserError(
                            f"{file}, {place}: a space follows every {sign!r}, as in the header, so it is unclear "
                            "whether it belongs to the text. Remove the spaces from the header if it does."
                        )
                    named = len(header) - next((i for i, name in enumerate(reversed(header)) if name.strip()), 0)
                    if len(values) < named or any(value.strip() for value in values[named:]):
                        raise csv.Error(f"{len(values)} cells under {named} columns")
                    yield (
                        place,
                        {name: _cell(value) for name, value in zip(header, values, strict=False) if name.strip()},
                    )
                place = f"line {first + 2 + reader.line_num}"
        except csv.Error as error:
            raise UserError(
                f"{file}, {place}: {error}. A cell that holds {sign!r}, a quote or a line break "
                "must be in double quotes, with its own quotes doubled."
            ) from None


def _cell(text: str) -> Any:
    """Text stays text, whatever it looks like, except for messages that were saved as JSON or by pandas."""
    if not _STRUCTURE.match(text):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, MemoryError):
            continue
    raise csv.Error("a cell holds messages that are not valid JSON")


_TABLES = (".csv", ".tsv")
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
