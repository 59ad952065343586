"""One model's result on one benchmark, as results.json and a run's evaluations/ hold it."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import atomically, file_name, hash_values

RESULT_VERSION = 1
FOLDER = "evaluations"


@dataclass(frozen=True)
class Result:
    benchmark: str
    model: str
    step: int | None
    epoch: float | None
    protocol: dict[str, Any]
    """The judge, the opponent, the prompts and the sampling. Only results that share it are averaged."""
    judging: dict[str, Any]
    metrics: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "Result":
        return cls.from_json(json.loads(file.read_text()))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Result":
        if stored.pop("format") > RESULT_VERSION:
            raise UserError("A result was written by a later fdpo_ds. Upgrade to read it")
        header = {field.name: stored.pop(field.name) for field in fields(cls) if field.name != "metrics"}
        return cls(**header, metrics=stored)

    def as_json(self) -> dict[str, Any]:
        """The metrics stand at the top level, where scripts look for them."""
        header: dict[str, Any] = {"format": RESULT_VERSION} | asdict(self)
        metrics = header.pop("metrics")
        return header | metrics

    @property
    def key(self) -> str:
        # The mode follows from the judge, and is unknown where every answer tied without a call.
        return f"{self.benchmark}-{hash_values(self.protocol | {'judge_mode': None})[:12]}"

    def file_under(self, run: Path) -> None:
        file, text = run / FOLDER / f"step-{self.step}" / f"{self.key}.json", as_text(self.as_json())
        if not file.exists() or file.read_text() != text:
            with atomically(file) as draft:
                draft.write_text(text)

    def named_metrics(self) -> dict[str, float]:
        """For MLflow, where another protocol must not continue the same curve."""
        against = f"vs {self.protocol['against']}" if "against" in self.protocol else None
        prefix = "/".join([self.benchmark, *map(file_name, filter(None, [against, self.protocol.get("judge")]))])
        return {f"{prefix}/{self.key[-4:]}/{name}": value for name, value in self.metrics.items() if value is not None}


def result_files(run: Path) -> list[Path]:
    return sorted(run.glob(f"{FOLDER}/step-*/[!.]*.json"))


def as_text(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def results_in(folder: Path) -> list[Result]:
    """Those in an evaluation's output folder that are not of a run's model."""
    file = folder / "results.json"
    try:
        stored = json.loads(file.read_text())
        results = map(Result.from_json, stored.get("results", [stored]))
        return [result for result in results if result.step is None]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not a result of `fdpo eval`: {first_line(error)}") from None
