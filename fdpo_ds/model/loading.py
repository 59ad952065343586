"""Building a model from its files, with the adapter that the settings ask for."""

from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from fdpo_ds.errors import UserError, first_line, suggestion
from fdpo_ds.model.files import ModelFiles
from fdpo_ds.model.settings import LoraSettings


def load_model(files: ModelFiles, dtype: torch.dtype, lora: LoraSettings | None = None, seed: int = 0) -> Any:
    """A policy to train or, without `lora`, a frozen model to score with."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            files.base, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load the weights of {files.base_name}: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{files.base_name} lacks {len(missing)} weights, such as {missing[0]}, which would be random. "
            "Give a whole causal language model."
        )
    model.name_or_path = model.config.name_or_path = files.base_name
    if files.adapter:
        config = _saved_adapter(files, lora)
        return PeftModel.from_pretrained(
            model, files.adapter, config=config, is_trainable=lora is not None, torch_device="cpu"
        )
    # Seeded here, so that the adapter starts the same whatever ran before and however the model was loaded.
    torch.manual_seed(seed)
    return _with_new_adapter(model, lora)


def outline_model(files: ModelFiles, lora: LoraSettings | None = None) -> Any:
    """The same model without weights: enough to check settings and to plan memory, in a moment."""
    try:
        config = AutoConfig.from_pretrained(files.base, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{files.base_name} is not a causal language model that can be loaded: {first_line(error)}"
        ) from None
    with torch.device("meta"):
        if files.adapter:
            return get_peft_model(model, _saved_adapter(files, lora))
        return _with_new_adapter(model, lora)


def _with_new_adapter(model: Any, lora: LoraSettings | None) -> Any:
    if lora is None or lora.lora_r == 0:
        return model.requires_grad_(lora is not None)
    targets = lora.lora_target_modules
    names = [name for name, _ in model.named_modules()]
    for target in targets:
        # PEFT is content if any one target matches.
        if targets != ["all-linear"] and not any(f".{name}".endswith(f".{target}") for name in names):
            endings = {name.rpartition(".")[2] for name in names}
            raise UserError(f"--lora_target_modules: the model has no layer {target}.{suggestion(target, endings)}")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.lora_r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
    )
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UserError(f"--lora_target_modules {' '.join(targets)}: {first_line(error)}") from None


def _saved_adapter(files: ModelFiles, lora: LoraSettings | None) -> Any:
    config = PeftConfig.from_pretrained(str(files.adapter))
    if not isinstance(config, LoraConfig):
        raise UserError(f"{files.adapter} is a {config.peft_type} adapter. Only LoRA is supported: merge it first.")
    config.inference_mode = lora is None
    config.base_model_name_or_path = files.base_name
    if lora is not None:
        saved = {"lora_r": config.r, "lora_alpha": config.lora_alpha}
        for name in lora.model_fields_set & saved.keys():
            if getattr(lora, name) != saved[name]:
                raise UserError(
                    f"--{name} {getattr(lora, name)} contradicts the adapter {files.adapter}, which has {saved[name]}. "
                    "Training continues that adapter: drop the flag, or merge the adapter into its base first."
                )
        config.lora_dropout = lora.lora_dropout
    return config
