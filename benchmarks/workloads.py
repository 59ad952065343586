"""Models of real shapes with random weights, and pairs of real lengths with random tokens. Needs no network."""

import json
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

MAX_LENGTH = 2048


@dataclass(frozen=True)
class Lengths:
    """Means, and the spreads of gamma distributions that give the real data's 90th percentiles."""

    prompt: float
    prompt_spread: float
    response: float
    response_spread: float

    def draw(self, rng: np.random.Generator, responses: int) -> tuple[int, list[int]]:
        prompt = rng.gamma(self.prompt_spread**-2, self.prompt * self.prompt_spread**2)
        prompt = int(np.clip(prompt, 4, MAX_LENGTH - 256))
        lengths = rng.gamma(self.response_spread**-2, self.response * self.response_spread**2, responses)
        return prompt, np.clip(lengths.round(), 2, MAX_LENGTH - prompt).astype(int).tolist()


TLDR = Lengths(335, 0.27, 35.5, 0.2)
ULTRAFEEDBACK = Lengths(164, 1.25, 285, 0.95)


def _shape(
    family: str, vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


WORKLOADS = {
    "A": (_shape("llama", 128256, 4096, 14336, 32, 32, 8, tied=False), TLDR),  # Llama-3-8B
    "B": (_shape("qwen2", 151936, 896, 4864, 24, 14, 2, tied=True), ULTRAFEEDBACK),  # Qwen2-0.5B
    "small": (_shape("llama", 49152, 576, 1536, 30, 9, 3, tied=True), TLDR),  # SmolLM2-135M
    # B's depth with next to no arithmetic: what is left is the time that Python and DeepSpeed take.
    "thin": (_shape("llama", 256, 16, 16, 24, 2, 1, tied=True), Lengths(4, 0.1, 3, 0.1)),
}


def write_model(name: str, folder: Path) -> None:
    shape, _ = WORKLOADS[name]
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=0, pad_token_id=None)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    # One word a token, so that both trainers get exactly the drawn lengths.
    words = {"</s>": 0} | {f"w{token}": token for token in range(1, shape["vocab_size"])}
    backend = Tokenizer(models.WordLevel(words, unk_token="</s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>").save_pretrained(folder)


def draw_records(name: str, count: int, comparisons: int = 1, long_every: int = 0) -> list[dict[str, str]]:
    """`comparisons` pairs share each prompt, among as few responses as allow that: six among four."""
    shape, lengths = WORKLOADS[name]
    rng = np.random.default_rng(0)
    responses = next(n for n in range(2, comparisons + 2) if n * (n - 1) // 2 >= comparisons)

    def text(tokens: int) -> str:
        return "".join(f" w{token}" for token in rng.integers(1, shape["vocab_size"], tokens))

    records: list[dict[str, str]] = []
    while len(records) < count:
        prompt_length, response_lengths = lengths.draw(rng, responses)
        if long_every and len(records) % long_every == 0:
            prompt_length, response_lengths = MAX_LENGTH // 2, [MAX_LENGTH // 2] * responses
        prompt, texts = text(prompt_length), [text(length - 1) for length in response_lengths]
        pairs = list(combinations(texts, 2))[:comparisons]
        records += [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    return records[:count]


def write_records(records: list[dict[str, Any]], file: Path) -> None:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
