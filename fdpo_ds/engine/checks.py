"""What is checked before a model scores anything, so that it never trains on wrong numbers."""

from dataclasses import replace
from typing import Any

import deepspeed
import numpy as np
import pydantic
import torch

from fdpo_ds.data.pack import build_pack
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.placement import Placement
from fdpo_ds.engine.settings import MemorySettings
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.model.families import causal_lm, context_limit, is_quantized

_TOLERANCE_NATS = {torch.float32: 0.002, torch.bfloat16: 0.25}
"""The mean gap a token. Well above rounding; attention that leaks between segments gives 2 on SmolLM2-135M."""
_SAMPLE_LENGTHS = (40, 12, 12)


def check_deepspeed_file(file: DeepSpeedFile) -> None:
    try:
        deepspeed.DeepSpeedConfig(file.completed(file.stage))
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise UserError(f"{file.name}: {problems}.") from None
    except (ValueError, TypeError, AttributeError, AssertionError) as error:
        raise UserError(f"{file.name} has a value that DeepSpeed cannot use: {first_line(error)}") from None


def check_quantization(model: Any, settings: MemorySettings, file: DeepSpeedFile) -> None:
    if not is_quantized(model):
        return
    if settings.weight_placement == "sharded" or (file.stage == 3 and file.offloads("param")):
        raise UserError(
            "4-bit weights cannot be sharded or offloaded: each GPU holds all of them. "
            "Use ds_configs/zero3.json or zero2.json, without --weight_placement sharded."
        )
    if not hasattr(model, "peft_config") and any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("4-bit weights can only be trained through LoRA. Set --lora_r above 0.")


def check_lengths(model: Any, pairs: Pairs) -> None:
    config = causal_lm(model).config
    longest = int((pairs.lengths[:, 0] + pairs.lengths[:, 1:].max(1)).max())
    if longest > (limit := context_limit(config) or longest):
        raise UserError(
            f"A sequence has {longest} tokens, and the model scores at most {limit}. Set --max_length {limit}."
        )


def check_vocabulary(model: Any, pairs: Pairs) -> None:
    config = causal_lm(model).config
    if (largest := int(pairs.tokens.max())) >= (vocabulary := config.get_text_config().vocab_size):
        raise UserError(
            f"The data holds token {largest}, and the model has only {vocabulary}. Use the model's own tokenizer."
        )


@torch.no_grad()
def check_packed_path(placement: Placement, pairs: Pairs) -> None:
    """Holds the packed path against the model's own forward pass, on the starts of a few real pairs."""
    if not placement.scorer.is_packed:
        return
    sample = pairs[:3]
    sample = replace(sample, lengths=np.minimum(sample.lengths, _SAMPLE_LENGTHS))
    pack = build_pack(sample, placement.setup.world.device)
    gap = (placement.forward(pack).logps - placement.forward(pack, own_forward=True).logps).abs().mean().item()
    if not gap <= _TOLERANCE_NATS[placement.scorer.dtype]:
        raise UserError(
            f"The packed path is {gap:.3g} nats a token away from this model's own forward pass, so it is not used. "
            "Run with --scoring_path plain, and please report the model."
        )
