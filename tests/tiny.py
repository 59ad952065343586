"""Tiny models, tokenizers and data, made on the spot."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fdpo_ds import Pairs
from fdpo_ds.model.hub_kernels import without_hub_kernels

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 384
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "ran", "far", "away", "from", "home", "today"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the outside data file ../shared/data/{name}")
    return path


def sentence(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def records(count, seed=0):
    """Plain pairs of uneven lengths. Every fourth repeats the prompt before it, and its chosen response."""
    rng, rows = random.Random(seed), []
    for row in range(count):
        record = {
            "prompt": sentence(rng, 14) + ":",
            "chosen": f" {sentence(rng, 8)}.",
            "rejected": f" {sentence(rng, 8)}!",
        }
        rows.append(rows[-1] | {"rejected": record["rejected"]} if row % 4 == 3 else record)
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def random_ids(count, seed=0, longest=24):
    """Token ids with repeated prompts, repeated responses and one-token responses."""
    rng = random.Random(seed)

    def some(most):
        return [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(1, most))]

    prompts = [some(longest) for _ in range(max(1, 2 * count // 3))]
    responses = [some(1), *(some(longest // 2) for _ in range(count))]
    return [(rng.choice(prompts), *rng.sample(responses, 2)) for _ in range(count)]


def random_pairs(count, seed=0, longest=24):
    return Pairs.from_ids(random_ids(count, seed, longest))


def _trained(backend, **trainer_options):
    rng = random.Random(0)
    corpus = [sentence(rng, 12) + rng.choice([".", ":", "!\n\n", ": ", "...", "\n"]) for _ in range(300)]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **trainer_options)
    backend.train_from_iterator(corpus, trainer)
    return backend


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    _trained(backend, special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def sentencepiece_tokenizer():
    """As Llama 2's: a space is put first, merges may cross words, and a start token is added."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    _trained(backend, special_tokens=["<s>", "</s>", "<unk>"], initial_alphabet=[*map(chr, range(33, 127)), "\n"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template="<s>" + CHAT_TEMPLATE
    )


_cached_tokenizer = cache(byte_level_tokenizer)


def model(model_type="llama", seed=0, **overrides):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    options = {name: value for name, value in (shape | overrides).items() if value is not ...}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **options), attn_implementation="eager"
    ).eval()


def gemma3_with_vision():
    text = model(
        "gemma3_text", head_dim=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"]
    ).config
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, *args, **kwargs):
    model(*args, **kwargs).save_pretrained(folder)
    _cached_tokenizer().save_pretrained(folder)
    return folder


def with_lora(base, seed=0, **options):
    """With an adapter that is not at zero, so that every term matters."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    with without_hub_kernels():
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options)).eval()
