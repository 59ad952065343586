"""Parquet files that state their format, as "KIND/VERSION"."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fdpo_ds.common.errors import UserError, first_line
from fdpo_ds.common.storage import DamagedError, atomically

_PREFIX = "fdpo_ds."


def write_table(file: Path, columns: dict[str, np.ndarray], kind: str, **notes: str) -> None:
    metadata = {_PREFIX + name: note for name, note in ({"format": kind} | notes).items()}
    with atomically(file) as draft:
        pq.write_table(pa.table(columns, metadata=metadata), draft, write_page_checksum=True)


def read_table(file: Path, kind: str, required: Iterable[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The columns and the notes."""
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as stored:
            table = stored.read()
        metadata = table.schema.metadata or {}
        notes = {name.decode().removeprefix(_PREFIX): note.decode() for name, note in metadata.items()}
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamagedError(f"Cannot read {file}: {first_line(error).rstrip('.')}.") from None
    (name, _, version), (own_name, _, own_version) = notes.get("format", "").partition("/"), kind.partition("/")
    if name == own_name and version.isdecimal() and int(version) > int(own_version):
        raise UserError(f"{file} was written by a later fdpo_ds. Upgrade to read it.")
    if name != own_name or not set(required) <= set(table.column_names):
        raise DamagedError(f"{file} is not a table of the format {kind}.")
    return {name: table[name].to_numpy() for name in table.column_names}, notes
