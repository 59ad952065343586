"""Keeps out the kernels that other libraries download from the hub.

transformers fetches them for any model that is on a GPU as it loads, and bitsandbytes fetches one as it is imported.
That fails on a compute node with no network, and some of these kernels have no backward pass.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import kernels
from transformers.integrations import hub_kernels

from fdpo_ds.common.errors import UserError
from fdpo_ds.model.families import causal_lm
from fdpo_ds.model.overrides import applied, shared_by_threads

_REFUSAL = "fdpo_ds runs no kernels from the hub"
_HUB_ONLY_FORMATS = ("finegrained_fp8", "fbgemm_fp8", "mxfp4", "nvfp4", "eetq")
"""The modules of transformers.integrations whose quantized layers have no forward pass without a hub kernel."""

logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: _REFUSAL not in record.getMessage())


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    # Callers that have a plain implementation take this error as their cue to use it.
    raise FileNotFoundError(f"{_REFUSAL}, and this model asks for {name}. Use its bfloat16 weights.")


@shared_by_threads
@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """For building or loading a model. There is no instance yet, so downloads are off for the process meanwhile."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "0"
    try:
        with applied([(kernels, "get_kernel", _refuse), (hub_kernels, "get_kernel_hub", _refuse)]):
            yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        os.environ.update({} if before is None else {"USE_HUB_KERNELS": before})


def refuse_hub_only_layers(model: Any) -> None:
    for kind in map(type, model.modules()):
        if kind.__module__.removeprefix("transformers.integrations.") in _HUB_ONLY_FORMATS:
            raise UserError(f"{_REFUSAL}, and this model's {kind.__name__} layers need one. Use its bfloat16 weights.")


def ask_for_no_kernels(config: Any) -> Any:
    """A config.json can name kernels too, or a weight format that only a hub kernel can multiply."""
    config._attn_implementation = config._experts_implementation = None
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") in ("mxfp4", "fp8"):
        quantization["dequantize"] = True
    return config


def remove_foreign_kernels(model: Any) -> None:
    """Whoever loaded the model, afterwards its own forward pass runs no kernel that was not chosen here."""
    refuse_hub_only_layers(inner := causal_lm(model))
    if inner.use_kernels or any("_kernel_repo" in vars(module) for module in inner.modules()):
        inner.reset_kernels()
    for module in inner.modules():
        # On some CPUs, bitsandbytes repacks a 4-bit layer in eval mode for a kernel that is meant for inference only.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    config = inner.config.get_text_config()
    if config._attn_implementation not in ("eager", "sdpa"):
        inner.set_attn_implementation("sdpa" if inner._supports_sdpa else "eager")
    if config._experts_implementation not in (None, "eager", "grouped_mm", "batched_mm"):
        # "auto" chooses by the number of tokens and the need for gradients, so two passes could round differently.
        default = inner.get_correct_experts_implementation(None)
        inner.set_experts_implementation("grouped_mm" if default == "auto" else default)
