"""Writing the trained weights in the formats that plain transformers and peft load."""

from pathlib import Path
from typing import Any

import deepspeed
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter

from fdpo_ds.common.errors import UserError
from fdpo_ds.engine.world import World
from fdpo_ds.model.provenance import base_hash, record_base
from fdpo_ds.model.saving import new_model_folder, refuse_non_finite, save_tokenizer

_OTHER_WEIGHTS = "other_weights.safetensors"


def export_model(model: Any, tokenizer: Any, folder: Path, world: World, card: str | None) -> None:
    """Called by every rank. The weights are those that the forward pass uses, in its dtype."""
    is_adapter = hasattr(model, "peft_config")
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    outside: list[str] = []
    if is_adapter:
        own = _adapter_ids(model, tensors)
        tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) in own or tensor.requires_grad}
        outside = list({id(tensor): name for name, tensor in tensors.items() if id(tensor) not in own}.values())
    state = _whole(tensors, world)

    def write() -> None:
        # A buffer, such as a mask, may be infinite on purpose.
        refuse_non_finite(((name, state[name]) for name in state if isinstance(tensors[name], Parameter)), folder)
        with new_model_folder(folder) as staged:
            model.save_pretrained(staged, state_dict=state, **({"save_embedding_layers": False} if is_adapter else {}))
            if is_adapter:
                _record_base(model, staged)
            if outside:
                save_file({name: state[name].contiguous() for name in outside}, staged / _OTHER_WEIGHTS)
            if tokenizer is not None:
                save_tokenizer(tokenizer, model, staged)
            if card is not None:
                (staged / "README.md").write_text(card, encoding="utf-8")
        if outside:
            raise UserError(
                f"{outside[0]} is trained but is no part of the adapter, so PEFT will not load it from {folder}. "
                f"Such weights were saved to {_OTHER_WEIGHTS} there: load them with load_state_dict(strict=False), "
                "and list their layers in modules_to_save next time."
            )

    world.on_rank_0(write)


def _adapter_ids(model: Any, tensors: dict[str, Tensor]) -> set[int]:
    """Those that PEFT saves, whether they are trained or frozen."""
    parts = (get_peft_model_state_dict(model, tensors, name, save_embedding_layers=False) for name in model.peft_config)
    return {id(tensor) for part in parts for tensor in part.values()}


def _whole(tensors: dict[str, Tensor], world: World) -> dict[str, Tensor]:
    """Under ZeRO-3 the model's own tensors are empty. Copying each one once keeps tied weights tied."""
    copies: dict[int, Tensor] = {}
    for tensor in tensors.values():
        if id(tensor) not in copies:
            with deepspeed.zero.GatheredParameters(tensor):
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if world.rank == 0 else tensor
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def _record_base(model: Any, adapter: Path) -> None:
    if files := getattr(model, "loaded_from", None):
        record_base(adapter, files.base, files.base_fingerprint)
    elif model.name_or_path and ((base := Path(model.name_or_path)) / "config.json").exists():
        # The caller loaded it, from a folder.
        record_base(adapter, base, base_hash(base))
