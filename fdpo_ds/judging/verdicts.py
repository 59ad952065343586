"""Reads a verdict or a rating out of a chat judge's reply. An ambiguous reply gives a failed judgment."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fdpo_ds.generation.replies import Reply, Request
from fdpo_ds.generation.thinking import has_thinking, may_open_thought, without_thinking
from fdpo_ds.judging.judge import CUT_OFF, Judgment, rating

_LEAST_LOGP = math.log(1e-4)
"""A judge whose labels are less likely than this is about to say something else, and their ratio is noise."""
_RATINGS = (re.compile(r"\[\[(-?\d+\.?\d*)\]\]"), re.compile(r"\[(\d+\.?\d*)\]"))
_DECORATION = str.maketrans("", "", "*_`\"'#(){}")
_NAMED = r"(?i:(?:response|answer|output|option|model|assistant) )?(?P<label>LABEL)"
_BRACKETED = r"(?:\[\[|\\boxed\{(?:\\text\{)?|<(?:verdict|answer|winner)>)\s*(?P<label>LABEL)\s*(?:\]\]|\}|</)"
_VERDICT = r"(?:verdict|answer|winner|choice|decision|better|best|preferred)(?: \w+)?"
_DECLARED = rf"(?i:{_VERDICT}(?: is)? ?:)\s*{_NAMED}(?= *(?:[.,!\n]|\Z))"
_END_OF_CLAIM = r"(?=,| (?:because|since|overall|here|than(?! (?:\w+ ){1,2}(?:in|at|on|regarding) ))\b|\Z)"
"""What may follow a conclusion. Being better in one respect ("better in style") is not a verdict."""
_CONCLUSIONS = (
    rf"(?i:{_VERDICT} is|prefer|choose|pick) {_NAMED}{_END_OF_CLAIM}",
    rf"{_NAMED} (?i:wins|is (?:the |much |clearly |slightly )*(?:better|best|winner|preferred)"
    rf"(?: one| response| answer)?){_END_OF_CLAIM}",
    rf"(?i:\b(?:so|thus|therefore|hence|overall))[,:]? {_NAMED}\Z",
)
_HEDGE = re.compile(
    r"\b(?:not|dont|isnt|cant|cannot|neither|nor|or|if|whether|but|though|although|while|however)\b|\?", re.I
)
_SENTENCE_END = re.compile(r"[.!]\s|\n")


@dataclass(frozen=True)
class ReplyContext:
    """What is known of a reply beyond its text."""

    is_in_thought: bool = False
    """The judge's chat template opened a thought."""
    is_prompt_seen: bool = False
    """Whether `is_in_thought` is certain. It is not for a server, whose chat template cannot be seen."""
    asks_for_label: bool = True
    """The prompt asks for a label and nothing else, so that the first token is meant to be the verdict."""


@dataclass(frozen=True)
class _Odds:
    first_share: float
    mass: float
    """The probability that the first token is either label."""


def read_rating(_: Request, reply: Reply, context: ReplyContext) -> Judgment:
    said = _said(reply, context)
    # A reply that was cut off may be all thinking, opened by the template, so its ratings may be only tentative.
    patterns = _RATINGS if not reply.is_cut else _RATINGS[:1] if has_thinking(reply.text) else ()
    if found := next(filter(None, (pattern.search(said) for pattern in patterns)), None):
        return rating(float(found[1]), _mode("text", reply), reply)
    return _failed("no mark", reply)


