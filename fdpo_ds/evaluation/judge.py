"""The one judge of every benchmark. A judgment that cannot be used is counted, and never scored."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from fdpo_ds.data.messages import Messages
from fdpo_ds.errors import UserError
from fdpo_ds.evaluation.replies import Reply, Request, Responder
from fdpo_ds.evaluation.settings import EvalSettings
from fdpo_ds.model.files import find_model
from fdpo_ds.model.settings import ModelSettings

log = logging.getLogger(__name__)

LOWEST_MARK, HIGHEST_MARK = 1, 10
_MARK_TOKENS = 2048
_LEAST_LOGP = math.log(1e-4)
"""A judge whose labels are less likely than this is about to say something else, and their ratio is noise."""
_MARKS = (re.compile(r"\[\[(-?\d+\.?\d*)\]\]"), re.compile(r"\[(\d+\.?\d*)\]"))


@dataclass(frozen=True)
class Judgment:
    value: float | None
    failure: str | None = None
    mode: str | None = None
    """None if no call was needed."""
    reply: Reply | None = None


def mark(value: float, mode: str, reply: Reply | None = None) -> Judgment:
    is_valid = LOWEST_MARK <= value <= HIGHEST_MARK
    return Judgment(value, None, mode, reply) if is_valid else Judgment(None, "mark out of range", mode, reply)


class Judge:
    def __init__(self, settings: EvalSettings) -> None:
        self.name, self._settings = settings.judge or "", settings
        self.place = settings.judge_url or "this machine"
        self._responder = _open(self.name, settings)

    def choose(self, prompts: Sequence[Messages], labels: tuple[str, str], temperature: float) -> list[Judgment]:
        """Each value is the probability of the first label."""
        requests = [Request(prompt, 1, temperature, labels=labels) for prompt in prompts]
        return self._judge(requests, lambda reply: _choice(reply, labels))

    def grade(self, prompts: Sequence[Messages]) -> list[Judgment]:
        return self._judge([Request(prompt, _MARK_TOKENS, 0) for prompt in prompts], _grade)

    def protocol(self, judgments: Sequence[Judgment]) -> dict[str, Any]:
        modes = Counter(judgment.mode for judgment in judgments if judgment.mode and not judgment.failure)
        facts = {"judge": self.name, "judge_mode": max(modes, key=lambda mode: modes[mode], default="never called")}
        return facts | {"judge_identity": self._responder.identity, "judge_url": self._settings.judge_url}

    def _judge(self, requests: list[Request], read: Callable[[Reply], Judgment]) -> list[Judgment]:
        calls = len(self._responder.missing(requests))
        log.info("Judging: %s calls to make, for %s judgments.", f"{calls:,}", f"{len(requests):,}")
        judgments: dict[int, Judgment] = {}
        failed = []
        with closing(self._responder.ask(requests, "Judging")) as replies:
            for position, reply in replies:
                judgments[position] = Judgment(None, reply.failure, None, reply) if reply.failure else read(reply)
                if judgments[position].failure:
                    failed.append(judgments[position])
                    # As soon as it is certain, because further calls would be paid for in vain.
                    check_failures(failed, len(requests), self._settings.max_failed_share, f"by {self.name}")
        return [judgments[position] for position in range(len(requests))]


def _open(name: str, settings: EvalSettings) -> Responder:
    stores = settings.cache_dir / "judgments"
    if settings.judge_url:
        from fdpo_ds.evaluation.server import Endpoint, ServedModel

        endpoint = Endpoint(settings.judge_url, "JUDGE_API_KEY", settings)
        listed = endpoint.models()
        # A server with one model may answer to any name.
        loaded = listed.get(name) or (next(iter(listed.values())) if len(listed) == 1 else name)
        return ServedModel(endpoint, name, loaded, stores, is_judge=True)
    try:
        files = find_model(name, ModelSettings(trust_remote_code=settings.trust_remote_code))
    except UserError as error:
        raise UserError(f"--judge: {error} For a model behind an API, give --judge_url too.") from None
    from fdpo_ds.evaluation.local import LocalJudge

    if not (tokenizer := files.load_tokenizer()).chat_template:
        raise UserError(f"--judge {name} has no chat template. Choose an instruction-tuned model.")
    return LocalJudge(files, tokenizer, name, stores, settings)


def _mode(basis: str, reply: Reply) -> str:
    left_out = [field for field in reply.refused_fields if field not in ("max_tokens", "seed", "logprobs")]
    return f"{basis}, without {' and '.join(left_out)}" if left_out else basis


def _choice(reply: Reply, labels: tuple[str, str]) -> Judgment:
    # Some servers spell a token with its leading space. The exact spelling goes first, as in AlpacaEval.
    for logps in (reply.top_logps, {token.strip(" ▁Ġ"): logp for token, logp in reversed(reply.top_logps.items())}):
        first, second = (logps.get(label, -math.inf) for label in labels)
        if _LEAST_LOGP < (best := max(first, second)) < math.inf and not math.isnan(first + second):
            share = math.exp(first - best) / (math.exp(first - best) + math.exp(second - best))
            return Judgment(share, None, _mode("log-probs", reply), reply)
    said = reply.text.rpartition("</think>")[2].strip(" \t\r\n.*`\"'")
    if said in labels:
        return Judgment(float(said == labels[0]), None, _mode("text", reply), reply)
    return Judgment(None, "no verdict", None, reply)


def _grade(reply: Reply) -> Judgment:
    text = reply.text.rpartition("</think>")[2]
    found = _MARKS[0].search(text) or _MARKS[1].search(text)
    return mark(float(found[1]), _mode("text", reply), reply) if found else Judgment(None, "no mark", None, reply)


def tally(judgments: Sequence[Judgment]) -> dict[str, Any]:
    return {
        "judgments": len(judgments),
        "modes": dict(Counter(one.mode or "no call needed" for one in judgments if not one.failure)),
        "failures": dict(Counter(one.failure for one in judgments if one.failure)),
    }


def check_failures(judgments: Sequence[Judgment], total: int, most: float, origin: str) -> None:
    failed = [judgment for judgment in judgments if judgment.failure]
    if len(failed) > most * total:
        reasons = "; ".join(f"{count} × {reason}" for reason, count in tally(failed)["failures"].items())
        said = next((f" One reply was {one.reply.text!r:.200}." for one in failed if one.reply and one.reply.text), "")
        raise UserError(
            f"Of {total:,} judgments {origin}, {len(failed):,} are unusable ({reasons}), so there is no result.{said} "
            f"Choose another judge, or raise --max_failed_share from {most:g}. No reply is paid for twice."
        )
