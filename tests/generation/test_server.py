"""What is sent to a server, what is kept of its replies, and one that never ends them."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.evaluation.settings import MtBenchSettings
from fdpo_ds.generation.endpoint import Endpoint
from fdpo_ds.generation.settings import RequestSettings
from tests import tiny
from tests.evaluation.service import Raw, error, said
from tests.judging.asking import KEY, PROMPTS, choose, judge, rate
from tests.ranks import flags

NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1, "frequency_penalty": 0}


@pytest.fixture
def recorded(mt_bench_dir, service):
    rows = [{"question_id": i, "choices": [{"turns": [f"a{i}", f"b{i}"]}]} for i in range(3)]
    answers = tiny.write_jsonl(Path("a.jsonl"), rows)
    return {"answers": answers, "data_dir": mt_bench_dir, "judge": "j", "judge_url": service.url}


@pytest.mark.parametrize(
    ("unknown", "left"),
    [
        (set(), []),
        ({"top_k", "min_p", "repetition_penalty", "repeat_penalty"}, []),
        ({"top_k", "repeat_penalty", "generation_config"}, ["repeat_penalty", "top_k"]),
    ],
)
def test_a_server_is_told_not_to_sample_by_its_own_defaults(unknown, left, evaluate, service, mt_bench_dir, capsys):
    def strict(request):
        extra = unknown & request.keys()
        return Raw(422, {"detail": f"Unexpected fields in the request: {extra}"}) if extra else said("Tea.")

    service.models, service.reply = [{"id": "m"}], strict
    results = evaluate("mt_bench", "m", data_dir=mt_bench_dir, server_url=service.url)
    last = service.requests[-1]
    assert all(last[name] == NEUTRAL[name] for name in NEUTRAL.keys() - unknown)
    if unknown and not left:
        assert json.loads(last["generation_config"]).items() >= {"top_k": 0, "repetition_penalty": 1}.items()
    assert results["protocol"]["refused_sampling_fields"] == left
    assert ("The server refuses" in capsys.readouterr().out) == bool(left)


def test_what_is_set_for_openai_goes_to_openai_alone(service, monkeypatch):
    secrets = {"OPENAI_ORG_ID": "org-private", "OPENAI_PROJECT_ID": "proj-private", "OPENAI_ADMIN_KEY": "admin-private"}
    secrets["OPENAI_CUSTOM_HEADERS"] = "X-Team: team-private\nAuthorization: Bearer gateway-private"
    for name, value in (secrets | {"JUDGE_API_KEY": KEY}).items():
        monkeypatch.setenv(name, value)
    service.reply = lambda request: said("m")
    choose(judge(service), PROMPTS[:1])
    assert ("private" in str(service.headers), service.keys) == (False, {f"Bearer {KEY}"})
    own = Endpoint("https://api.openai.com/v1", "JUDGE_API_KEY", RequestSettings()).client
    assert (own.organization, own.project, own.default_headers["X-Team"]) == (
        "org-private",
        "proj-private",
        "team-private",
    )


@pytest.mark.parametrize(
    "echo",
    [
        said(f"Hello, Bearer {KEY}"),
        said(f"[[5]] for {KEY[:-3]}", {KEY: -1}, reasoning=KEY),
        error(403, f"{KEY[:12]}***{KEY[-4:]} may not"),
        error(400, "x" * 185 + KEY),
    ],
)
def test_an_echoed_key_is_neither_shown_nor_stored(echo, evaluate, recorded, service, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    service.reply = lambda request: echo
    try:
        evaluate("mt_bench", **recorded)
    except SystemExit as failure:
        assert failure.code == 2
    written = "".join([*capsys.readouterr(), *(file.read_text() for file in Path().rglob("*.json*"))])
    assert ("…" in written or "\\u2026" in written, KEY[:9] in written) == (True, False)


def test_a_placeholder_key_changes_no_reply(service, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "anything")
    service.reply = lambda request: said("Not anything much. [[2]]")
    assert rate(judge(service), PROMPTS[:1])[0].reply.text == "Not anything much. [[2]]"


def test_a_dripping_reply_times_out_and_is_tried_again(service):
    dripping = replace(said("M"), seconds_a_byte=0.1)
    service.reply = lambda request: dripping if len(service.requests) < 3 else said("m")
    with pytest.raises(UserError, match="timed out"):
        choose(judge(service, request_timeout=0.5, max_retries=0), PROMPTS[:1])
    assert choose(judge(service, request_timeout=0.5), PROMPTS[:1])[0].value == 1


def test_ctrl_c_ends_a_command_whose_judge_hangs_and_keeps_what_was_paid(recorded, service):
    hangs, is_over = threading.Event(), threading.Event()

    def reply(request):
        if len(service.requests) > 1:
            hangs.set()
            is_over.wait()
        return said("[[5]]")

    service.reply = reply
    words = [sys.executable, "-m", "fdpo_ds", "eval", "mt_bench", *flags(**recorded)]
    # A test runner in the background has SIGINT ignored, and its children would inherit that.
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as command:
        try:
            assert hangs.wait(120)
            os.kill(command.pid, signal.SIGINT)
            assert command.wait(120) == 130
        finally:
            is_over.set()
            command.kill()
    assert len(tiny.read_jsonl(next(Path("cache").rglob("*.jsonl")))) == 1


@pytest.mark.parametrize("place", ["localhost:80a0", "localhost:99999", "localhost:-1", "[::1", "a..b", "local host"])
@pytest.mark.parametrize("flag", ["judge_url", "server_url"])
def test_a_bad_address_is_named(flag, place):
    with pytest.raises(UserError, match=f"--{flag}: "):
        MtBenchSettings.parse({"models": "m", "judge": "j", flag: f"http://{place}/v1"})