def read_verdict(request: Request, reply: Reply, context: ReplyContext) -> Judgment:
    """The value is the probability of the first label."""
    labels, said = request.labels, _said(reply, context)
    is_label = _plain(said) in labels
    thinks = context.is_in_thought or has_thinking(reply.text)
    odds = None if thinks else _odds(reply, labels)
    is_first_token = reply.is_cut and request.max_tokens == 1 and "token limit" not in reply.refused_fields
    if is_first_token and not context.asks_for_label:
        return _failed(CUT_OFF, reply)
    if is_first_token:
        # A judge in this process is known not to be thinking, whichever word it starts with.
        is_direct = context.is_prompt_seen and not may_open_thought(reply.text)
        verdict = _plain(said) if is_label else None
        use_odds = odds and (is_label or is_direct or (said and odds.mass >= 0.5))
    else:
        verdict = None if reply.is_cut else _stated_verdict(said, labels)
        # A server that hides the thinking may still give the log-probs of its first token.
        likeliest = max(reply.top_logps, key=reply.top_logps.__getitem__, default="").strip(" ▁Ġ")
        is_direct = context.asks_for_label and (context.is_prompt_seen or (bool(said) and not reply.is_cut))
        # In a longer reply, the first token is the start of the reasons.
        use_odds = (is_label and likeliest in labels) if verdict else is_direct and len(said.split()) <= 1
    if odds and use_odds:
        return Judgment(odds.first_share, None, _mode("log-probs", reply), reply)
    if verdict:
        return Judgment(float(verdict == labels[0]), None, _mode("text", reply), reply)
    return _failed("no verdict", reply)


def start_with_verdicts(replies: Sequence[Reply], labels: tuple[str, ...]) -> bool:
    """Whether these first tokens are verdicts. "A" alone proves nothing, as it can start a sentence."""
    said = [_plain(reply.text) for reply in replies]
    knows_both = labels[1] in said or any(labels[1] in reply.top_logps for reply in replies)
    return knows_both and sum(word in labels for word in said) >= 0.9 * len(said)


def _failed(reason: str, reply: Reply) -> Judgment:
    return Judgment(None, CUT_OFF if reply.is_cut else reason if reply.text.strip() else "empty reply", None, reply)


def _said(reply: Reply, context: ReplyContext) -> str:
    said = without_thinking(reply.text, (context.is_in_thought and reply.is_cut) or None)
    # A thought may quote its own closing tag.
    return without_thinking(said.rpartition("</think>")[2])


def _plain(text: str) -> str:
    return text.translate(_DECORATION).strip(" \t\r\n.")


def _mode(basis: str, reply: Reply) -> str:
    harmless = ("max_tokens", "seed", "logprobs", *["token limit"] * (basis == "log-probs"))
    left_out = [field for field in reply.refused_fields if field not in harmless]
    return f"{basis}, without {' and '.join(left_out)}" if left_out else basis


def _odds(reply: Reply, labels: tuple[str, ...]) -> _Odds | None:
    # Some servers spell a token with its leading space. The exact spelling goes first, as in AlpacaEval.
    for logps in (reply.top_logps, {token.strip(" ▁Ġ"): logp for token, logp in reversed(reply.top_logps.items())}):
        first, second = (logps.get(label, -math.inf) for label in labels)
        if _LEAST_LOGP < (best := max(first, second)) < math.inf and not math.isnan(first + second):
            total = math.exp(first - best) + math.exp(second - best)
            return _Odds(math.exp(first - best) / total, math.exp(min(best, 0)) * total)
    return None


def _stated_verdict(said: str, labels: tuple[str, ...]) -> str | None:
    """A judge's reasons name both labels, so only a marked verdict, a label on its own or a conclusion counts."""

    def found(pattern: str, text: str) -> list[str]:
        label = rf"(?<![^\W_])(?:{'|'.join(map(re.escape, labels))})\b"
        return [match["label"] for match in re.finditer(pattern.replace("LABEL", label), text)]

    if marked := found(_BRACKETED, said):
        return marked[-1]
    sentences = list(filter(None, map(str.strip, _SENTENCE_END.split(_plain(said))))) or [""]
    alone = [own[0] if (own := found(rf"\A{_NAMED}\Z", sentence)) else None for sentence in sentences]
    if alone[-1]:
        return alone[-1]
    if declared := found(_DECLARED, _plain(said)):
        return declared[-1]
    if alone[0] and set(alone) <= {alone[0], None}:
        return alone[0]
    # The last sentence decides or, if it has no conclusion, the first. A hedged sentence ends the search.
    for sentence in (sentences[-1], sentences[0]):
        concluded = {label for pattern in _CONCLUSIONS for label in found(pattern, sentence)}
        if _HEDGE.search(sentence):
            break
        if len(concluded) == 1:
            return concluded.pop()
    return None
