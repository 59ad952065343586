"""A real model that says what a test wants it to."""

from itertools import pairwise

import torch

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
OPENING = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
"""A template whose generation prompt opens a thought."""


def scripted_model(folder, *chains, template=TEMPLATE, special=(), eos="<|done|>"):
    """Each piece of a chain is one token, and after it the model writes the next."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens({"eos_token": eos})
    tokenizer.add_tokens(["<|turn|>", "<|done|>", *special], special_tokens=True)
    pieces = list(dict.fromkeys(piece for chain in chains for piece in chain))
    tokenizer.add_tokens([piece for piece in pieces if len(tokenizer(piece).input_ids) > 1])
    tokenizer.chat_template = template
    ids = {piece: tokenizer(piece).input_ids[0] for piece in pieces}
    model = tiny.model(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        # Any other token is followed by the end of the turn.
        model.model.embed_tokens.weight[:, -1] = 1
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("<|done|>"), -1] = 10
        for axis, (piece, following) in enumerate(dict(pair for chain in chains for pair in pairwise(chain)).items()):
            model.model.embed_tokens.weight[ids[piece]] = torch.eye(model.config.hidden_size)[axis]
            model.lm_head.weight[ids[following], axis] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chat_pair(prompt, chosen="Yes.", **row):
    chosen = chosen if isinstance(chosen, dict) else {"content": chosen}
    return {
        "prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
        "chosen": [{"role": "assistant", **chosen}],
        "rejected": [{"role": "assistant", "content": "No."}],
    } | row
