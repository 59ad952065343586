"""Judges that think or give reasons before their verdict, and replies that must not be kept."""

import json
import math
import re
from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.common.storage import hash_values
from fdpo_ds.generation.replies import Reply, Request
from fdpo_ds.judging.verdicts import ReplyContext, read_verdict
from tests.evaluation.scripted import OPENING, TEMPLATE, scripted_model
from tests.evaluation.service import Raw, said
from tests.judging.asking import PROMPTS, choose, judge, rate

FEW = PROMPTS[:4]


def speaking(text, top=None):
    """A server's reply, a word a token, cut at the request's limit."""
    words = re.findall(r"\s*\S+", text)

    def reply(request):
        limit = request.get("max_tokens", len(words))
        return said("".join(words[:limit]), top, "length" if limit < len(words) else "stop")

    return reply


def values(own, **options):
    return [judgment.value for judgment in choose(own, FEW, ("A", "B"), 0, **options)]


def store_as_released(service, max_tokens, labels, *replies):
    file = Path("cache/judgments", hash_values(service.url, "j", "j"), "v1/0.jsonl")
    file.parent.mkdir(parents=True)
    keys = [hash_values(prompt, max_tokens, 0.0, 1.0, None, labels) for prompt in FEW]
    file.write_text("".join(json.dumps(line) + "\n" for line in zip(keys, replies, strict=True)))


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("A careful reading shows errors in A.\n\nB", "B"),
        ("A is longer, and B is right. Verdict: **B**", "B"),
        ("I first thought [[A]], and now [[B]]. A is wrong.", "B"),
        ('{"reasons": "A rambles", "winner": "B"}', "B"),
        ("Answer A is wrong. Final answer:\n\\boxed{B}", "B"),
        ("<verdict>B</verdict> A made up a date.", "B"),
        ("B\nA invents facts.", "B"),
        ("B. It is shorter than A.", "B"),
        ("A rambles. Response B is better than Response A.", "B"),
        ("Response B is better because it is right. Response A errs.", "B"),
        ("A lot is wrong in the first, so B.", "B"),
        ("Both are fine. The better response is A.", "A"),
        ("<think>B? No.</think>A", "A"),
        ("A is better in style. The other gets the facts right.", None),
        ("Response A is better than Response B in style. The other gets the facts right.", None),
        ("<thought>Verdict: A\n</thought>B", "B"),
        ("◁think▷[[A]]?◁/think▷B", "B"),
        ("A is better. But is it?", None),
        ("A:\nlong.\nB:\nshort.", None),
        ("A. It is long.\nB. It is short.", None),
        ("I cannot say that A is better.", None),
        ("A tie between A and B.", None),
        ("Verdict: A tie.", None),
    ],
)
def test_a_verdict_is_read_only_where_it_is_plain(text, verdict):
    reply = Reply(text, top_logps={"A": -0.1, "B": -9})
    judgment = read_verdict(Request("", None, 0, labels=("A", "B")), reply, ReplyContext(asks_for_label=False))
    assert judgment.value == {"A": 1, "B": 0, None: None}[verdict]


@pytest.mark.parametrize("text", ["<think> A? No. </think> B", "Okay, A? No. </think> B", "Well, A errs.\nB"])
def test_a_served_judge_may_reason_and_is_paid_once(text, service):
    service.reply = speaking(text, {text.split()[0]: -0.01, "A": -5, "B": -8})
    with pytest.raises(UserError, match=r"cut off at the token limit.*--judge_max_tokens"):
        values(judge(service, judge_max_tokens=2))
    service.requests.clear()
    assert values(judge(service)) == values(judge(service, judge_max_tokens=50)) == [0] * 4
    assert [request.get("max_tokens") for request in service.requests] == [1, None, None, None, None]


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_first_token_of_reasons_is_no_verdict(is_cut):
    reply = Reply("A close call. The second has fewer errors.", is_cut, {"A": -0.1, "B": -9})
    assert read_verdict(Request("", 50, 0, labels=("A", "B")), reply, ReplyContext(is_prompt_seen=True)).value is None


@pytest.mark.parametrize(
    "cut",
    [
        Raw(200, {"choices": [{"finish_reason": "length"}]}),
        said("", finish_reason="MAX_TOKENS"),
        said([{"type": "thinking", "thinking": [{"type": "text", "text": "A"}]}], finish_reason="model_length"),
    ],
)
def test_thinking_is_seen_however_a_service_reports_it(cut, service):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "[[A]]?"}]}
    service.reply = lambda request: cut if "max_tokens" in request else said([thought, {"type": "text", "text": "B"}])
    assert (values(judge(service)), len(service.requests)) == ([0] * 4, 5)


def test_a_prompt_of_the_users_is_answered_in_full(service):
    service.reply = speaking("A close call. Verdict: B", {"A": -0.01, "The": -5})
    assert values(judge(service), may_ask_for_reasons=True) == [0] * 4
    service.reply = speaking("A", {"A": math.log(0.6), "B": math.log(0.2)})
    assert values(judge(service, judge="terse"), may_ask_for_reasons=True) == pytest.approx([0.75] * 4)
    assert len(service.requests) == 8


@pytest.mark.parametrize(("tokens", "expected"), [("ABAB", [1, 0, 1, 0]), (["A", "The", "Both", "A"], [0] * 4)])
def test_first_tokens_of_the_release_count_if_they_were_verdicts(tokens, expected, service):
    store_as_released(service, 1, ("A", "B"), *({"text": token, "is_cut": True} for token in tokens))
    service.reply = speaking("A close call. Verdict: B")
    assert values(judge(service), may_ask_for_reasons=True) == expected


def test_only_unusable_replies_are_asked_for_again(service):
    drafting = {"text": "Perhaps [[2]], or", "is_cut": True}
    store_as_released(service, 2048, (), {"text": "[[9]]"}, {"text": ""}, {"failure": "refused"}, drafting)
    for reply, ratings, calls in (
        ("", [9, None, None, None], 3),
        ("[[7]]", [9, 7, 7, 7], 6),
        ("[[1]]", [9, 7, 7, 7], 6),
    ):
        service.reply = speaking(reply)
        judgments = rate(judge(service, max_failed_share=0.9), FEW)
        assert ([one.value for one in judgments], len(service.requests)) == (ratings, calls)


@pytest.mark.parametrize("start", ["<think>", ""])
def test_a_rating_is_never_read_out_of_a_thought(start, service):
    service.reply = speaking(f"{start} Maybe [[2]] {'hm ' * 3000} </think> Rating: [[8]]")
    with pytest.raises(UserError, match="cut off at the token limit"):
        rate(judge(service, judge_max_tokens=100), FEW)
    assert [one.value for one in rate(judge(service), FEW)] == [8] * 4


@pytest.mark.parametrize(("template", "start"), [(TEMPLATE, ["\n", "<think>"]), (OPENING, ["<think>"])])
def test_a_local_judge_may_think(template, start):
    folder = scripted_model(Path("judge"), [*start, "A", " errs.", "</think>", "B"], template=template)
    with pytest.raises(UserError, match="cut off at the token limit"):
        values(judge(judge=str(folder), judge_max_tokens=2))
    assert values(judge(judge=str(folder))) == [0] * 4
