"""The base of every group of settings: typed, documented by docstrings, and strict about names."""

import os
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from fdpo_ds.common.errors import UserError, suggestion

POSITIONAL = "positional"
"""Put this in a field's `Annotated` to make it a positional argument."""
REPEATABLE = "repeatable"
"""Put this in a list's `Annotated` to make a repeated flag extend the list. Otherwise the last flag wins."""
SECRET = "secret"
"""Put this in a field's `Annotated` to keep an invalid value out of the error message."""


class Effect(Enum):
    """What a setting does to a run's result. Put one in a field's `Annotated`; without one, a field is RESULT."""

    RESULT = auto()
    """Its value decides the result. A run does not continue under another value, and reports keep such runs apart."""
    SEED = auto()
    """As RESULT, but runs that differ only in it are repeats of one experiment."""
    CONTENT = auto()
    """It names a model or data. Their content decides the result, so they may move."""
    EXECUTION = auto()
    """It decides how the result is computed or watched, and moves it by rounding at most."""
    BOOKKEEPING = auto()
    """It says where records go or what they are called."""


DECIDING = (Effect.RESULT, Effect.SEED, Effect.CONTENT)
Group = TypeVar("Group", bound="Settings")


def _is_numeric(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_is_numeric, get_args(annotation)))


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads yes, no, on and off as booleans, which pydantic would then accept as 1 and 0."""
        field, items = cls.model_fields[info.field_name or ""], value if isinstance(value, list) else [value]
        if any(isinstance(item, bool) for item in items) and _is_numeric(field.annotation):
            raise ValueError("Input should be a number, not yes or no")
        return value

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        """No shell expands ~ in a recipe or in --flag=~/x. Path.expanduser would raise for an unknown user."""
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111

    @classmethod
    def parse(cls, values: dict[str, Any], origin: str = "") -> Self:
        """Validates `values`. `origin` says where they were written, for the error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = dict.fromkeys(cls._describe(problem) for problem in error.errors())
            raise UserError(origin + " ".join(problems)) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        message += "" if message.endswith("?") else "."
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if name not in cls.model_fields:
            return f"There is no setting {name}.{suggestion(name, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"--{name} is required."
        shown = "" if SECRET in cls.model_fields[name].metadata else f" {problem['input']!r}"
        return f"--{name}{shown}: {message}"

    @classmethod
    def names_with(cls, *effects: Effect) -> set[str]:
        """The names of the settings that have any of these effects."""
        return {
            name
            for name, field in cls.model_fields.items()
            if next((mark for mark in field.metadata if isinstance(mark, Effect)), Effect.RESULT) in effects
        }

    def require(self, *names: str) -> None:
        for name in names:
            if not getattr(self, name):
                raise UserError(f"--{name} is required.")

    def only(self, group: type[Group]) -> Group:
        """One group of these settings, for a function that needs no others."""
        return group.parse(self.given_for(group))

    def given(self) -> dict[str, Any]:
        """The values that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def as_recipe(self, *left_out: str) -> dict[str, Any]:
        """The values that were set, in the form that a file for --config holds them."""
        return self.model_dump(mode="json", exclude_unset=True, exclude=set(left_out))

    def with_defaults(self, **defaults: Any) -> Self:
        """These settings, with other defaults for whatever was not set."""
        return self.parse(defaults | self.given())

    def given_for(self, group: type["Settings"]) -> dict[str, Any]:
        """The values that were set and that `group` has too."""
        return {name: value for name, value in self.given().items() if name in group.model_fields}


def _default_cache_dir() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FDPO_CACHE") or cache_home / "fdpo_ds")


class CacheSettings(Settings):
    """Cache"""

    cache_dir: Annotated[Path, Effect.BOOKKEEPING] = Field(default_factory=_default_cache_dir)
    """Where tokens, log-probs, answers and judgments are kept. Default: $FDPO_CACHE, else ~/.cache/fdpo_ds."""
