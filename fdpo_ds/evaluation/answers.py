"""Models' answers, made once for the same weights, prompt and sampling."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError
from fdpo_ds.evaluation.replies import Prompt, Reply, Request, Responder
from fdpo_ds.evaluation.settings import EvalSettings
from fdpo_ds.evaluation.subjects import Subject
from fdpo_ds.storage import hash_files, hash_values

log = logging.getLogger(__name__)

_PAPER_TEMPERATURE = 0.7


class Answerer:
    def __init__(self, settings: EvalSettings, subjects: list[Subject], output_dir: Path) -> None:
        self._settings, self._served = settings, {}
        # The weights behind a served name can change unseen, so its answers only last until the command has succeeded.
        self._journal = output_dir / ".served"
        if not (settings.server_url and subjects):
            return
        from fdpo_ds.evaluation.server import Endpoint

        self._endpoint = Endpoint(settings.server_url, "SERVER_API_KEY", settings)
        self._listed = self._endpoint.models()
        if settings.served_model_name and len(subjects) > 1:
            raise UserError(f"--served_model_name names one model, and there are {len(subjects)}. Choose by --epochs.")
        self._served = {subjects[0].location: settings.served_model_name} if settings.served_model_name else {}
        # Some servers answer to any name, with whatever they have loaded.
        for subject in subjects:
            if not self.served_name(subject):
                listed = ", ".join(self._listed) or "nothing"
                raise UserError(
                    f"{settings.server_url} lists {listed:.300}, and not {subject.location}. "
                    "Serve it under that name, or give --served_model_name."
                )

    def served_name(self, subject: Subject) -> str | None:
        if not self._settings.server_url:
            return None
        own = {Path(subject.location).resolve()}
        if subject.run and subject.step == subject.record["facts"]["total_steps"]:
            own.add(subject.run / "final")
        listed = (name for name, root in self._listed.items() if own & {Path(name).resolve(), Path(root).resolve()})
        return self._served.get(subject.location) or next(listed, None)

    def protocol(self, max_new_tokens: int, temperature: Any = _PAPER_TEMPERATURE) -> dict[str, Any]:
        """The sampling settings, given a benchmark's defaults."""
        settings = self._settings
        return {
            "temperature": temperature if settings.temperature is None else settings.temperature,
            "top_p": settings.top_p,
            "max_new_tokens": settings.max_new_tokens or max_new_tokens,
            "seed": settings.seed,
            "generator": "a server" if settings.server_url else f"in process, dtype {settings.dtype}",
        }

    def answer(
        self, subject: Subject, prompts: Sequence[Prompt], temperatures: Sequence[float], max_new_tokens: int
    ) -> list[Reply]:
        responder, settings = self._responder(subject), self._settings
        # With the same random numbers, two close models would write the same words, and tie far more than they should.
        seeds = [int(hash_values(settings.seed, responder.identity, prompt)[:7], 16) for prompt in prompts]
        requests = [
            Request(prompt, max_new_tokens, temperature, settings.top_p, seed if temperature else None)
            for prompt, temperature, seed in zip(prompts, temperatures, seeds, strict=True)
        ]
        count = len(responder.missing(requests))
        log.info("%s: %s of %s answers to generate.", subject.name, f"{count:,}", f"{len(requests):,}")
        replies = dict(responder.ask(requests, "Generating"))
        if failures := [reply.failure for reply in replies.values() if reply.failure]:
            raise UserError(
                f"{subject.name} gave no answer to {len(failures):,} prompts: {failures[0]}. "
                "Once that is mended, the same command continues."
            )
        return [replies[position] for position in range(len(requests))]

    def forget_served(self) -> None:
        shutil.rmtree(self._journal, ignore_errors=True)

    def _responder(self, subject: Subject) -> Responder:
        stores = self._settings.cache_dir / "answers"
        if name := self.served_name(subject):
            from fdpo_ds.evaluation.server import ServedModel

            # A run's models are never overwritten, so one that the server lists by its path has known weights.
            is_known = subject.run and subject.location not in self._served
            weights = hash_files(sorted(Path(subject.location).glob("*.*"))) if is_known else subject.location
            return ServedModel(self._endpoint, name, weights, stores if is_known else self._journal, is_judge=False)
        from fdpo_ds.evaluation.local import LocalModel

        return LocalModel(subject.files, subject.tokenizer, subject.name, stores, self._settings)
