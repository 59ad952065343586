from importlib.resources import files

from transformers.utils.chat_template_utils import render_jinja_template

from fdpo_ds.generation.thinking import opens_thought, without_thinking


def test_the_thinking_of_every_template_that_trl_ships_is_known():
    question, thinkers = {"role": "user", "content": "Why?"}, 0
    answer = {"role": "assistant", "content": "ANSWER"} | dict.fromkeys(("reasoning_content", "thinking"), "THOUGHT")
    for file in files("trl").joinpath("chat_templates").iterdir():
        if file.suffix != ".jinja" or "training" in file.name or "think" not in (text := file.read_text()).lower():
            continue
        prompt, whole = (
            render_jinja_template([chat], chat_template=text, add_generation_prompt=len(chat) == 1, eos_token="")[0][0]
            for chat in ([question], [question, answer])
        )
        if whole.startswith(prompt) and "THOUGHT" in whole:
            reply, thinkers = whole[len(prompt) : whole.index("ANSWER")] + "ANSWER", thinkers + 1
            assert without_thinking(reply, opens_thought(prompt)) == "ANSWER", file
            assert without_thinking(reply.partition("THOUGHT")[0] + "THO", opens_thought(prompt)) == "", file
    assert thinkers > 20
