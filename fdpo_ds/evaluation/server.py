"""A model behind an OpenAI-compatible endpoint. The official client retries, and honours Retry-After."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import openai

from fdpo_ds.errors import UserError
from fdpo_ds.evaluation.replies import Reply, Request, Responder, Store
from fdpo_ds.evaluation.settings import JudgeSettings
from fdpo_ds.storage import hash_values

_OPENAI = "https://api.openai.com/v1"
_TOP_LOGPROBS = 5
_TRIES_IF_MALFORMED = 3
_MOST_FAILURES_IN_A_ROW = 8
_BAD_REQUESTS = ("HTTP 400", "HTTP 413", "HTTP 422")
_SIGNS_OF_REFUSAL = {
    "logprobs": r"log_?probs",
    "temperature": r"temperature",
    "top_p": r"top_p",
    "seed": r"\bseed\b",
    "max_tokens": r"max_tokens",
    "token limit": r"max_\w*tokens|output limit",
}
"""What a service may refuse, in the order in which it is given up, and how its error says so."""
_HARMLESS_REFUSALS = frozenset({"seed", "max_tokens"})
"""These change no distribution: max_tokens only takes its newer name."""


class Endpoint:
    def __init__(self, url: str, key_variable: str, settings: JudgeSettings) -> None:
        self.url, self.concurrency = url, settings.concurrency
        # OpenAI's key goes to OpenAI alone, whatever else the address names.
        self._key_variable = "OPENAI_API_KEY" if url == _OPENAI and not os.getenv(key_variable) else key_variable
        self._key = os.getenv(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${self._key_variable} holds a character that no key has. Set it again.")
        self.client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=settings.request_timeout,
            max_retries=settings.max_retries,
        )

    def models(self) -> dict[str, str]:
        """The listed names, each with the path that vLLM loaded it from. Listing is free, and tests the key."""
        try:
            listing = self.client.with_options(max_retries=2).models.list()
            return {model.id: str(getattr(model, "root", None) or model.id) for model in listing.data}
        except (
            openai.APIConnectionError,
            openai.AuthenticationError,
            openai.RateLimitError,
            openai.InternalServerError,
        ) as error:
            if getattr(error, "status_code", None) == 501:
                return {}
            raise self.fatal(error) from None
        except (openai.APIError, ValueError, TypeError, AttributeError):
            return {}

    def describe(self, error: Exception) -> str:
        """Some servers repeat the key in their error, whole or in part."""
        if not isinstance(error, openai.APIStatusError):
            return "timed out" if isinstance(error, openai.APITimeoutError) else "no connection"
        if error.status_code == 401:
            return "HTTP 401"
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body or ""
        words = str(said).replace(self._key, "…") if self._key else str(said)
        return f"HTTP {error.status_code}: {' '.join(words.split()):.200}".rstrip(".: ")

    def fatal(self, error: Exception) -> UserError:
        return UserError(
            f"{self.url}: {self.describe(error)}. Check the address, the model's name, ${self._key_variable} and the "
            "account's quota. The same command continues where this one stopped."
        )


class ServedModel(Responder):
    def __init__(self, endpoint: Endpoint, name: str, weights: str, stores: Path, is_judge: bool) -> None:
        """`weights` is all that is known of what the name stands for."""
        self.name, self.identity = name, hash_values(endpoint.url, name, weights)
        self.store = Store(stores / self.identity)
        self._endpoint = endpoint
        # An answer at another temperature is a wrong answer, while a judge's mode is named in the result.
        self._negotiable = set(_SIGNS_OF_REFUSAL) if is_judge else _HARMLESS_REFUSALS
        self._refused: frozenset[str] = frozenset()

    def _respond(self, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
        pool, failures = ThreadPoolExecutor(self._endpoint.concurrency), 0
        try:
            # The first goes alone, to find out what the service accepts.
            for wave in (requests[:1], requests[1:]):
                futures = {pool.submit(self._reply, request): request for request in wave}
                for future in as_completed(futures):
                    request, reply = futures[future], future.result()
                    is_alive = request.key in self.store.replies or str(reply.failure).startswith(_BAD_REQUESTS)
                    failures = 0 if is_alive else failures + 1
                    if failures >= _MOST_FAILURES_IN_A_ROW:
                        raise UserError(
                            f"{self._endpoint.url} failed {failures} requests in a row ({reply.failure}). Check the "
                            "server, or lower --concurrency. The same command continues where this one stopped."
                        )
                    yield request, reply
        finally:
            # Calls in flight are paid for, so they end and are stored.
            pool.shutdown(cancel_futures=True)

    def _reply(self, request: Request) -> Reply:
        refused, malformed = self._refused, 0
        while malformed < _TRIES_IF_MALFORMED:
            try:
                reply = self._send(request, refused)
            except openai.APIStatusError as error:
                if field := self._refused_field(error, request, refused):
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
            is_unreadable = reply.text.strip() not in request.labels and (not reply.top_logps or "<think" in reply.text)
            if request.labels and reply.is_cut and is_unreadable and "token limit" not in refused:
                # Its one token went on thinking or on formatting.
                refused |= {"token limit"}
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
        unsent = {"logprobs"} if not request.labels else set()
        candidates = [field for field in _SIGNS_OF_REFUSAL if field in self._negotiable - refused - unsent]
        return next((field for field in candidates if re.search(_SIGNS_OF_REFUSAL[field], said, re.I)), None)

    def _send(self, request: Request, refused: frozenset[str]) -> Reply:
        fields: dict[str, Any] = {"temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
        fields = {name: value for name, value in fields.items() if name not in refused and value is not None}
        if "token limit" not in refused:
            fields["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = request.max_tokens
        if request.labels and "logprobs" not in refused:
            fields |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        # The client does not validate replies, so its types promise nothing.
        client: Any = self._endpoint.client
        prompt = request.prompt
        top_logps: dict[str, float] = {}
        if isinstance(prompt[0], dict):
            choice = client.chat.completions.create(model=self.name, messages=prompt, **fields).choices[0]
            text, is_refusal = choice.message.content or "", bool(choice.message.refusal)
            for token in choice.logprobs.content[0].top_logprobs if choice.logprobs and choice.logprobs.content else ():
                top_logps.setdefault(token.token, float(token.logprob))
        else:
            choice = client.completions.create(model=self.name, prompt=prompt, **fields).choices[0]
            text, is_refusal = choice.text, False
        if not isinstance(text, str) or choice.finish_reason in ("abort", "error"):
            raise ValueError("not a whole reply")
        failure = "refused" if is_refusal or choice.finish_reason == "content_filter" else None
        return Reply(text, choice.finish_reason == "length", top_logps, sorted(refused), failure)
