"""Finds or downloads the benchmarks' own files, which this package does not ship, and reads files in their formats."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, TypeVar
from urllib.request import urlopen

import fsspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from fdpo_ds.common.errors import UserError, first_line
from fdpo_ds.common.storage import atomically
from fdpo_ds.data.columns import column_key
from fdpo_ds.data.files import read_records

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Pinned:
    """One of a benchmark's files, at a fixed commit."""

    name: str
    """Its path in the data folder of the benchmark's repository."""
    url: str
    sha256: str


def _content(file: Path) -> bytes:
    """Its bytes, decompressed if its name says that it is compressed."""
    with fsspec.filesystem("file").open(file, compression="infer") as stream:
        return stream.read()


class BenchmarkFiles:
    def __init__(self, data_dir: Path | None, cache_dir: Path) -> None:
        self._data_dir, self._downloads = data_dir, cache_dir / "benchmarks"
        self.altered: dict[str, str] = {}
        """The hash of each file in data_dir that is not the original."""

    def get(self, pinned: Pinned, way_out: str = "") -> Path:
        if self._data_dir is None:
            return self._download(pinned, way_out)
        parts = pinned.name.split("/")
        names = [joint.join(parts[start:]) for start in range(len(parts)) for joint in "/_"]
        places = [self._data_dir / f"{name}{ending}" for name in names for ending in ("", ".gz")]
        if (file := next(filter(Path.is_file, places), None)) is None:
            raise UserError(f"--data_dir {self._data_dir} lacks {pinned.name}. Get it from {pinned.url}{way_out}.")
        if (digest := hashlib.sha256(_content(file)).hexdigest()) != pinned.sha256:
            log.warning("%s is not the original, so the results are not comparable with published ones.", file)
            self.altered[parts[-1]] = digest
        return file

    def _download(self, pinned: Pinned, way_out: str) -> Path:
        file = self._downloads / pinned.sha256 / Path(pinned.name).name
        if file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == pinned.sha256:
            return file
        way_out = f"Put {pinned.name} and the benchmark's other files in a folder and give --data_dir{way_out}."
        try:
            with urlopen(pinned.url, timeout=_TIMEOUT_SECONDS) as response:
                body = response.read()
        except (OSError, HTTPException) as error:
            raise UserError(f"Cannot download {pinned.url}: {first_line(error)}. {way_out}") from None
        if hashlib.sha256(body).hexdigest() != pinned.sha256:
            raise UserError(f"{pinned.url} gave a file with another hash than the original's. {way_out}")
        with atomically(file) as draft:
            draft.write_bytes(body)
        return file


Number = Annotated[float | None, BeforeValidator(lambda value: None if value == "" else value)]
"""A recorded preference or rating, which may be missing."""


class Row(BaseModel):
    """The fields that are read from each row of a file. Others are ignored."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


AnyRow = TypeVar("AnyRow", bound=Row)


def read_rows(file: Path, kind: type[AnyRow]) -> Iterator[tuple[str, AnyRow]]:
    """Each row, with its place for error messages."""
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    names, place = {column_key(name): name for name in kind.model_fields}, None
    for place, record in read_records(file, names):
        if isinstance(record, dict):
            record = {names.get(column_key(key)): value for key, value in record.items()}
        try:
            yield place, kind.model_validate(record)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{place}: {'.'.join(map(str, problem['loc'])) or 'the row'}: {problem['msg']}. "
                f"Each row needs {', '.join(name for name, field in kind.model_fields.items() if field.is_required())}."
            ) from None
    if place is None:
        raise UserError(f"{file} has no rows.")


def read_template(file: Path, *placeholders: str) -> str:
    try:
        with fsspec.filesystem("file").open(file, "rt", compression="infer", encoding="utf-8-sig") as stream:
            text = stream.read()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if missing := [name for name in placeholders if f"{{{name}}}" not in text]:
        raise UserError(f"{file} lacks the placeholder {{{missing[0]}}}.")
    return text
