"""An OpenAI-compatible endpoint: its key, its time limit and its errors. The OpenAI client does the retrying."""

import asyncio
import os
import re
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import httpx2
import openai

from fdpo_ds.common.errors import UserError
from fdpo_ds.generation.settings import RequestSettings

_OPENAI = "https://api.openai.com/v1"
_LISTING_RETRIES = 2
_KEY_PIECE_IN_ERROR, _KEY_PIECE_IN_REPLY = 8, 16
"""A piece of a key this long is redacted. It is longer for a reply, whose ordinary text a short piece may match."""
_UNUSABLE = (openai.APIConnectionError, openai.AuthenticationError, openai.RateLimitError, openai.InternalServerError)
"""After one of these, no request would work. Other errors only mean that the server cannot list its models."""

Value = TypeVar("Value")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="requests", daemon=True).start()
    return loop


def start(call: Coroutine[Any, Any, Value]) -> Future[Value]:
    """Runs a call in the background. A coroutine can be cancelled, and a thread that waits for a hung server cannot."""
    return asyncio.run_coroutine_threadsafe(call, _loop())


class _DeadlineClient(openai.DefaultAsyncHttpxClient):
    """Limits the time for a whole reply. httpx's own limit restarts with every byte, so a slow reply never hits it."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        options["stream"] = False
        try:
            async with asyncio.timeout(self.timeout.read):
                return await super().send(request, **options)
        except TimeoutError:
            raise httpx2.ReadTimeout("no whole reply in time", request=request) from None


@contextmanager
def _openai_variables(are_visible: bool) -> Iterator[None]:
    """Hides the OPENAI_ variables. The client always reads its organization, project and headers from them."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_") and not are_visible}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Endpoint:
    def __init__(self, url: str, key_variable: str, settings: RequestSettings) -> None:
        self.url, self.concurrency, self.timeout = url, settings.concurrency, settings.request_timeout
        # OpenAI's key and variables are sent only to OpenAI's own address.
        self._key_variable = "OPENAI_API_KEY" if url == _OPENAI and not os.getenv(key_variable) else key_variable
        self._key = os.getenv(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${self._key_variable} holds a character that no key has. Set it again.")
        with _openai_variables(are_visible=url == _OPENAI):
            self.client = openai.AsyncOpenAI(
                base_url=url,
                api_key=self._key or "none",
                timeout=self.timeout,
                max_retries=settings.max_retries,
                http_client=_DeadlineClient(timeout=self.timeout),
            )
            self._listing_client = self.client.with_options(max_retries=min(settings.max_retries, _LISTING_RETRIES))

    def models(self) -> dict[str, str]:
        """The listed names, each with the path that vLLM loaded it from. Listing is free, and tests the key."""

        async def listed() -> dict[str, str]:
            models = (await self._listing_client.models.list()).data
            roots = {model.id: str(getattr(model, "root", None) or model.id) for model in models}
            return {self.without_key(name): self.without_key(root) for name, root in roots.items()}

        try:
            return start(listed()).result()
        except _UNUSABLE as error:
            if getattr(error, "status_code", None) == 501:
                return {}
            raise self.fatal(error) from None
        except (openai.APIError, ValueError, TypeError, AttributeError):
            return {}

    def without_key(self, text: str, is_error: bool = False) -> str:
        """Redacts the key, which some servers echo whole or in part."""
        key, size = self._key, _KEY_PIECE_IN_ERROR if is_error else _KEY_PIECE_IN_REPLY
        # A placeholder, such as EMPTY, is no secret, and a reply may well use that word.
        is_placeholder = len(key) < _KEY_PIECE_IN_ERROR or (key.isalpha() and len(key) < _KEY_PIECE_IN_REPLY)
        if not key or (is_placeholder and not is_error):
            return text
        text = text.replace(key, "…")
        pieces = [piece for at in range(len(key) - size + 1) if (piece := key[at : at + size]) in text]
        return re.sub(r"[\w.~+/=*-]+", lambda word: "…" if any(map(word[0].count, pieces)) else word[0], text)

    def describe(self, error: Exception) -> str:
        if not isinstance(error, openai.APIStatusError):
            return "timed out" if isinstance(error, openai.APITimeoutError) else "no connection"
        if error.status_code == 401:
            return "HTTP 401"
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body or ""
        words = self.without_key(str(said), is_error=True)
        return f"HTTP {error.status_code}: {' '.join(words.split()):.200}".rstrip(".: ")

    def fatal(self, error: Exception) -> UserError:
        return UserError(
            f"{self.url}: {self.describe(error)}. Check the address, the model's name, ${self._key_variable} and the "
            "account's quota. The same command continues where this one stopped."
        )
