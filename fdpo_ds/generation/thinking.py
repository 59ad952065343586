"""Separates a model's thinking from its answer, in the markup of each model family."""

import re
from collections.abc import Iterable

_MARKUP = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE Deep, Gemini's API
    "◁think▷": "◁/think▷",  # Kimi-VL
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",  # gpt-oss
    "to=self<|message|>": "<|eom|><|start|>assistant",  # Muse
    "<|content_thinking|>": "<|end_message|><|message_model|>",  # Inkling
}
"""What opens a thought, and what closes it."""
_ANSWER_HEADERS = ("<|channel|>final<|message|>", "to=user<|message|>", "<|content_text|>")
_OPENER = re.compile(rf"\s*({'|'.join(map(re.escape, _MARKUP))})")
_ANY_MARKUP = re.compile("|".join(map(re.escape, [*_MARKUP, *_MARKUP.values()])))


def without_thinking(text: str, is_in_thought: bool | None = None) -> str:
    """The answer, or "" if the thinking never ends. `is_in_thought` says if the prompt opened a thought, if known."""
    start = 0 if is_in_thought is False else _end_of_unopened_thought(text)
    if is_in_thought and not start:
        return ""
    while opened := _OPENER.match(text, start):
        closer = _MARKUP[opened[1]]
        if (end := text.find(closer, opened.end())) < 0:
            return ""
        start = end + len(closer)
    said = text[start:].strip()
    return next((said.removeprefix(header).strip() for header in _ANSWER_HEADERS if said.startswith(header)), said)


def _end_of_unopened_thought(text: str) -> int:
    first = _ANY_MARKUP.search(text)
    return first.end() if first and first[0] not in _MARKUP else 0


def has_thinking(text: str) -> bool:
    return bool(_OPENER.match(text) or _end_of_unopened_thought(text))


def with_thinking(thought: str, said: str) -> str:
    """Joins the thinking and the answer, for a server that returns them separately."""
    return f"<think>{thought.replace('</think>', '')}</think>{said}" if thought else said


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(_MARKUP))


def start_in_thought(replies: Iterable[str]) -> bool:
    """Whether a server's chat template opens a thought. If it does, most replies close one that they never opened."""
    signs = [bool(_end_of_unopened_thought(text)) for text in replies]
    return 2 * sum(signs) > len(signs)


def may_open_thought(first_token: str) -> bool:
    return any(opener.startswith(first_token.strip()) for opener in _MARKUP)


def markup_tokens(special: Iterable[str]) -> set[str]:
    """Those of a tokenizer's special tokens that must be decoded, or its thinking would pass for its answer."""
    special = {token for token in special if token.strip()}
    own = [opener + closer for opener, closer in _MARKUP.items() if any(token in opener for token in special)]
    return {token for token in special if any(token in markup for markup in own)}
