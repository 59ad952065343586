"""From a comparison to the text that the model reads: the prompt as at inference, and two ways to continue it."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from fdpo_ds.data.columns import Unusable
from fdpo_ds.data.dates import FIXED_DATE, at_date, prints_date
from fdpo_ds.data.layouts import Comparison
from fdpo_ds.data.messages import Messages, turn
from fdpo_ds.errors import UserError, first_line

MOST_CHARACTERS = 10_000_000
_PROBE = "fdpo0probe"
_OPEN_TAG = re.compile(r"(<\w+>)\s*\Z")


@dataclass(frozen=True)
class Texts:
    """Each response continues the prompt, and ends with one terminator."""

    prompt: str
    chosen: str
    rejected: str
    is_chat: bool
    undated_prompt: str = ""
    """The prompt as it reads on a fixed date, by which it is known in every split and on every day."""


class Renderer:
    def __init__(self, tokenizer: Any, day: date | None = None) -> None:
        self.day = (day or FIXED_DATE) if prints_date(tokenizer) else None
        """The date that the template prints, if it prints one."""
        self._tokenizer = tokenizer
        self._end_token = tokenizer.eos_token

    def render(self, comparison: Comparison) -> Texts:
        responses = comparison.chosen, comparison.rejected
        if isinstance(comparison.prompt, str):
            prompt, sides = comparison.prompt, [self._plain_response(response) for response in responses]
        else:
            prompt = self.prompt(comparison.prompt, comparison.template_arguments)
            sides = [self._continuation(prompt, comparison, response) for response in responses]
        whole = "".join([prompt, *sides])
        if len(whole) > MOST_CHARACTERS:
            raise UserError(f"the pair has over {MOST_CHARACTERS:,} characters. Shorten it, or remove the row.")
        try:
            whole.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"the text holds half a character, {whole[error.start]!r}. Repair it, or remove the row."
            ) from None
        is_chat, undated = not isinstance(comparison.prompt, str), prompt
        if is_chat and self.day:
            undated = self._undated._apply(comparison.prompt, comparison.template_arguments, is_prompt=True)
        return Texts(prompt, sides[0], sides[1], is_chat, undated)

    @cached_property
    def _undated(self) -> "Renderer":
        return Renderer(self._tokenizer, FIXED_DATE)

    def _plain_response(self, text: str) -> str:
        body, terminator = self._without_terminator(text)
        if not (terminator or self._end_token):
            raise UserError("plain text needs an end token, and the tokenizer has none. Set its eos_token.")
        return body + (terminator or self._end_token)

    def _without_terminator(self, text: str) -> tuple[str, str | None]:
        """The text, and the terminator that it already ended with."""
        own = None
        while found := next((end for end in self.terminators if text.rstrip().endswith(end)), None):
            text, own = text.rstrip().removesuffix(found), found
        if any(end in text for end in self.terminators):
            raise Unusable("an end token inside a response")
        if own and not text.strip():
            raise Unusable("empty response")
        return text, own

    @cached_property
    def terminators(self) -> list[str]:
        try:
            of_template = self._first_special_token(self._template_ending)
        except UserError:
            of_template = None
        return [token for token in (self._end_token, of_template) if token]

    def _first_special_token(self, text: str) -> str | None:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        return min((token for token in tokens if token.strip() and token in text), key=text.index, default=None)

    @cached_property
    def _template_ending(self) -> str:
        """What the template writes after the last response."""
        return self._apply([turn("user", "?"), turn("assistant", _PROBE)], {}).rpartition(_PROBE)[2]

    @cached_property
    def _ending(self) -> str:
        """That, with exactly one terminator. White space after it stays, as it does in TRL."""
        terminator = self._first_special_token(self._template_ending)
        if terminator is None:
            return self._template_ending + (self._end_token or "")
        before, _, after = self._template_ending.partition(terminator)
        return before + terminator + ("" if after.strip() else after)

    def _apply(self, messages: Messages, arguments: dict[str, Any], is_prompt: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "this layout needs a chat template, and the model has none. Give --chat_template_path, or make the "
                "prompt plain text with --prompt_columns."
            )
        try:
            if self.day:
                template = self._tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
                arguments = arguments | {"chat_template": at_date(template, self.day)}
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=is_prompt, **arguments
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"the model's chat template refuses these messages: {first_line(error)}") from None

    def prompt(self, messages: Messages, arguments: dict[str, Any]) -> str:
        """Templates drop without a word what they have no place for, which shows when changing it changes nothing."""
        prompt = self._apply(messages, arguments, is_prompt=True)
        way_out = "Choose another with --chat_template_path, or take that out of the data."
        if "tools" in arguments and prompt == self._apply(messages, arguments | {"tools": None}, is_prompt=True):
            raise UserError(f"the model's chat template has no place for tools. {way_out}")
        for index, message in enumerate(messages):
            if "tool_calls" in message or message["content"].strip() not in prompt:
                other = turn(message["role"], message["content"] if "tool_calls" in message else _PROBE)
                if prompt == self._apply([*messages[:index], other, *messages[index + 1 :]], arguments, is_prompt=True):
                    what = "tool calls" if "tool_calls" in message else f"a {message['role']} message"
                    raise UserError(f"the model's chat template has no place for {what}. {way_out}")
        return prompt

    def _continuation(self, prompt: str, comparison: Comparison, response: dict[str, Any]) -> str:
        history, arguments = comparison.prompt, comparison.template_arguments
        content, _ = self._without_terminator(response["content"])
        whole = self._apply([*history, response | {"content": content}], arguments)
        extras = [name for name in ("tool_calls", "reasoning_content", "thinking") if response.get(name)]
        if extras and whole == self._apply([*history, turn("assistant", content)], arguments):
            raise UserError(
                f"the model's chat template has no place for {extras[0]}. Choose another with --chat_template_path."
            )
        text = whole[len(prompt) :] if whole.startswith(prompt) else self._after_header(prompt, whole, comparison)
        if text is not None and "".join(content.split()) in "".join(text.split()):
            ending = self._template_ending
            return text.removesuffix(ending) + self._ending if text.endswith(ending) else text
        if extras:
            raise UserError(f"the model's chat template does not write {extras[0]} as a continuation of its prompt.")
        # The template opens a thinking block that it omits later, or strips the response's own.
        if (opened := _OPEN_TAG.search(prompt)) and content.lstrip().startswith(opened[1]):
            content = content.lstrip().removeprefix(opened[1]).removeprefix(prompt[opened.end(1) :])
        return content + self._ending

    def _after_header(self, prompt: str, whole: str, comparison: Comparison) -> str | None:
        """For templates that rewrite earlier turns once a response follows: what comes after the reply's header."""
        closed = self._apply(comparison.prompt, comparison.template_arguments)
        header = prompt[len(commonprefix([prompt, closed])) :]  # noqa: RUF071
        pieces = whole.split(header, prompt.count(header)) if header else []
        return pieces[-1] if len(pieces) > max(prompt.count(header), 1) else None
