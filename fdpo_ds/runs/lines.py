"""JSONL files that a live or killed run may be in the middle of writing."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fdpo_ds.common.storage import DamagedError, parse_stored, write_atomically
from fdpo_ds.runs.record import StepLine


def whole_lines(file: Path) -> list[bytes]:
    *lines, last = file.read_bytes().split(b"\n") if file.exists() else [b""]
    with suppress(ValueError):
        json.loads(last)
        lines.append(last)
    return lines


def read_lines(file: Path, schema: Any) -> list[Any]:
    lines = enumerate(whole_lines(file), 1)
    return [parse_stored(line, schema, f"{file}, line {number}", "") for number, line in lines if line.strip()]


def write_lines(file: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_atomically(file, "".join(json.dumps(line) + "\n" for line in lines))


def sound_steps(lines: list[bytes]) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl that are not damaged."""
    steps: list[dict[str, Any]] = []
    for line in lines:
        with suppress(DamagedError):
            steps.append(parse_stored(line, StepLine, "", ""))
    return steps
