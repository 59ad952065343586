"""Some chat templates print today's date. This fixes it, so that the same rows give the same tokens every day."""

from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import write_atomically

FIXED_DATE = date(2024, 7, 26)
"""For text that belongs to no run, as in Llama's templates. Changing it would change which prompts are held out."""
_CLOCK = "strftime_now"
_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZ"]


def prints_date(tokenizer: Any) -> bool:
    return _CLOCK in str(tokenizer.chat_template)


@lru_cache(maxsize=16)
def at_date(template: str, day: date) -> str:
    """The template with its clock stopped at midnight on `day`. It uses a macro: transformers accepts no function."""
    codes = "".join(f".replace({code!r}, {day.strftime(code)!r})" for code in _CODES)
    body = f"format.replace('%%', '\\0'){codes}.replace('\\0', '%')"
    # Jinja drops the line break after a block, and would otherwise drop the template's own.
    return f"{{% macro {_CLOCK}(format) %}}{{{{ {body} }}}}{{% endmacro %}}\n{template}"


def cache_date(cache_dir: Path) -> date:
    """The day on which this cache first needed a date. Runs that use it share tokens and reference log-probs."""
    file = cache_dir / "pairs" / "date.txt"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            write_atomically(file, f"{date.today()}\n")
    try:
        return date.fromisoformat(file.read_text().strip())
    except ValueError:
        raise UserError(f"{file} does not hold a date. Delete it, or give --chat_template_date.") from None
