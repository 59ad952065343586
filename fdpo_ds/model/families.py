"""Which architectures the packed path scores exactly. Each is tested against its own forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Family:
    llama_blocks: bool = False
    """Its RMSNorm, RoPE and SwiGLU are Llama's, so Liger's kernels can stand in."""
    logit_scale: Callable[[Any], float] = lambda config: 1.0


FAMILIES = {
    "cohere": Family(logit_scale=lambda config: config.logit_scale),
    "cohere2": Family(logit_scale=lambda config: config.logit_scale),
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3": Family(),
    "gemma3_text": Family(),
    "gpt2": Family(),
    "granite": Family(llama_blocks=True, logit_scale=lambda config: 1 / config.logits_scaling),
    "llama": Family(llama_blocks=True),
    "mistral": Family(llama_blocks=True),
    "mixtral": Family(),
    "olmo": Family(),
    "olmo2": Family(),
    "olmoe": Family(),
    "phi3": Family(),
    "qwen2": Family(llama_blocks=True),
    "qwen2_moe": Family(),
    "qwen3": Family(llama_blocks=True),
    "qwen3_moe": Family(),
}


def causal_lm(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def is_quantized(model: Any) -> bool:
    return getattr(causal_lm(model).config, "quantization_config", None) is not None


def decoder_layers(model: Any) -> list[nn.Module]:
    """The longest list of repeated blocks."""
    lists = [module for module in causal_lm(model).get_decoder().children() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=len, default=[]))


def obstacle_to_packing(model: Any) -> str | None:
    """Why `model` must take the plain path, if it must."""
    inner = causal_lm(model)
    if inner.config.model_type not in FAMILIES or not type(inner).__module__.startswith("transformers."):
        return f"{type(inner).__name__} is not known to be exact on packed rows"
    if inner.config.model_type == "qwen2_moe" and inner.config.use_sliding_window:
        return "its sliding window is only in its mask"
    if getattr(inner.config.get_text_config(), "use_bidirectional_attention", False):
        return "its attention is not causal"
    if type(inner.get_output_embeddings()) is not nn.Linear:
        return "the head is not a plain linear layer"
    return None


def context_limit(config: Any) -> int | None:
    """The longest sequence that has a position embedding, and whose log-probs do not depend on its batch."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope and rope.get("rope_type") != "dynamic":
        return None
    return getattr(config, "max_position_embeddings", None)
