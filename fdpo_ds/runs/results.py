"""One model's result on one benchmark, as results.json and a run's evaluations/ hold it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from fdpo_ds.common.storage import atomically, file_name, hash_values, read_stored
from fdpo_ds.runs.folder import RunFolder

RESULT_VERSION = 1
RESULTS_FILE = "results.json"
_DAMAGED = "Delete it, and run that `fdpo eval` again."


class _Protocol(BaseModel):
    """The entries that tables and figures read."""

    prompts: int
    against: str = ""
    judge: str | None = None
    judge_mode: str | None = None
    temperature: float | str | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    altered_files: dict[str, str] = {}

    @model_validator(mode="after")
    def _in_whole_groups(self) -> Self:
        for group in (("judge", "judge_mode"), ("temperature", "max_new_tokens", "seed")):
            if group[0] in self.model_fields_set and None in (getattr(self, name) for name in group):
                raise ValueError(f"it needs all of {', '.join(group)}")
        return self


def _checked_protocol(protocol: dict[str, Any]) -> dict[str, Any]:
    """The protocol is checked but not converted, since its hash names the result."""
    _Protocol.model_validate(protocol, strict=True)
    return protocol


class _StoredResult(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int | FiniteFloat | None]

    format: int
    benchmark: str = Field(pattern=r"^[\w-]+$")
    model: str
    step: int | None
    epoch: float | None
    protocol: Annotated[dict[str, Any], AfterValidator(_checked_protocol)]
    judging: dict[str, Any]

    def result(self) -> "Result":
        metrics = dict(self.__pydantic_extra__)
        return Result(self.benchmark, self.model, self.step, self.epoch, self.protocol, self.judging, metrics)


class _StoredResults(BaseModel):
    """An output folder's results.json, which has this list only if several models were evaluated."""

    results: list[_StoredResult] | None = None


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
        return read_stored(file, _StoredResult, _DAMAGED, RESULT_VERSION).result()

    def as_json(self) -> dict[str, Any]:
        """The metrics stand at the top level, where scripts look for them."""
        header: dict[str, Any] = {"format": RESULT_VERSION} | asdict(self)
        metrics = header.pop("metrics")
        return header | metrics

    @property
    def key(self) -> str:
        # The mode follows from the judge, and is unknown where every answer tied without a call.
        return f"{self.benchmark}-{hash_values(self.protocol | {'judge_mode': None})[:12]}"

    def file_under(self, run: RunFolder) -> None:
        file, text = run.result_file(self.step, self.key), as_text(self.as_json())
        if not file.exists() or file.read_bytes() != text.encode():
            with atomically(file) as draft:
                draft.write_text(text)

    def named_metrics(self) -> dict[str, float]:
        """The metrics under their MLflow names, which include the protocol so that each protocol has its own curve."""
        against = f"vs {self.protocol['against']}" if "against" in self.protocol else None
        prefix = "/".join([self.benchmark, *map(file_name, filter(None, [against, self.protocol.get("judge")]))])
        return {f"{prefix}/{self.key[-4:]}/{name}": value for name, value in self.metrics.items() if value is not None}


def as_text(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def several_as_text(results: list[Result], summary: list[dict[str, Any]]) -> str:
    """The results.json of an evaluation of several models."""
    header = {"format": RESULT_VERSION, "benchmark": results[0].benchmark}
    return as_text(header | {"results": [result.as_json() for result in results], "summary": summary})


def results_in(folder: Path) -> list[Result]:
    """The results in an evaluation's output folder, except those of a run's models, which the run itself holds."""
    file = folder / RESULTS_FILE
    several = read_stored(file, _StoredResults, "Give an output folder of `fdpo eval`.", RESULT_VERSION).results
    results = [Result.read(file)] if several is None else [stored.result() for stored in several]
    return [result for result in results if result.step is None]
