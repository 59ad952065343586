"""From a data set's name and split to its numbered rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fdpo_ds.data.files import file_format, read_records
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import hash_files, hash_values

Rows = Iterator[tuple[int, str, Any]]
"""The row's number from 0, its place for error messages, and the record."""

_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?P<slice>\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]
    slice: str = ""

    def fingerprint(self) -> str:
        return hash_values(hash_files(self.files), [file_format(file) for file in self.files], self.slice)

    def rows(self) -> Rows:
        """Rows keep their numbers in the whole split when a slice is taken."""
        return islice(self._all_rows(), *self._bounds())

    def _all_rows(self) -> Rows:
        records = chain.from_iterable(map(read_records, self.files))
        return ((row, place, record) for row, (place, record) in enumerate(records))

    def _bounds(self) -> tuple[int, int | None]:
        if not self.slice:
            return 0, None
        from datasets import ReadInstruction

        count = sum(1 for _ in self._all_rows())
        try:
            (bounds,) = ReadInstruction.from_spec(f"rows{self.slice}").to_absolute({"rows": count})
        except ValueError as error:
            raise UserError(f"The slice {self.slice} of {self.name}: {first_line(error)}") from None
        return bounds.from_, bounds.to


def find_source(name: str, split: str, config: str | None = None) -> Source:
    """`split` is a split of `name` with an optional slice, or a data file of its own."""
    if file_format(Path(split)):
        name, split = split, "train"
    parts = _SPLIT.fullmatch(split)
    if parts is None:
        raise UserError(f"Cannot read the split {split!r}. Write it like train, train[:1000] or train[90%:].")
    splits = _files_by_split(name, config)
    if parts["name"] not in splits:
        raise UserError(
            f"{name} has no split {parts['name']!r}, only {', '.join(splits)}. "
            "Set --dataset_train_split or --dataset_test_split to one of these, a slice of one, or a file."
        )
    return Source(name, splits[parts["name"]], parts["slice"] or "")


def _files_by_split(name: str, config: str | None) -> dict[str, list[Path]]:
    path = Path(name).expanduser()
    if path.is_file():
        return {"train": [path]}
    if not path.is_dir() and (file_format(path) or name.startswith(("/", ".", "~"))):
        raise UserError(f"There is no file or folder {name}. Check --dataset_name and the splits.")

    import datasets

    try:
        if not path.is_dir():
            loaded = datasets.load_dataset(name, config)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(str(path))
        else:
            data_files = datasets.load_dataset_builder(str(path.resolve()), config).config.data_files
            return {str(split): [Path(file) for file in files] for split, files in data_files.items()}
    except Exception as error:  # The hub's client and each format raise their own kinds.
        raise UserError(
            f"Cannot load the data set {name}: {first_line(error)} "
            "Check --dataset_name and --dataset_config, and run `hf auth login` if it is gated."
        ) from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(split): [Path(file["filename"]) for file in rows.cache_files] for split, rows in splits.items()}
