"""The error for mistakes that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches

MEMORY_ADVICE = (
    "Lower --max_length or --max_tokens_per_pack, set --gradient_checkpointing true, use more GPUs, "
    "or offload with ds_configs/zero3_offload.json."
)


class UserError(ValueError):
    """Bad input. The message names the file, row or setting, and the way out."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' when a known word is close, else nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
