"""`fdpo data`: what a run would train on."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fdpo_ds.common.storage import atomically
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.prepare import Prepared

_PERCENTILES = (0, 50, 90, 99, 100)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHOWN_CHARACTERS = 600


def describe(data: Prepared, tokenizer: Any, samples: int) -> str:
    pairs, counts = data.pairs, data.counts
    lines = [f"{counts.describe()}."]
    by_reason = defaultdict(list, {"cut": list(counts.cut)} if counts.cut else {})
    for row, reason in counts.skipped:
        by_reason[reason].append(row)
    lines += [
        f"  {reason}: rows {', '.join(map(str, rows[:10]))}{', …' * (len(rows) > 10)}"
        for reason, rows in by_reason.items()
    ]
    if not len(pairs):
        return "\n".join(lines)

    lines += ["", f"{'Tokens':10}{'mean':>8}" + "".join(f"{f'{share}%':>8}" for share in _PERCENTILES)]
    for name, lengths in zip(("prompt", "chosen", "rejected"), pairs.lengths.T, strict=True):
        lines.append(
            f"{name:10}{lengths.mean():8.0f}"
            + "".join(f"{value:8.0f}" for value in np.percentile(lengths, _PERCENTILES))
        )
    start, end = ("\x1b[7m⟦", "⟧\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for position in range(min(samples, len(pairs))):
        prompt, *responses = (ids.tolist() for ids in pairs.ids(position))
        text = tokenizer.decode(prompt)
        lines += ["", f"── Row {pairs.rows[position]}, prompt", _shown(text)]
        for name, ids in zip(("chosen", "rejected"), responses, strict=True):
            # Decoded behind the prompt, since some tokenizers drop a first space.
            lines += [
                f"── {name}, with the scored tokens in ⟦ ⟧",
                start + _shown(tokenizer.decode(prompt + ids)[len(text) :]) + end,
            ]
    return "\n".join(lines)


def _shown(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} […] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def write_ids(pairs: Pairs, file: Path) -> None:
    with atomically(file) as draft, draft.open("w") as lines:
        for position, row in enumerate(pairs.rows.tolist()):
            ids = zip(("prompt_ids", "chosen_ids", "rejected_ids"), pairs.ids(position), strict=True)
            lines.write(json.dumps({"row": row} | {name: part.tolist() for name, part in ids}) + "\n")
