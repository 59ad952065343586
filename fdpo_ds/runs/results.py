"""One model's result on one benchmark, as results.json and a run's evaluations/ hold it."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from fdpo_ds.common.storage import file_name, hash_values, read_stored, write_atomically
from fdpo_ds.runs.folder import RunFolder

RESULT_VERSION = 1
RESULTS_FILE = "results.json"
_DAMAGED = "Delete it, and run that `fdpo eval` again."


class _Protocol(BaseModel):
    """The entries of a protocol that tables and figures read."""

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


class Result(BaseModel):
    """The metrics are the extra fields, so that they stand at the top level of the file, where scripts look."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, int | FiniteFloat | None]

    format: int = RESULT_VERSION
    benchmark: str = Field(pattern=r"^[\w-]+$")
    model: str
    step: int | None
    epoch: float | None
    protocol: Annotated[dict[str, Any], AfterValidator(_checked_protocol)]
    """The judge, the opponent, the prompts and the sampling. Only results with the same protocol are averaged."""
    judging: dict[str, Any]
    """The number of judgments, counted by mode and by reason for failing."""

    @classmethod
    def read(cls, file: Path) -> "Result":
        return read_stored(file, cls, _DAMAGED, RESULT_VERSION)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.__pydantic_extra__

    @property
    def key(self) -> str:
        """Names the benchmark and the protocol."""
        # The judge's mode is left out. It is unknown when every answer tied without a call.
        return f"{self.benchmark}-{hash_values(self.protocol | {'judge_mode': None})[:12]}"

    def file_under(self, run: RunFolder) -> None:
        file, text = run.result_file(self.step, self.key), as_text(self.model_dump())
        if not file.exists() or file.read_bytes() != text.encode():
            write_atomically(file, text)

    def named_metrics(self) -> dict[str, float]:
        """The metrics under their MLflow names, which include the protocol so that each protocol has its own curve."""
        against = f"vs {self.protocol['against']}" if "against" in self.protocol else None
        prefix = "/".join([self.benchmark, *map(file_name, filter(None, [against, self.protocol.get("judge")]))])
        return {f"{prefix}/{self.key[-4:]}/{name}": value for name, value in self.metrics.items() if value is not None}


class _Results(BaseModel):
    """An output folder's results.json, which has this list only if several models were evaluated."""

    results: list[Result] | None = None


def as_text(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def several_as_text(results: list[Result], summary: list[dict[str, Any]]) -> str:
    """The results.json of an evaluation of several models."""
    header = {"format": RESULT_VERSION, "benchmark": results[0].benchmark}
    return as_text(header | {"results": [result.model_dump() for result in results], "summary": summary})


def results_in(folder: Path) -> list[Result]:
    """The results in an evaluation's output folder, except those of a run's models, which the run itself holds."""
    file = folder / RESULTS_FILE
    several = read_stored(file, _Results, "Give an output folder of `fdpo eval`.", RESULT_VERSION).results
    results = [Result.read(file)] if several is None else several
    return [result for result in results if result.step is None]
