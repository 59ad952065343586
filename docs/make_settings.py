"""Writes settings.md from the settings classes: python docs/make_settings.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from fdpo_ds.commands.cli import COMMANDS
from fdpo_ds.commands.flags import setting_groups, shown_default

INTRODUCTION = """# Settings

This page lists every setting of every command, by group. `fdpo COMMAND --help` shows those of one command.

You can give a setting as a flag (`--beta 0.1`) or as a key (`beta: 0.1`) in a recipe, which is a YAML file passed to
`--config`. Flags win over the recipe, and a [DeepSpeed file](deepspeed.md#your-own-file) must agree with both. An
unknown setting is an error. The recipes and DeepSpeed files that ship with the package can be given by name, as in
`--config tldr_llama3_8b --deepspeed zero3`.
"""


def page() -> str:
    groups: dict[str, tuple[dict, list[str]]] = {}
    for command, (settings, _) in COMMANDS.items():
        for title, fields in setting_groups(settings):
            heading = f"fdpo {command}" if title == "Options" else title
            groups.setdefault(heading, (fields, []))[1].append(f"`fdpo {command}`")
    lines = [INTRODUCTION]
    for title, (fields, commands) in groups.items():
        lines += [f"## {title}\n", f"For {', '.join(commands)}.\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            choices = (
                f" One of {', '.join(get_args(field.annotation))}." if get_origin(field.annotation) is Literal else ""
            )
            lines.append(f"| `{field.alias or name}` | {shown_default(field)} | {field.description}{choices} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
