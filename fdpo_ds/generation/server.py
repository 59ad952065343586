"""A model behind an OpenAI-compatible endpoint. Optional fields that the server refuses are left out of requests."""

import json
import re
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import openai

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import hash_values
from fdpo_ds.data.messages import turn
from fdpo_ds.generation.endpoint import Endpoint, start
from fdpo_ds.generation.replies import REFUSED, Reply, Request, Responder, Store, readable
from fdpo_ds.generation.thinking import with_thinking

_TOP_LOGPROBS = 5
_TRIES_IF_MALFORMED = 3
_MOST_FAILURES_IN_A_ROW = 8
_SECONDS_AFTER_CTRL_C = 1
_SIGNS_OF_CUT = ("length", "model_length", "max_tokens")
_SIGNS_OF_LIFE = (REFUSED, "HTTP 400", "HTTP 413", "HTTP 422")
"""Failures that concern one request, and show that the server is up."""
_SIGNS_OF_REFUSAL = {
    "logprobs": r"log_?probs",
    "temperature": r"temperature",
    "top_p": r"top_p",
    "seed": r"\bseed\b",
    "max_tokens": r"max_tokens",
    "token limit": r"max_\w*tokens|output limit",
}
"""The fields that a server may refuse, in the order in which they are dropped, and a pattern for each one's error."""
_NEUTRAL_SAMPLING = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,  # llama.cpp's name
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""A server fills in what a request leaves out from its own defaults, or from the model's generation_config.json."""
_NEUTRAL_CONFIG = {"do_sample": True, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
"""`transformers serve` refuses those fields, and takes them as a generation config."""
_DECODING_FIELDS = ("generation_config", "stop_token_ids", "skip_special_tokens")
_OPTIONAL_FOR_A_POLICY = ("seed", "max_tokens", *_NEUTRAL_SAMPLING, *_DECODING_FIELDS)


class ServedModel(Responder):
    """Used as it is for a judge, which can do without any field. The result's judge_mode names those it dropped."""

    _optional_fields: ClassVar[dict[str, str]] = _SIGNS_OF_REFUSAL

    def __init__(self, endpoint: Endpoint, name: str, weights: Any, stores: Path) -> None:
        """`weights` is whatever identifies the model behind `name`, and goes into the store's key."""
        self.name, self.identity = name, hash_values(endpoint.url, name, weights)
        self.store = Store(stores / self.identity)
        self._endpoint = endpoint
        self._refused: frozenset[str] = frozenset()
        # The first request goes alone, to find out what the service accepts.
        self._most_in_flight = 1

    def _respond(self, requests: list[Request]) -> Generator[tuple[Request, Reply], None, None]:
        running: dict[Future[Reply], Request] = {}
        waiting, failures, patience = iter(requests), 0, self._endpoint.timeout
        try:
            while True:
                new = islice(waiting, self._most_in_flight - len(running))
                running |= {start(self._reply(request)): request for request in new}
                if not running:
                    return
                for call in wait(running, return_when=FIRST_COMPLETED).done:
                    request, reply = running.pop(call), call.result()
                    failures = failures + 1 if reply.failure and not reply.failure.startswith(_SIGNS_OF_LIFE) else 0
                    if failures >= _MOST_FAILURES_IN_A_ROW:
                        raise UserError(
                            f"{self._endpoint.url} failed {failures} requests in a row ({reply.failure}). Check the "
                            "server, or lower --concurrency. The same command continues where this one stopped."
                        )
                    yield request, reply
                self._most_in_flight = self._endpoint.concurrency
        except KeyboardInterrupt:
            patience = _SECONDS_AFTER_CTRL_C
            raise
        finally:
            try:
                # Calls in flight are paid for, so they get some time to end and be stored.
                wait(running, patience)
            finally:
                for call in running:
                    call.cancel()

    async def _reply(self, request: Request) -> Reply:
        refused, malformed = self._refused, 0
        while malformed < _TRIES_IF_MALFORMED:
            try:
                reply = await self._send(request, refused)
            except openai.APIStatusError as error:
                if (field := self._refused_field(error, request, refused)) == "token limit":
                    # The server refuses so low a limit. That counts as being cut off, so a higher one is tried.
                    return Reply(is_cut=True)
                if field:
                    refused |= {field}
                    continue
                if error.status_code in (401, 402, 403, 404) or error.code == "insufficient_quota":
                    raise self._endpoint.fatal(error) from None
                return Reply(failure=self._endpoint.describe(error))
            except openai.APIConnectionError as error:
                return Reply(failure=self._endpoint.describe(error))
            except (openai.APIError, ValueError, TypeError, AttributeError, LookupError):
                malformed += 1
                continue
            # Only a request that went through shows what was refused: an error may name a field for other reasons.
            self._refused = refused
            self.store.add(request, reply)
            return reply
        return Reply(failure="malformed reply")

    def _refused_field(self, error: openai.APIStatusError, request: Request, refused: frozenset[str]) -> str | None:
        said = f"{error.param} {error.body}"
        if error.status_code not in (400, 403, 422, 500, 501) or re.search("context", said, re.I):
            return None
        sent = {*self._fields(request, refused), *["token limit"] * (not request.is_open_ended)}
        signs = self._optional_fields.items()
        return next((field for field, sign in signs if field in sent and re.search(sign, said, re.I)), None)

    def _fields(self, request: Request, refused: frozenset[str]) -> dict[str, Any]:
        fields: dict[str, Any] = {"temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
        fields["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = request.max_tokens
        if request.labels and "logprobs" not in refused:
            fields |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        return {name: value for name, value in fields.items() if name not in refused and value is not None}

    async def _send(self, request: Request, refused: frozenset[str]) -> Reply:
        # The client does not validate replies, so its types promise nothing.
        client: Any = self._endpoint.client
        prompt, without_key = request.prompt, self._endpoint.without_key
        body = {"model": self.name, "extra_body": self._fields(request, refused)}
        top_logps: dict[str, float] = {}
        if isinstance(prompt[0], dict):
            choice = (await client.chat.completions.create(messages=prompt, **body)).choices[0]
            # Gemini sends no message if the limit was spent on thinking.
            message = {} if _is_cut(choice) and not choice.message else choice.message.to_dict(warnings=False)
            text, is_refusal = _text_of(message), bool(message.get("refusal"))
            for token in choice.logprobs.content[0].top_logprobs if choice.logprobs and choice.logprobs.content else ():
                top_logps.setdefault(without_key(token.token), float(token.logprob))
        else:
            choice = (await client.completions.create(prompt=prompt, **body)).choices[0]
            text, is_refusal = choice.text, False
        if not isinstance(text, str) or choice.finish_reason in ("abort", "error"):
            raise ValueError("not a whole reply")
        failure = REFUSED if is_refusal or choice.finish_reason == "content_filter" else None
        left_out = sorted({*refused, *["token limit"] * (request.max_tokens is None)})
        return Reply(without_key(text), _is_cut(choice), top_logps, left_out, failure)


class ServedPolicy(ServedModel):
    """An evaluated model, which must sample as it would in process. It never drops temperature or top_p."""

    _optional_fields: ClassVar[dict[str, str]] = {name: rf"\b{name}\b" for name in _OPTIONAL_FOR_A_POLICY}

    def __init__(self, endpoint: Endpoint, name: str, weights: str, stores: Path, fields: dict[str, Any]) -> None:
        """`fields` go with every request."""
        self._own_fields = _NEUTRAL_SAMPLING | fields
        super().__init__(endpoint, name, [weights, self._own_fields], stores)

    def _fields(self, request: Request, refused: frozenset[str]) -> dict[str, Any]:
        own = self._own_fields | ({"generation_config": json.dumps(_NEUTRAL_CONFIG)} if "top_k" in refused else {})
        return super()._fields(request, refused) | {name: value for name, value in own.items() if name not in refused}


def sampling_left_to_server(replies: list[Reply]) -> set[str]:
    """The neutral sampling values that the server took neither as fields nor in a generation config."""
    refused = {field for reply in replies for field in reply.refused_fields}
    took_config = "top_k" in refused and "generation_config" not in refused
    return refused & _NEUTRAL_SAMPLING.keys() - ({*_NEUTRAL_CONFIG, "repeat_penalty"} if took_config else set())


def _is_cut(choice: Any) -> bool:
    return str(choice.finish_reason).lower() in _SIGNS_OF_CUT


def _text_of(message: dict[str, Any]) -> str:
    """The whole reply as one text, including the thinking and the tool calls that the server has parsed out."""
    thought, content = message.get("reasoning_content") or message.get("reasoning") or "", message.get("content") or ""
    if isinstance(content, list):
        # Mistral's reasoning models reply in parts, and their thinking is in parts again.
        thought += "".join(piece.get("text", "") for part in content for piece in part.get("thinking", ()))
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return with_thinking(thought, readable(turn("assistant", content) | {"tool_calls": message.get("tool_calls")}))
