"""The one judge of every benchmark. A judgment that cannot be used is counted, never scored and never reused."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from fdpo_ds.common.errors import UserError
from fdpo_ds.data.messages import Messages
from fdpo_ds.generation.replies import Reply, Request, Responder
from fdpo_ds.judging.settings import JudgingSettings
from fdpo_ds.judging.verdicts import CUT_OFF, Judgment, Reading, read_choice, read_mark, start_with_verdicts
from fdpo_ds.model.files import find_model
from fdpo_ds.model.settings import ModelSettings

log = logging.getLogger(__name__)

_MARK_TOKENS = 2048
_LOCAL_REASONING_TOKENS = 8192

Reader = Callable[[Request, Reply, Reading], Judgment]


class Judge:
    """Each prompt has a brief request, the benchmark's own, and an open-ended one for a judge that reasons first."""

    def __init__(self, settings: JudgingSettings) -> None:
        self.name, self._settings = settings.judge or "", settings
        self.place = settings.judge_url or "this machine"
        self._responder = _open(self.name, settings)

    def choose(
        self,
        prompts: Sequence[Messages],
        labels: tuple[str, str],
        temperature: float,
        may_ask_for_reasons: bool = False,
    ) -> list[Judgment]:
        """Each value is the probability of the first label."""
        requests = [Request(prompt, 1, temperature, labels=labels) for prompt in prompts]
        if may_ask_for_reasons and self._settings.judge_max_tokens != 1:
            # First tokens that were paid for still count, if they show that this prompt gets a bare label.
            stored = [reply for request in requests for reply in self._responder.store.replies(request)]
            return self._judge(requests, read_choice, False, start_with_verdicts(stored, labels))
        return self._judge(requests, read_choice)

    def grade(self, prompts: Sequence[Messages]) -> list[Judgment]:
        return self._judge([Request(prompt, _MARK_TOKENS, 0) for prompt in prompts], read_mark)

    def protocol(self, judgments: Sequence[Judgment]) -> dict[str, Any]:
        modes = Counter(judgment.mode for judgment in judgments if judgment.mode and not judgment.failure)
        facts = {"judge": self.name, "judge_mode": max(modes, key=lambda mode: modes[mode], default="never called")}
        return facts | {"judge_identity": self._responder.identity, "judge_url": self._settings.judge_url}

    def _judge(
        self, brief: list[Request], reader: Reader, try_brief: bool = True, asks_for_label: bool = True
    ) -> list[Judgment]:
        responder, settings = self._responder, self._settings
        is_local = not settings.judge_url
        limit = settings.judge_max_tokens or (_LOCAL_REASONING_TOKENS if is_local else None)
        open_ended = [replace(request, max_tokens=limit, is_open_ended=True) for request in brief]
        judgments: dict[int, Judgment] = {}
        failed: list[Judgment] = []

        def read(request: Request, reply: Reply) -> Judgment:
            if reply.failure:
                return Judgment(None, reply.failure, None, reply)
            return reader(request, reply, Reading(responder.opens_thought(request), is_local, asks_for_label))

        def ask(requests: list[Request], most: int | None = None) -> None:
            """For the prompts that have no judgment yet. A brief reply that is cut off leaves them so."""
            left = [position for position in range(len(requests)) if position not in judgments][:most]
            with closing(responder.ask([requests[position] for position in left], "Judging")) as replies:
                for index, reply in replies:
                    judgment = read(requests[left[index]], reply)
                    if judgment.failure == CUT_OFF and requests is brief:
                        continue
                    judgments[left[index]] = judgment
                    if judgment.failure:
                        failed.append(judgment)
                        # As soon as it is certain, because further calls would be paid for in vain.
                        check_failures(failed, len(requests), settings.max_failed_share, f"by {self.name}")

        for position, both in enumerate(zip(brief, open_ended, strict=True)):
            stored = (read(request, reply) for request in both for reply in responder.store.replies(request))
            if usable := next((judgment for judgment in stored if not judgment.failure), None):
                judgments[position] = usable
        known = len(judgments)
        log.info("Judging: %s calls to make, for %s judgments.", f"{len(brief) - known:,}", f"{len(brief):,}")
        if try_brief and not settings.judge_max_tokens:
            # One call shows whether a paid judge reasons, so that its prompts are not all sent twice.
            ask(brief, None if is_local else 1)
            if len(judgments) > known and not is_local:
                ask(brief)
        ask(open_ended)
        return [judgments[position] for position in range(len(brief))]


def _open(name: str, settings: JudgingSettings) -> Responder:
    stores = settings.cache_dir / "judgments"
    if settings.judge_url:
        from fdpo_ds.generation.endpoint import Endpoint
        from fdpo_ds.generation.server import ServedModel

        endpoint = Endpoint(settings.judge_url, "JUDGE_API_KEY", settings)
        listed = endpoint.models()
        # A server with one model may answer to any name.
        loaded = listed.get(name) or (next(iter(listed.values())) if len(listed) == 1 else name)
        return ServedModel(endpoint, name, loaded, stores)
    try:
        files = find_model(name, ModelSettings(trust_remote_code=settings.trust_remote_code))
    except UserError as error:
        raise UserError(f"--judge: {error} For a model behind an API, give --judge_url too.") from None
    from fdpo_ds.judging.local import LocalJudgeModel

    if not (tokenizer := files.load_tokenizer()).chat_template:
        raise UserError(f"--judge {name} has no chat template. Choose an instruction-tuned model.")
    return LocalJudgeModel(files, tokenizer, name, stores, settings)


def tally(judgments: Sequence[Judgment]) -> dict[str, Any]:
    return {
        "judgments": len(judgments),
        "modes": dict(Counter(one.mode or "no call needed" for one in judgments if not one.failure)),
        "failures": dict(Counter(one.failure for one in judgments if one.failure)),
    }


def check_failures(judgments: Sequence[Judgment], total: int, most: float, origin: str) -> None:
    failed = [judgment for judgment in judgments if judgment.failure]
    if len(failed) > most * total:
        counts = tally(failed)["failures"]
        reasons = "; ".join(f"{count} × {reason}" for reason, count in counts.items())
        said = next((f" One reply was {one.reply.text!r:.200}." for one in failed if one.reply and one.reply.text), "")
        way_out = "Give a higher --judge_max_tokens" if CUT_OFF in counts else "Mend the judge or its prompt"
        raise UserError(
            f"Of {total:,} judgments {origin}, {len(failed):,} are unusable ({reasons}), so there is no result.{said} "
            f"{way_out}, or raise --max_failed_share from {most:g}. No usable reply is paid for twice."
        )
