"""From comparisons to token ids: one prompt for both sides, and every character of each response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from jinja2 import TemplateError

from fdpo_ds.data.layouts import Comparison, Messages
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import hash_values

Ids = list[int]
_TAIL_CHARACTERS = 32
_OVERLAP_TOKENS = 2


@dataclass(frozen=True)
class Texts:
    """A comparison as the model reads it: each response continues the prompt."""

    prompt: str
    chosen: str
    rejected: str
    is_chat: bool


class PairTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UserError(f"{tokenizer.name_or_path} has no fast tokenizer. Add a tokenizer.json to the model.")
        self._tokenizer = tokenizer
        # A copy, because a tokenizer can be saved with padding or truncation switched on.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        start = tokenizer.bos_token_id
        self._start = [start] if start is not None and tokenizer("a").input_ids[:1] == [start] else []

    def fingerprint(self) -> str:
        tokenizer = self._tokenizer
        return hash_values(self._backend.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map, self._start)

    def render(self, comparison: Comparison) -> Texts:
        if isinstance(comparison.prompt, str):
            if self._tokenizer.eos_token_id is None:
                raise UserError("plain text needs an end token, and the tokenizer has none. Set its eos_token.")
            return Texts(comparison.prompt, comparison.chosen, comparison.rejected, is_chat=False)
        prompt = self._apply_template(comparison.prompt, add_generation_prompt=True)
        chosen, rejected = (
            self._continuation(prompt, comparison.prompt, response)
            for response in (comparison.chosen, comparison.rejected)
        )
        return Texts(prompt, chosen, rejected, is_chat=True)

    def _apply_template(self, messages: Messages, **arguments: Any) -> str:
        if not self._tokenizer.chat_template:
            raise UserError("messages need a chat template, and the model has none. Use plain text or a chat model.")
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"the model's chat template refuses these messages: {first_line(error)}") from None

    def _continuation(self, prompt: str, history: Messages, response: Messages) -> str:
        whole = self._apply_template(history + response)
        if not whole.startswith(prompt):
            raise UserError("the chat template writes the prompt differently once a response follows it.")
        return whole[len(prompt) :]

    def encode(self, batch: Sequence[Texts]) -> list[tuple[Ids, Ids, Ids]]:
        """Tokenizes as if each response were joined to its prompt.

        Joining only the prompt's last words gives the same tokens in a third of the time. That is
        trusted where those words' tokens overlap the prompt's own; otherwise the whole text is joined.
        """
        tails = [_tail(texts.prompt) for texts in batch]
        ids = self._encode_all(
            [text for texts, tail in zip(batch, tails, strict=True) for text in (texts.prompt, *_joined(tail, texts))]
        )
        pairs = []
        for texts, tail in zip(batch, tails, strict=True):
            prompt = ids[texts.prompt]
            pair = _split(prompt, *(ids[text] for text in _joined(tail, texts)))
            if pair is None:
                whole = self._encode_all(_joined(texts.prompt, texts))
                pair = _split(prompt, *(whole[text] for text in _joined(texts.prompt, texts)))
            # A chat prompt stays whole, because that is what the model sees at inference.
            if pair is None or not pair[0] or (texts.is_chat and len(pair[0]) < len(prompt)):
                alone = self._encode_all([texts.chosen, texts.rejected])
                pair = prompt, alone[texts.chosen], alone[texts.rejected]
            pairs.append(pair if texts.is_chat else self._with_start_and_end(*pair))
        return pairs

    def _encode_all(self, texts: Sequence[str]) -> dict[str, Ids]:
        distinct = list(dict.fromkeys(texts))
        encodings = self._backend.encode_batch_fast(distinct, add_special_tokens=False)
        return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}

    def _with_start_and_end(self, prompt: Ids, chosen: Ids, rejected: Ids) -> tuple[Ids, Ids, Ids]:
        end = [self._tokenizer.eos_token_id]
        return (
            prompt if prompt[:1] == self._start else self._start + prompt,
            chosen if chosen[-1:] == end else chosen + end,
            rejected if rejected[-1:] == end else rejected + end,
        )


def _tail(prompt: str) -> str:
    """The prompt's last words, from a space."""
    return prompt[max(prompt.rfind(" ", 0, -_TAIL_CHARACTERS), 0) :]


def _joined(start: str, texts: Texts) -> tuple[str, str, str]:
    return start, start + texts.chosen, start + texts.rejected


def _split(prompt: Ids, tail: Ids, tail_and_chosen: Ids, tail_and_rejected: Ids) -> tuple[Ids, Ids, Ids] | None:
    """Ends the prompt before any token that merges with either response. None if the tail cannot be trusted."""
    shared = 0
    for alone, before_chosen, before_rejected in zip(tail, tail_and_chosen, tail_and_rejected, strict=False):
        if not alone == before_chosen == before_rejected:
            break
        shared += 1
    merged = len(tail) - shared
    overlap = merged + _OVERLAP_TOKENS
    if tail != prompt and (shared < _OVERLAP_TOKENS or tail[-overlap:] != prompt[-overlap:]):
        return None
    return prompt[: len(prompt) - merged], tail_and_chosen[shared:], tail_and_rejected[shared:]
