"""Writing the trained weights in the formats that plain transformers and peft load."""

from pathlib import Path
from typing import Any

import deepspeed
from torch import Tensor

from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import atomically, refuse_to_overwrite


def export_model(model: Any, tokenizer: Any, folder: Path, world: World, card: str | None) -> None:
    """Called by every rank. The weights are those that the forward pass uses, in its dtype."""
    is_adapter = hasattr(model, "peft_config")
    # Under ZeRO-3 the model's own state_dict holds empty tensors. One copy a parameter keeps tied weights tied.
    copies: dict[int, Tensor] = {}
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if is_adapter and not tensor.requires_grad:
            continue
        if id(tensor) not in copies:
            with deepspeed.zero.GatheredParameters(tensor):
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if world.rank == 0 else tensor
        state[name] = copies[id(tensor)]

    def write() -> None:
        refuse_to_overwrite(folder)
        try:
            with atomically(folder) as draft:
                model.save_pretrained(
                    draft, state_dict=state, **({"save_embedding_layers": False} if is_adapter else {})
                )
                if tokenizer is not None:
                    tokenizer.save_pretrained(draft)
                if card is not None:
                    (draft / "README.md").write_text(card, encoding="utf-8")
        except Exception as error:  # safetensors and tokenizers report a full disk in kinds of their own.
            raise UserError(f"Cannot write {folder}: {first_line(error)}. Make room, then try again.") from None

    world.on_first_rank(write)
