"""Each kind of chat template, with each kind of tokenizer."""

import pytest

from fdpo_ds import UserError, tokenize_pairs
from tests import tiny

HEADER = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
THOUGHT = "<think>\nthe cat\n</think>\n\n"


def template(body="{{ m.content }}", end="</s>\n", tail=HEADER):
    return "<s>{% for m in messages %}<|{{ m.role }}|>\n" + body + end + "{% endfor %}" + tail


WITHOUT_THOUGHT = "{{ m.content.split('</think>')[-1].lstrip() }}"
EMPTY_THOUGHT = "{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
OPENS = "{% if add_generation_prompt %}<|assistant|>\n<think>\n{% endif %}"
CASES = {
    "plain": (template(), "far away", "far away</s>\n"),
    "already terminated": (template(), "far away</s>", "far away</s>\n"),
    "leading line break": (template(), "\n\nfar", "\n\nfar</s>\n"),
    "no terminator": (template(end="\n"), "far", "far\n</s>"),
    "two terminators": (
        template(end="<|end|>\n", tail="{% if add_generation_prompt %}<|assistant|>\n{% else %}</s>{% endif %}"),
        "far",
        "far<|end|>",
    ),
    "header always added": (template(end="</s>", tail="<|assistant|>{{ '\\n' }}"), "far", "far</s>"),
    "adds an empty thought": (
        template("{% if loop.last and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}"),
        "far",
        "<think>\n\n</think>\n\nfar</s>\n",
    ),
    "opens a thought and strips it later": (
        template(WITHOUT_THOUGHT, tail=OPENS),
        THOUGHT + "far",
        "the cat\n</think>\n\nfar</s>\n",
    ),
    "strips thoughts": (template(WITHOUT_THOUGHT), THOUGHT + "far", THOUGHT + "far</s>\n"),
    "rewrites earlier turns": (
        template("{% if loop.last and m.role == 'user' %}Last: {% endif %}{{ m.content }}"),
        "far",
        "far</s>\n",
    ),
    "closes the reply and the turn": (
        template(end="{% if m.role == 'assistant' %}<|end|>{% endif %}</s>"),
        "far<|end|></s>",
        "far<|end|></s>",
    ),
    "moves text and leads a reply in": (
        template("{% if m.role != 'user' %} {% elif loop.last %}Last: {% endif %}{{ m.content }}"),
        "far",
        " far</s>\n",
    ),
    "adds to the last question, with no header": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}{{ '!' * loop.last }}]"
        "{% else %}: {{ m.content }}</s>{% endif %}{% endfor %}",
        "far",
        ": far</s>",
    ),
    "opens a thought and never closes it": (template(tail=OPENS), "far", "\n</think>\n\nfar</s>\n"),
    "opens a thought of another name": (
        template(tail=OPENS.replace("<think>\n", "<muse>")),
        "far",
        "</muse>far</s>\n",
    ),
    "opens a thought and writes an empty one": (template(EMPTY_THOUGHT, tail=OPENS), "far", "</think>far</s>\n"),
    "would write two thoughts": (template(EMPTY_THOUGHT), THOUGHT + "far", THOUGHT + "far</s>\n"),
    "ends its header with a tag": (
        "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
        "far",
        "far</s>",
    ),
    "doubles the start": ("<s>" + template(), "far", "far</s>\n"),
}
HISTORY = [
    {"role": "user", "content": "a cat"},
    {"role": "assistant", "content": THOUGHT + "sat"},
    {"role": "user", "content": "and then"},
]


def with_template(make_tokenizer, text):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = text
    return tokenizer


@pytest.mark.parametrize("make_tokenizer", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
@pytest.mark.parametrize("case", CASES)
def test_the_prompt_is_that_of_inference_and_the_response_is_whole(case, make_tokenizer):
    text, response, scored = CASES[case]
    tokenizer = with_template(make_tokenizer, text)
    prompt, chosen, _ = (
        ids.tolist()
        for ids in tokenize_pairs([{"prompt": HISTORY, "chosen": response, "rejected": "home"}], tokenizer).ids(0)
    )
    at_inference = tokenizer.apply_chat_template(HISTORY, add_generation_prompt=True)["input_ids"]
    assert prompt == at_inference[case == "doubles the start" :]
    assert prompt.count(tokenizer.bos_token_id) == 1
    assert tokenizer.decode(prompt + chosen) == tokenizer.decode(prompt) + scored
    assert sum(token in tokenizer.all_special_ids for token in chosen) == 1 + (case == "closes the reply and the turn")


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]}
TWO_CALLS = CALL | {"tool_calls": CALL["tool_calls"] * 2}


