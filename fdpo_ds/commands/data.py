"""`fdpo data`: what a run would train on."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fdpo_ds.commands.settings import DataCommandSettings
from fdpo_ds.common.storage import atomically
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.prepare import RowCounts, load_pairs
from fdpo_ds.model.files import find_model

_PERCENTILES = (0, 50, 90, 99, 100)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHOWN_CHARACTERS = 600


def data(settings: DataCommandSettings) -> None:
    tokenizer = find_model(settings.model_name_or_path or "", settings, with_weights=False).load_tokenizer()
    prepared = load_pairs(settings, settings.dataset_train_split, tokenizer)
    _print_counts(prepared.counts)
    if len(prepared.pairs):
        _print_lengths(prepared.pairs)
        _print_columns(prepared.pairs)
        _print_samples(prepared.pairs[: settings.samples], tokenizer)
    if settings.output:
        _write_ids(prepared.pairs, settings.output)
    prepared.checked(", ".join(settings.dataset_name), settings.max_skipped_share)


def _print_counts(counts: RowCounts) -> None:
    print(f"{counts.describe()}.")
    by_reason = defaultdict(list, {"cut": counts.cut} if counts.cut else {})
    for row, reason in counts.skipped:
        by_reason[reason].append(row)
    for reason, rows in by_reason.items():
        print(f"  {reason}: rows {', '.join(map(str, rows[:10]))}{', …' * (len(rows) > 10)}")


def _print_lengths(pairs: Pairs) -> None:
    print(f"\n{'Tokens':10}{'mean':>8}" + "".join(f"{f'{share}%':>8}" for share in _PERCENTILES))
    for name, lengths in zip(("prompt", "chosen", "rejected"), pairs.lengths.T, strict=True):
        figures = (lengths.mean(), *np.percentile(lengths, _PERCENTILES))
        print(f"{name:10}" + "".join(f"{figure:8.0f}" for figure in figures))


def _print_columns(pairs: Pairs) -> None:
    if not pairs.columns:
        return
    title = "Numeric columns"
    width = max(len(_shown(name)) for name in (title, *pairs.columns))
    print(f"\n{title:{width}}" + "".join(f"{name:>12}" for name in ("mean", "lowest", "highest", "missing")))
    for name, values in pairs.columns.items():
        finite = values[np.isfinite(values)].astype(float)
        figures = (finite.mean(), finite.min(), finite.max()) if len(finite) else (np.nan,) * 3
        shown = "".join(f"{figure:12.4g}" for figure in figures)
        print(f"{_shown(name):{width}}{shown}{len(values) - len(finite):12,}")


def _print_samples(pairs: Pairs, tokenizer: Any) -> None:
    start, end = ("\x1b[7m⟦", "⟧\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for position, row in enumerate(pairs.rows):
        prompt, *responses = (ids.tolist() for ids in pairs.ids(position))
        text = tokenizer.decode(prompt)
        print(f"\n── Row {row}, prompt\n{_shown(text)}")
        for name, ids in zip(("chosen", "rejected"), responses, strict=True):
            # The response is decoded after its prompt, because some tokenizers drop a leading space.
            response = tokenizer.decode(prompt + ids)[len(text) :]
            print(f"── {name}, with the scored tokens in ⟦ ⟧\n{start}{_shown(response)}{end}")


def _shown(text: str) -> str:
    """Shortens long text, and escapes control characters so that data cannot drive the terminal."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} […] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _write_ids(pairs: Pairs, file: Path) -> None:
    with atomically(file) as draft, draft.open("w") as lines:
        for position, row in enumerate(pairs.rows.tolist()):
            ids = zip(("prompt_ids", "chosen_ids", "rejected_ids"), pairs.ids(position), strict=True)
            lines.write(json.dumps({"row": row} | {name: part.tolist() for name, part in ids}) + "\n")
