"""What is checked before a model scores anything, so that it never trains on wrong numbers."""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import deepspeed
import pydantic
import torch
from torch import Tensor

from fdpo_ds.data.pack import Pack, build_pack
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.placement import Placement
from fdpo_ds.engine.settings import MemorySettings
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.model.agreement import LOGPS, Outcome, Yardstick, sample_pairs
from fdpo_ds.model.families import causal_lm, context_limit, is_quantized
from fdpo_ds.model.kernels import Kernels
from fdpo_ds.model.selection import confirm

_GRADIENT_SAMPLE = 4096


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


def confirm_kernels(placement: Placement, pairs: Pairs) -> None:
    """Leaves the scorer with the pieces that give the model's own log-probs and, if it trains, gradients."""
    scorer, world = placement.scorer, placement.setup.world
    if not (chosen := scorer.kernels).is_packed:
        return
    sample = sample_pairs(scorer.model, [ids for position in range(min(4, len(pairs))) for ids in pairs.ids(position)])
    with torch.inference_mode(False), placement.products():
        run = partial(_outcome, placement, build_pack(sample, world.device))
        yardstick = Yardstick(scorer.model, scorer.dtype, partial(run, own_forward=True), world.first_problem)

        def objection(candidate: Kernels) -> str | None:
            scorer.use(candidate)
            return yardstick.objection(run)

        scorer.use(confirm(chosen, objection))


def _outcome(placement: Placement, pack: Pack, own_forward: bool = False) -> Outcome:
    scorer, samples = placement.scorer, {}
    trainable = {name: weight for name, weight in scorer.model.named_parameters() if weight.requires_grad}

    def intercept(name: str, gradient: Tensor) -> Tensor:
        """Keeps a sample, since whole gradients would double the memory, and leaves zeros for the optimizer."""
        samples[name] = gradient.flatten()[:: gradient.numel() // _GRADIENT_SAMPLE | 1].clone()
        return torch.zeros_like(gradient)

    with ExitStack() as stack, torch.set_grad_enabled(bool(trainable)):
        for name, weight in trainable.items():
            stack.enter_context(weight.register_hook(partial(intercept, name)))
        # A model's own layers save views of their weights, which would keep a sharded model gathered.
        checkpointed = len(scorer.layers) if placement.in_lockstep else 0
        scored = placement.forward(pack, checkpointed_layers=checkpointed, own_forward=own_forward)
        if trainable:
            placement.backward(scored.logps.sum())

    kinds = defaultdict(list)
    for name in filter(samples.__contains__, trainable):
        kinds[re.sub(r".*\.\d+\.", "", name)].append(samples[name])
    gradients = {f"gradients of {kind}": torch.cat(parts) for kind, parts in kinds.items()}
    return {LOGPS: scored.logps, "hidden states": scored.states} | gradients
