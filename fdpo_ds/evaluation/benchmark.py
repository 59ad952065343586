"""What every benchmark is given, and what it gives back."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fdpo_ds.evaluation.answers import Answerer
from fdpo_ds.evaluation.candidates import Candidate
from fdpo_ds.generation.replies import Reply
from fdpo_ds.generation.thinking import has_thinking, without_thinking
from fdpo_ds.judging.judge import Judge
from fdpo_ds.judging.verdicts import Judgment


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    protocol: dict[str, Any]
    """All that must be equal for two results to be averaged."""
    metrics: dict[str, Any]
    judgments: Sequence[Judgment]
    files: dict[str, str]
    """The text of each output file."""


class Benchmark(ABC):
    """Making one reads and checks its input, so that a mistake shows before anything is generated or paid for."""

    models: int
    """The number of outcomes."""
    most_calls: int
    """To the judge, over all of them."""

    def __init__(self, answerer: Answerer, judge: Judge | None) -> None:
        self.answerer, self.judge = answerer, judge

    @abstractmethod
    def outcomes(self) -> Iterator[Outcome]: ...


def sample(total: int, count: int | None, seed: int) -> list[int]:
    """Positions in order. A smaller sample is part of a larger one, so its answers and judgments are reused."""
    return sorted(np.random.default_rng(seed).permutation(total)[:count].tolist())


def cut_share(replies: Sequence[Reply]) -> dict[str, float]:
    return {"cut_share": float(np.mean([reply.is_cut for reply in replies]))}


def recorded_answer(text: str) -> str:
    """An answer from a file is judged as it stands, white space and all, unless it starts with thinking."""
    return without_thinking(text) if has_thinking(text) else text


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
