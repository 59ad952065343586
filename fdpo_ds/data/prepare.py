"""From rows to the pairs that are trained on, with an account of those that are not."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from fdpo_ds.data.layouts import Comparison, read_comparison
from fdpo_ds.data.pairs import PairIds, Pairs, PairWriter
from fdpo_ds.data.settings import DataSettings
from fdpo_ds.data.source import Rows, find_source
from fdpo_ds.data.tokenize import PairTokenizer, Texts
from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically, hash_values

log = logging.getLogger(__name__)

CACHE_VERSION = 1
"""Raise it whenever the same rows would give other tokens."""
_BATCH_ROWS = 1024


@dataclass
class Account:
    """What became of the rows."""

    kept: int = 0
    cut: int = 0
    tokens: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)

    def describe(self) -> str:
        parts = [f"{self.kept:,} pairs"]
        if self.cut:
            parts.append(f"{self.cut:,} of them cut to max_length")
        reasons = Counter(reason for _, reason in self.skipped)
        return ", ".join(parts + [f"{count:,} skipped ({reason})" for reason, count in reasons.items()])


def tokenize_pairs(records: Iterable[Any], tokenizer: Any, *, max_length: int = 2048) -> Pairs:
    """Tokenizes records in memory, as `fdpo train` does. `Pairs.rows` tells which were kept."""
    rows = ((row, f"Row {row}", record) for row, record in enumerate(records))
    stream = BytesIO()
    index, account = _write_pairs("The data", rows, PairTokenizer(tokenizer), max_length, stream)
    if account.cut or account.skipped:
        log.warning(account.describe())
    return Pairs.from_index(np.frombuffer(stream.getvalue(), np.int32), index)


def load_pairs(settings: DataSettings, split: str, tokenizer: Any) -> tuple[Pairs, Account]:
    """A split's pairs, memory-mapped from the cache. One process tokenizes while the others wait."""
    assert settings.dataset_name is not None
    source = find_source(settings.dataset_name, split, settings.dataset_config)
    encoder = PairTokenizer(tokenizer)
    key = hash_values(CACHE_VERSION, source.fingerprint(), encoder.fingerprint(), settings.max_length)
    folder = settings.cache_dir / "pairs" / key
    with FileLock(folder.with_suffix(".lock")):
        try:
            return _open_cached(folder)
        except (OSError, ValueError, EOFError):
            shutil.rmtree(folder, ignore_errors=True)
        with atomically(folder) as draft:
            draft.mkdir()
            with (draft / "tokens.bin").open("wb") as stream:
                index, account = _write_pairs(source.name, source.rows(), encoder, settings.max_length, stream)
                account.tokens = stream.tell() // 4
            np.save(draft / "index.npy", index)
            (draft / "account.json").write_text(json.dumps(asdict(account)))
        return _open_cached(folder)


def _open_cached(folder: Path) -> tuple[Pairs, Account]:
    account = Account(**json.loads((folder / "account.json").read_text()))
    tokens = np.memmap(folder / "tokens.bin", np.int32, mode="r", shape=account.tokens)
    return Pairs.from_index(np.asarray(tokens), np.asarray(np.load(folder / "index.npy", mmap_mode="r"))), account


def _write_pairs(
    name: str, rows: Rows, encoder: PairTokenizer, max_length: int, stream: BinaryIO
) -> tuple[np.ndarray, Account]:
    writer, account = PairWriter(stream), Account()
    rendered = _render(iter(tqdm(rows, "Tokenizing", unit=" rows", delay=2, leave=False)), encoder, account)
    while batch := dict(islice(rendered, _BATCH_ROWS)):
        for row, (prompt, chosen, rejected) in zip(batch, encoder.encode(list(batch.values())), strict=True):
            room = max_length - len(prompt)
            ids = prompt, chosen[:room], rejected[:room]
            if reason := _unusable_ids(ids, room):
                account.skipped.append((row, reason))
                continue
            account.kept += 1
            account.cut += max(len(chosen), len(rejected)) > room
            writer.add(row, ids)
    if not account.kept:
        raise UserError(f"{name} gives nothing to train on: {account.describe()}. Check the data and --max_length.")
    account.skipped.sort()
    return writer.index(), account


def _render(rows: Rows, encoder: PairTokenizer, account: Account) -> Iterator[tuple[int, Texts]]:
    for row, place, record in rows:
        try:
            comparison = read_comparison(record)
            if reason := _unusable_comparison(comparison):
                account.skipped.append((row, reason))
            else:
                yield row, encoder.render(comparison)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None


def _unusable_comparison(comparison: Comparison) -> str | None:
    for response in (comparison.chosen, comparison.rejected):
        if not (response.strip() if isinstance(response, str) else any(turn["content"].strip() for turn in response)):
            return "empty response"
    return "identical responses" if comparison.chosen == comparison.rejected else None


def _unusable_ids(ids: PairIds, room: int) -> str | None:
    prompt, chosen, rejected = ids
    if not prompt:
        return "empty prompt"
    if room <= 0:
        return "prompt fills max_length"
    if chosen == rejected:
        return "identical once cut" if len(chosen) == room else "identical responses"
    return None
