"""Flags and --help, both made from a settings class."""

import argparse
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from fdpo_ds.common.errors import UserError, suggestion
from fdpo_ds.common.schema import POSITIONAL, REPEATABLE, Settings

_LIKE_A_FLAG = re.compile(r"[-‐‑–—−]+[A-Za-z][\w-]*(=| |$)")
"""With one hyphen, or with the dash that a word processor makes of two."""
_WITHOUT_HYPHENS = re.compile(r"(?<!\S)(\w+)(?:=|:? )(?:[-+.]?\d[\d.e+-]*|true|false)(?!\S)", re.IGNORECASE)


class UnknownFlagError(UserError):
    def __init__(self, flag: str, advice: str) -> None:
        super().__init__(f"There is no setting {flag}.{advice}")
        self.flag = flag


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def setting_groups(settings: type[Settings]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """The fields by the class that declares them, under that class's docstring."""
    for group in reversed(settings.__mro__):
        names = [name for name in inspect.get_annotations(group) if name in settings.model_fields]
        if names and issubclass(group, Settings):
            # A command's own docstring is its description.
            yield (
                "Options" if group is settings else group.__doc__ or "",
                {name: settings.model_fields[name] for name in names},
            )


def shown_default(field: FieldInfo) -> str:
    """Empty where the description itself explains the default."""
    if field.is_required() or field.default_factory or field.default in (None, [], {}):
        return ""
    return " ".join(map(str, field.default)) if isinstance(field.default, list) else str(field.default).lower()


def spelling(name: str, field: FieldInfo) -> str:
    return name if POSITIONAL in field.metadata else f"--{field.alias or name}"


def shield_values(argv: Sequence[str]) -> list[str]:
    """argparse takes -log(t) for a flag unless it holds a space, which is stripped again."""
    return [
        f" {word}" if word.startswith("-") and not word.startswith("--") and word != "-h" else word for word in argv
    ]


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    parser.add_argument(
        "--config", metavar="YAML", help="These settings as a YAML file, or a shipped recipe. Flags win over it."
    )
    # The deepspeed launcher passes this, and sets LOCAL_RANK too.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    for title, fields in setting_groups(settings):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            options: dict[str, Any] = {"metavar": "X", "default": argparse.SUPPRESS, "type": str.strip}
            if get_origin(field.annotation) is list:
                options |= {"nargs": "+", "action": "extend" if REPEATABLE in field.metadata else "store"}
            elif get_origin(field.annotation) is Literal:
                options["metavar"] = "|".join(get_args(field.annotation))
            elif bool in (field.annotation, *get_args(field.annotation)):
                options |= {"nargs": "?", "const": True, "metavar": "true|false"}
            default = f" Default: {shown}." if (shown := shown_default(field)) else ""
            if POSITIONAL in field.metadata:
                options["metavar"] = name.upper()
                options |= {} if field.is_required() else {"nargs": "*"}
            elif field.alias:
                # A switch that takes no value cannot swallow the argument after it.
                options = {"action": "store_true", "default": argparse.SUPPRESS}
            group.add_argument(
                spelling(name, field), help=f"{field.description}{default}".replace("%", "%%"), **options
            )


def read_flags(settings: type[Settings], arguments: argparse.Namespace, unknown: list[str]) -> dict[str, Any]:
    others = ("command", "config", "trl_config", "local_rank")
    values = {name: value for name, value in vars(arguments).items() if name not in others}
    # A flag that takes several values also takes any mistyped flag after it.
    listed = [word for value in values.values() if isinstance(value, list) for word in value]
    strays = [word for word in listed if _LIKE_A_FLAG.match(word)]
    for name, value in values.items():
        if isinstance(value, list) and REPEATABLE not in settings.model_fields[name].metadata:
            strays += [word for word in _WITHOUT_HYPHENS.findall(" ".join(value)) if word in settings.model_fields]
        elif isinstance(value, str) and (flag := _LIKE_A_FLAG.match(value)):
            # One whose own value was left out does so too.
            strays += [value] * (flag[0].strip("-‐‑–—−= ") in settings.model_fields)
    if strays := strays + unknown:
        word = re.split("[= ]", strays[0].strip())[0]
        flags = [spelling(name, field) for name, field in settings.model_fields.items()]
        raise UnknownFlagError(word, suggestion(word, [*flags, "--config"]) or " See --help.")
    return values
