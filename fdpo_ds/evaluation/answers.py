"""Models' answers, made once for the same weights, prompt and sampling."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from fdpo_ds.data.rendering import Renderer
from fdpo_ds.data.run_dates import recorded_date
from fdpo_ds.errors import UserError
from fdpo_ds.evaluation.replies import Prompt, Reply, Request, Responder
from fdpo_ds.evaluation.settings import EvalSettings, TemplateSettings
from fdpo_ds.evaluation.subjects import Subject
from fdpo_ds.evaluation.thinking import has_thinking, markup_tokens, start_in_thought, without_thinking
from fdpo_ds.model.files import check_local_base
from fdpo_ds.storage import hash_files, hash_values

log = logging.getLogger(__name__)

_PAPER_TEMPERATURE = 0.7


class Answerer:
    def __init__(self, settings: EvalSettings, subjects: list[Subject], output_dir: Path) -> None:
        self._settings, self._served = settings, {}
        self._refused_sampling: set[str] = set()
        # The weights behind a served name can change unseen, so its answers only last until the command has succeeded.
        self._journal = output_dir / ".served"
        if not (settings.server_url and subjects):
            return
        from fdpo_ds.evaluation.endpoint import Endpoint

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

    def check(self, subject: Subject) -> None:
        if self.served_name(subject):
            check_local_base(Path(subject.location).expanduser())
        else:
            subject.files.check_weights()

    def protocol(self, max_new_tokens: int, temperature: Any = _PAPER_TEMPERATURE) -> dict[str, Any]:
        """The sampling settings, given a benchmark's defaults. What a server refuses is known once it has answered."""
        settings = self._settings
        protocol = {
            "temperature": temperature if settings.temperature is None else settings.temperature,
            "top_p": settings.top_p,
            "max_new_tokens": settings.max_new_tokens or max_new_tokens,
            "seed": settings.seed,
            "generator": "a server" if settings.server_url else f"in process, dtype {settings.dtype}",
        }
        protocol |= {"refused_sampling_fields": sorted(self._refused_sampling)} if settings.server_url else {}
        return protocol | settings.given_for(TemplateSettings)

    def answer(
        self, subject: Subject, prompts: Sequence[Prompt], temperatures: Sequence[float], max_new_tokens: int
    ) -> list[Reply]:
        """Each reply's text is the answer alone, without the thinking before it."""
        settings = self._settings
        responder, prompts = self._responder(subject, prompts)
        # With the same random numbers, two close models would write the same words, and tie far more than they should.
        seeds = [int(hash_values(settings.seed, responder.identity, prompt)[:7], 16) for prompt in prompts]
        requests = [
            Request(prompt, max_new_tokens, temperature, settings.top_p, seed if temperature else None)
            for prompt, temperature, seed in zip(prompts, temperatures, seeds, strict=True)
        ]
        missing = [request for request in requests if not responder.store.replies(request)]
        log.info("%s: %s of %s answers to generate.", subject.name, f"{len(missing):,}", f"{len(requests):,}")
        if failures := [reply.failure for _, reply in responder.ask(missing, "Generating") if reply.failure]:
            raise UserError(
                f"{subject.name} gave no answer to {len(failures):,} prompts: {failures[0]}. "
                "Once that is mended, the same command continues."
            )
        replies = [responder.store.replies(request)[0] for request in requests]
        inside: list[bool | None]
        if self.served_name(subject):
            self._note_refusals(replies)
            all_think = start_in_thought(reply.text for reply in replies if not reply.is_cut)
            inside = [all_think or None] * len(replies)
        else:
            inside = [responder.opens_thought(request) for request in requests]
        return _without_thinking(subject, replies, inside)

    def forget_served(self) -> None:
        shutil.rmtree(self._journal, ignore_errors=True)

    def _note_refusals(self, replies: list[Reply]) -> None:
        from fdpo_ds.evaluation.server import sampling_left_to_server

        if new := sampling_left_to_server(replies) - self._refused_sampling:
            log.warning("The server refuses %s. If it has such settings, turn them off there.", ", ".join(sorted(new)))
            self._refused_sampling |= new

    def _responder(self, subject: Subject, prompts: Sequence[Prompt]) -> tuple[Responder, Sequence[Prompt]]:
        """And the prompts, in the form in which it must get them."""
        stores, arguments, day = self._settings.cache_dir / "answers", {}, None
        # Token ids have been through the template already.
        if is_chat := any(isinstance(prompt[0], dict) for prompt in prompts):
            arguments, day = self._template_arguments(subject), recorded_date((subject.like or subject).record)
        if not (name := self.served_name(subject)):
            from fdpo_ds.evaluation.local import LocalModel

            settings = self._settings.with_defaults(**subject.scoring_settings)
            return LocalModel(subject.files, subject.tokenizer, subject.name, stores, settings, arguments, day), prompts
        from fdpo_ds.evaluation.server import ServedPolicy

        if is_chat and subject.has_own_template:
            # A server formats an adapter's prompts by its base's template.
            prompts, arguments = _as_ids(subject, prompts, arguments, day), {}
        fields: dict[str, Any] = {"chat_template_kwargs": arguments} if arguments else {}
        if any(isinstance(prompt[0], int) for prompt in prompts):
            fields |= _decoding_fields(subject.tokenizer)
        # A run's models are never overwritten, so one that the server lists by its path has known weights.
        is_known = subject.run and subject.location not in self._served
        weights = hash_files(sorted(Path(subject.location).glob("*.*"))) if is_known else subject.location
        return ServedPolicy(self._endpoint, name, weights, stores if is_known else self._journal, fields), prompts

    def _template_arguments(self, subject: Subject) -> dict[str, Any]:
        own = {"chat_template_kwargs": (subject.like or subject).run_settings.get("chat_template_kwargs") or {}}
        return (own | self._settings.given_for(TemplateSettings))["chat_template_kwargs"]


def _as_ids(subject: Subject, chats: Sequence[Any], arguments: dict[str, Any], day: date | None) -> list[Prompt]:
    from fdpo_ds.evaluation.local import chat_tokens

    renderer = Renderer(subject.tokenizer, day)
    return [chat_tokens(subject.tokenizer, renderer.prompt(chat, arguments)) for chat in chats]


def _decoding_fields(tokenizer: Any) -> dict[str, Any]:
    """What a server would have known from its own chat template, had it been given messages."""
    from fdpo_ds.evaluation.local import special_tokens

    fields = {"stop_token_ids": tokenizer.convert_tokens_to_ids(Renderer(tokenizer).terminators)}
    return fields | ({"skip_special_tokens": False} if markup_tokens(special_tokens(tokenizer)) else {})


def _without_thinking(subject: Subject, replies: list[Reply], inside: list[bool | None]) -> list[Reply]:
    answers, lost = [], 0
    for reply, is_in_thought in zip(replies, inside, strict=True):
        # A model that was trained to answer inside the open thought ends without closing it.
        start = None if is_in_thought and not reply.is_cut else is_in_thought
        answers.append(replace(reply, text=without_thinking(reply.text, start)))
        lost += reply.is_cut and not answers[-1].text and bool(is_in_thought or has_thinking(reply.text))
    if lost:
        log.warning(
            "%s: %d of %d answers are empty, as the model was still thinking at the limit. Raise --max_new_tokens.",
            *(subject.name, lost, len(replies)),
        )
    return answers
