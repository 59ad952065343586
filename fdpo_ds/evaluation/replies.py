"""What any model is asked, what it replies, and the store that keeps a reply from being made twice."""

import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from fdpo_ds.data.messages import Messages
from fdpo_ds.storage import hash_values

STORE_VERSION = 1

Prompt = Messages | str | list[int]


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    seed: int | None = None
    labels: tuple[str, ...] = ()
    """If the reply is to be one of these tokens, their log-probs are wanted."""

    @cached_property
    def key(self) -> str:
        return hash_values(self.prompt, self.max_tokens, float(self.temperature), self.top_p, self.seed, self.labels)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    is_cut: bool = False
    top_logps: dict[str, float] = field(default_factory=dict)
    """Of the first token."""
    refused_fields: list[str] = field(default_factory=list)
    """What had to be left out of the request."""
    failure: str | None = None
    created: float = field(default_factory=time.time)


class Store:
    """Lines are only appended, and each process has a file of its own, so jobs can share it on any filesystem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / f"v{STORE_VERSION}"
        self.replies: dict[str, Reply] = {}
        self._file, self._lock = self.folder / f"{time.time_ns()}-{os.urandom(4).hex()}.jsonl", threading.Lock()
        for file in sorted(self.folder.glob("*.jsonl")):
            for line in file.read_bytes().splitlines():
                # A killed process can leave half a line.
                with suppress(ValueError, TypeError):
                    key, fields = json.loads(line)
                    self.replies.setdefault(key, Reply(**fields))

    def add(self, request: Request, reply: Reply) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock, self._file.open("a") as stream:
            stream.write(json.dumps([request.key, asdict(reply)]) + "\n")
            self.replies[request.key] = reply


class Responder(ABC):
    """A model in this process or on a server. Answers and judgments both come from one."""

    name: str
    identity: str
    """Changes whenever the same request could get its reply from another distribution."""
    store: Store

    def missing(self, requests: Sequence[Request]) -> list[Request]:
        return list({request.key: request for request in requests if request.key not in self.store.replies}.values())

    def ask(self, requests: Sequence[Request], title: str) -> Generator[tuple[int, Reply], None, None]:
        """Each request's position and reply: first those in the store, then the others as they come."""
        missing = self.missing(requests)
        waiting: dict[str, list[int]] = {request.key: [] for request in missing}
        for position, request in enumerate(requests):
            if request.key in waiting:
                waiting[request.key].append(position)
            else:
                yield position, self.store.replies[request.key]
        if missing:
            for request, reply in tqdm(self._respond(missing), title, len(missing), leave=False, unit=" replies"):
                yield from ((position, reply) for position in waiting[request.key])

    @abstractmethod
    def _respond(self, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
        """In any order. It stores every reply that asking again would not improve."""
