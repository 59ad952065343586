"""A chat model as a judge. It reads each benchmark's own judge prompt, and its verdict is parsed from its reply."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from fdpo_ds.generation.replies import Reply, Request, Responder
from fdpo_ds.judging.judge import CUT_OFF, Case, Judge, Judgment, VerdictFormat, check_failures
from fdpo_ds.judging.settings import JudgeSettings
from fdpo_ds.judging.verdicts import ReplyContext, read_rating, read_verdict, start_with_verdicts

log = logging.getLogger(__name__)

_RATING_TOKENS = 2048
_LOCAL_REASONING_TOKENS = 8192

Reader = Callable[[Request, Reply, ReplyContext], Judgment]


class ChatJudge(Judge):
    """A case can be sent twice: briefly, with the benchmark's own token limit, and then with room to reason.

    A stored reply is reused only if it gives a usable judgment. Otherwise the next command asks again.
    """

    def __init__(self, responder: Responder, settings: JudgeSettings) -> None:
        super().__init__(responder.name, responder.identity, settings.judge_url)
        self._responder, self._settings = responder, settings

    def _compare(self, cases: Sequence[Case], verdict_format: VerdictFormat) -> list[Judgment]:
        labels = verdict_format.labels
        requests = [Request(case.chat_prompt, 1, verdict_format.temperature, labels=labels) for case in cases]
        if verdict_format.may_ask_for_reasons and self._settings.judge_max_tokens != 1:
            # Stored one-token replies still count, if they show that this prompt is answered with a bare label.
            stored = [reply for request in requests for reply in self._responder.store.replies(request)]
            asks_for_label = start_with_verdicts(stored, labels)
            return self._judge(requests, read_verdict, try_brief=False, asks_for_label=asks_for_label)
        return self._judge(requests, read_verdict)

    def rate(self, cases: Sequence[Case]) -> list[Judgment]:
        return self._judge([Request(case.chat_prompt, _RATING_TOKENS, 0) for case in cases], read_rating)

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
            return reader(request, reply, ReplyContext(responder.opens_thought(request), is_local, asks_for_label))

        def ask(requests: list[Request], most: int | None = None) -> None:
            """Sends the requests of the cases that have no judgment yet. A brief reply that is cut off gives none."""
            left = [position for position in range(len(requests)) if position not in judgments][:most]
            with closing(responder.ask([requests[position] for position in left], "Judging")) as replies:
                for index, reply in replies:
                    judgment = read(requests[left[index]], reply)
                    if judgment.failure == CUT_OFF and requests is brief:
                        continue
                    judgments[left[index]] = judgment
                    if judgment.failure:
                        failed.append(judgment)
                        # Stop as soon as too many have failed, because further calls would be paid for in vain.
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
