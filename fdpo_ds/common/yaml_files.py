"""Reads settings from YAML, and refuses what YAML would silently drop or reinterpret, such as a repeated key."""

import re
from pathlib import Path
from typing import Any

import yaml

from fdpo_ds import shipped
from fdpo_ds.common.errors import UserError, first_line

LARGEST_RECIPE = 500_000
"""The limit in characters, both for the file and for the document once its aliases are expanded."""
DEEPEST_NESTING = 30
_TAG = "tag:yaml.org,2002:"
_IN_ANOTHER_BASE = re.compile(r"[-+]?0+[1-7][0-7]+|.*:.*")
"""Numbers that YAML reads in base 8 or 60: 042 becomes 34, and 1:30 becomes 90."""


class _Loader(yaml.SafeLoader):
    pass


# Dates stay text, which is how a chat template's arguments need them. A setting of type date parses its own.
_Loader.add_constructor(f"{_TAG}timestamp", lambda _, node: node.value)


def find_recipe(name: str | Path) -> Path:
    """The user's file of this name if there is one, and otherwise the shipped recipe."""
    return shipped.find(Path(name).expanduser(), "recipes")


def read_recipe(file: Path) -> dict[str, Any]:
    if not file.exists():
        raise UserError(f"There is no recipe {file}. {shipped.listing('recipes')}")
    try:
        with file.open("rb") as stream:
            text = stream.read(LARGEST_RECIPE + 1)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {file}: {error.strerror}.") from None
    recipe = parse_yaml(text, f"the recipe {file}")
    if not isinstance(recipe, dict):
        raise UserError(f"{file} must hold lines like `beta: 0.01`.")
    return recipe


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > LARGEST_RECIPE:
        raise UserError(f"Cannot read {origin}: it is over the limit of {LARGEST_RECIPE:,} characters. Is it data?")
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may contain a secret such as a hub token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"Cannot read {origin}, line {line}: {str(error.problem).rstrip('.')}.") from None
    except (yaml.YAMLError, ValueError, LookupError, RecursionError) as error:
        raise UserError(f"Cannot read {origin}: {first_line(error)}") from None


def _check(root: yaml.Node) -> None:
    """Walks the document with its aliases expanded, and stops as soon as it exceeds a limit."""
    waiting, size = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        size += len(node.value)
        if size > LARGEST_RECIPE:
            raise _problem(node, f"its aliases come to over {LARGEST_RECIPE:,} characters. Use fewer")
        if depth > DEEPEST_NESTING:
            raise _problem(node, f"it nests more than {DEEPEST_NESTING} deep. Flatten it")
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif node.tag in (f"{_TAG}int", f"{_TAG}float") and _IN_ANOTHER_BASE.fullmatch(node.value):
            raise _problem(node, f"YAML reads {node.value} in base 8 or 60. Put it in quotes")


def _check_keys(keys: list[yaml.ScalarNode]) -> None:
    seen = set()
    for key in keys:
        if key.value in seen and key.tag != f"{_TAG}merge":
            raise _problem(key, f"it sets {key.value} twice. Keep one")
        seen.add(key.value)


def _problem(node: yaml.Node, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)