def test_tools_and_arguments_reach_the_template():
    body = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    tokenizer = with_template(tiny.byte_level_tokenizer, "{{ tools | tojson }}{{ mood }}" + template(body))
    record = {"prompt": HISTORY[:1], "chosen": [CALL], "rejected": "no", "tools": [{"name": "add"}]}
    prompt, chosen, _ = map(
        tokenizer.decode, tokenize_pairs([record], tokenizer, chat_template_kwargs={"mood": "calm"}).ids(0)
    )
    assert prompt.startswith('[{"name": "add"}]calm')
    assert chosen == '{"name": "add", "arguments": {"a": 2}}</s>\n'


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (template(), {"tools": [{"name": "add"}]}, "no place for tools"),
        (template(), {"chosen": [CALL]}, "no place for tool_calls"),
        (
            template("{% if m.role != 'system' %}{{ m.content }}{% endif %}"),
            {"system": "Be brief."},
            "no place for a system message",
        ),
        (
            template("{{ m.content }}{{ m.tool_calls[0] if m.tool_calls }}"),
            {"chosen": [TWO_CALLS]},
            "several tool_calls",
        ),
        (
            template("{{ m.tool_calls or m.content }}"),
            {"chosen": [CALL | {"content": "far"}]},
            "text beside tool_calls",
        ),
        (template("{{ m.content }}{{ m.tool_calls }}"), {"chosen": [CALL | {"reasoning": "far"}]}, "for reasoning"),
        (template(), {"prompt": [HISTORY[0], CALL, HISTORY[2]]}, "no place for tool_calls"),
        (template(), {"prompt": "<s><|user|>\na cat</s>\n<|assistant|>\n", "system": ""}, "user's text is already"),
        (template(), {"prompt": "a cat</s>\n<|assistant|>", "system": ""}, "user's text is already"),
        (template(), {"system": "<|im_start|>system\nBe brief.<|im_end|>"}, "system's text is already"),
        (template(), {"chosen": "<|assistant|>\nfar"}, "assistant's text is already"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Row 0: .*Roles must alternate"),
        (None, {}, "needs a chat template"),
        (template(), {"chosen": "half \ud83d"}, "half a character"),
    ],
)
def test_what_a_template_would_drop_is_an_error(text, changes, message):
    record = {"prompt": HISTORY[:1], "chosen": "far", "rejected": "home"} | changes
    with pytest.raises(UserError, match=message):
        tokenize_pairs([record], with_template(tiny.byte_level_tokenizer, text))


@pytest.mark.parametrize("tool", [{"name": "add"}, {"type": "function", "function": {"name": "add"}}])
@pytest.mark.parametrize("call", [{"name": "add", "arguments": {"a": 2}}, CALL["tool_calls"][0]])
@pytest.mark.parametrize(
    ("of_tool", "of_call"),
    [
        ("tool.function.name", "call.function.name + call.function.arguments | tojson"),
        ("tool.name", "call.name + call.arguments | tojson"),
        ("tool.function.name", "call.function.name + call.function.arguments"),
        ("tool.function.name", "call.function.name ~ call.function.arguments"),
    ],
)
def test_tools_are_spelled_as_the_template_reads_them(tool, call, of_tool, of_call):
    body = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ " + of_call + " }}{% endfor %}"
    tools = "{% if tools is not none %}{% for tool in tools %}{{ " + of_tool + " }};{% endfor %}{% endif %}"
    tokenizer = with_template(tiny.byte_level_tokenizer, tools + template(body))
    record = {"prompt": HISTORY[:1], "chosen": [CALL | {"tool_calls": [call]}], "rejected": "no", "tools": [tool]}
    prompt, chosen, _ = map(tokenizer.decode, tokenize_pairs([record], tokenizer).ids(0))
    assert (prompt[:4], chosen) == ("add;", 'add{"a": 2}</s>\n')


CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
WRITTEN_CALL = '{"name": "add", "arguments": {"a": 2}}'


def texts(record, text):
    tokenizer = with_template(tiny.byte_level_tokenizer, text)
    return list(map(tokenizer.decode, tokenize_pairs([record], tokenizer).ids(0)))


def test_a_tools_result_is_part_of_the_prompt():
    record = {"prompt": [HISTORY[0], CALL, {"role": "tool", "content": "two"}], "chosen": "far", "rejected": "home"}
    prompt = f"<s><|user|>\na cat</s>\n<|assistant|>\n{WRITTEN_CALL}</s>\n<|tool|>\ntwo</s>\n<|assistant|>\n"
    assert texts(record, template("{{ m.content }}" + CALLS)) == [prompt, "far</s>\n", "home</s>\n"]


def test_a_call_follows_a_prompt_that_the_template_rewrites():
    text = template("{% if loop.last and m.role == 'user' %}Last: {% endif %}{{ m.content }}" + CALLS)
    prompt, chosen, _ = texts({"prompt": HISTORY[:1], "chosen": [CALL], "rejected": "home"}, text)
    assert (prompt, chosen) == ("<s><|user|>\nLast: a cat</s>\n<|assistant|>\n", f"{WRITTEN_CALL}</s>\n")


def test_a_prompt_may_mention_a_marker(tokenizer):
    asked = [{"role": "user", "content": text} for text in ("What are <|user|> and </s>?", "<|user|> means what?")]
    assert len(tokenize_pairs([{"prompt": [one], "chosen": "a", "rejected": "b"} for one in asked], tokenizer)) == 2


def test_plain_text_keeps_both_closing_tokens():
    tokenizer = with_template(tiny.byte_level_tokenizer, CASES["closes the reply and the turn"][0])
    pairs = tokenize_pairs([{"prompt": "a", "chosen": " cat<|end|></s>", "rejected": " mat"}], tokenizer)
    assert tokenizer.decode(pairs.ids(0)[1]) == " cat<|end|></s>"


def test_plain_text_and_chat_are_not_mixed(tokenizer):
    records = [*tiny.records(1), {"prompt": HISTORY[:1], "chosen": "far", "rejected": "home"}]
    with pytest.raises(UserError, match=r"Row 1: .*--wrap_as_chat"):
        tokenize_pairs(records, tokenizer)
    assert len(tokenize_pairs(records, tokenizer, wrap_as_chat=True)) == 2
