"""Fills in a judge prompt, so that nothing in an answer is read as a placeholder or a control token."""

import re
from collections.abc import Iterable

from fdpo_ds.data.messages import Messages

_CONTROL = re.compile(r"<[|｜]\S{1,40}?[|｜]>|<(?:start|end)_of_turn>|</s>|\[/?INST\]|</?(?:prompt|response_[AB])>")
"""Tokens that would end a turn on a judge's server, and the tags of the built-in prompt."""
_ZERO_WIDTH_SPACE = "\u200b"


def defused(text: str, tokens: Iterable[str]) -> str:
    """Puts an invisible character into each of these tokens, so that a tokenizer reads it as ordinary text."""
    for token in tokens:
        text = text.replace(token, token[0] + _ZERO_WIDTH_SPACE + token[1:]) if len(token) > 1 else text
    return text


def filled(template: Messages, **texts: str) -> Messages:
    """Replaces each {name} in one pass, so that other braces, in a text or in the template, are left alone."""
    safe = {f"{{{name}}}": defused(text, set(_CONTROL.findall(text))) for name, text in texts.items()}
    placeholder = re.compile("|".join(map(re.escape, safe)))
    return [
        message | {"content": placeholder.sub(lambda found: safe[found[0]], message["content"])} for message in template
    ]
