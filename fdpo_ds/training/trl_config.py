"""Translates a YAML file for `trl dpo` into our settings.

Every key is either honoured, known to change nothing, or refused by name. The tables below are facts about TRL, and
tests/training/test_trl_config.py checks them against the installed TRL's config classes.
"""

import logging
import re
from typing import Any

from pydantic import ConfigDict, Field, PositiveInt

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.schema import Settings
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.model.settings import PEFT_DEFAULT_TARGETS, LoraSettings
from fdpo_ds.objective.settings import loss_types
from fdpo_ds.training.settings import TrainSettings

log = logging.getLogger(__name__)

_DEFAULTS = {"beta": 0.1, "learning_rate": 1e-6, "num_train_epochs": 3, "max_length": 1024}
"""TRL's defaults for the settings that both programs have, where ours differ."""
_NO_LIMIT = 2**30
_DIVERGENCES = {"reverse_kl": "dpo", "forward_kl": "forward_kl", "js_divergence": "js", "alpha_divergence": "alpha"}
_BATCH_KEYS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
}
"""TRL's keys for the batch size, and what a DeepSpeed file calls them."""
_DERIVED_FROM = {"divergence": {"f_divergence_type"}, "global_batch_size": set(_BATCH_KEYS)}
"""Our settings that are computed from keys of TRL, so that a file may contradict itself by giving both."""
_SPLITS_BATCHES = re.compile(r"split_batches\W+(?!false)\w", re.IGNORECASE)
"""Finds split_batches turned on in accelerator_config, whether that is a YAML section or JSON text."""
_OFF = (None, False)
_PLAIN_DPO: dict[str, tuple[Any, ...]] = {
    "discopop_tau": (0.05,),
    "ld_alpha": (1,),
    "loss_type": ("sigmoid", ["sigmoid"]),
    "rpo_alpha": (0,),
    "use_weighting": (False,),
}
"""These values change nothing. They are left unset, so that stating them does not give a run another folder."""
_SMOOTHED_ONLY_HERE = {"sigmoid", "sigmoid_norm"}
"""The losses to which we apply label_smoothing and TRL does not."""
_ALLOWED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """auto_find_batch_size chat_template dataloader_drop_last datasets env fp16 fp16_full_eval
        group_by_length ignore_data_skip label_smoothing_factor load_best_model_at_end
        load_in_8bit lora_target_parameters lr_scheduler_kwargs max_completion_length
        max_prompt_length model_init_kwargs neftune_noise_alpha optim_args optim_target_modules
        parallelism_config reference_free router_aux_loss_coef sync_ref_model
        test_split_size use_dora use_rslora""".split(),  # noqa: SIM905
        (*_OFF, {}, []),
    ),
    "bnb_4bit_quant_type": ("nf4",),
    "data_seed": (None,),
    "disable_dropout": (True,),
    "lora_task_type": ("CAUSAL_LM",),
    "model_revision": ("main", None),
    "optim": ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit"),
    "resume_from_checkpoint": (*_OFF, True),
    "train_sampling_strategy": ("random",),
    "truncation_mode": ("keep_start",),
}
"""For each of these keys, any other value would change the result in a way that is not supported."""
_HINTS = {
    "chat_template": "use chat_template_path",
    "data_seed": "seed decides the order",
    "datasets": "list the data under dataset_name",
    "disable_dropout": "only LoRA has dropout here, through the flag --lora_dropout",
    "env": "export the variables",
    "fp16": "use bf16",
    "max_completion_length": "only max_length truncates",
    "max_prompt_length": "only max_length truncates",
    "resume_from_checkpoint": "the same command continues a run by itself",
}
_NO_EFFECT = frozenset(
    """accelerator_config activation_checkpointing activation_checkpointing_kwargs
    activation_offloading attn_implementation average_tokens_across_devices batch_eval_metrics
    bf16_full_eval bnb_4bit_quant_storage dataset_num_proc dataset_streaming debug disable_tqdm
    do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps
    eval_delay eval_do_concat_batches eval_on_start eval_use_gather_object fsdp fsdp_config
    gradient_checkpointing_kwargs greater_is_better half_precision_backend ignore_bias_buffers
    include_for_metrics include_num_input_tokens_seen label_names length_column_name
    liger_kernel_config local_rank metric_for_best_model overwrite_output_dir pad_to_multiple_of
    pad_token padding_free per_device_eval_batch_size prediction_loss_only project push_to_hub
    ref_model_mixup_alpha ref_model_sync_steps remove_unused_columns
    restore_callback_states_from_checkpoint save_on_each_node save_only_model save_safetensors
    skip_memory_metrics streaming tf32 use_cache use_cpu use_liger_kernel use_liger_loss""".split()  # noqa: SIM905
)
_NO_EFFECT_PREFIXES = ("dataloader_", "ddp_", "hub_", "log_", "logging_", "precompute_ref_", "torch_", "trackio_")


class _Translated(Settings):
    """TRL's keys that are translated into settings of ours with other names. The defaults are TRL's."""

    model_config = ConfigDict(extra="ignore")

    per_device_train_batch_size: PositiveInt = 8
    gradient_accumulation_steps: PositiveInt = 1
    f_divergence_type: str = "reverse_kl"
    use_peft: bool | None = None
    use_bnb_nested_quant: bool = False
    bf16: bool | None = None
    torch_dtype: str | None = None
    warmup_ratio: float | None = Field(None, ge=0, lt=1)
    # YAML reads a bare `no` as false.
    eval_strategy: str | bool | None = None
    evaluation_strategy: str | bool | None = None
    save_strategy: str | bool = "steps"
    logging_steps: float = 10


def is_trl_key(key: Any) -> bool:
    """Whether this is a key of TRL's that is not also one of our settings."""
    known = key in _Translated.model_fields or key in _ALLOWED or key in _NO_EFFECT
    return known or str(key).startswith(_NO_EFFECT_PREFIXES)


def refuse_trl_keys(values: dict[str, Any], origin: str, way_to_keep: str) -> None:
    """Guessing from one key that a file is TRL's would silently change all other defaults, so this raises instead."""
    if keys := list(filter(is_trl_key, values)):
        raise UserError(
            f"{origin} has keys that only TRL has: {', '.join(keys)}. Remove them to keep this program's defaults "
            f"(SquaredPO with LoRA), or {way_to_keep}."
        )


def from_trl(
    values: dict[str, Any], ranks: int, file: DeepSpeedFile, origin: str, flagged_losses: list[str] | None = None
) -> dict[str, Any]:
    """Our settings for the file's `values`, when it runs on `ranks` ranks. `origin` names the file in messages.

    `flagged_losses` will replace the file's loss_type, so they decide which of its other keys apply.
    """
    losses = loss_types(flagged_losses or values.get("loss_type") or "sigmoid")
    trl = _Translated.parse(values, f"{origin}: ")
    _refuse_unsupported(values, trl, losses, origin)
    _check_batch(trl.given(), file, origin)
    stated = {key: value for key, value in values.items() if not is_trl_key(key) and value is not None}
    neutral = _PLAIN_DPO | {"loss_weights": ([1] * len(losses),)}
    stated = {key: value for key, value in stated.items() if value not in neutral.get(key, ())}
    own = _with_periods(_with_adapter(_with_schedule(stated, trl, file), trl), trl, origin)
    if "discopop" not in losses:
        own.pop("discopop_tau", None)
    own |= {"max_length": _NO_LIMIT} if values.get("max_length", 0) is None else {}
    own["dtype"] = _dtype(own.get("dtype", trl.torch_dtype), trl.bf16)
    own["report_to"] = _tracker(own.get("report_to", "mlflow"))
    batch = trl.per_device_train_batch_size * trl.gradient_accumulation_steps * ranks
    for name, value in {"divergence": _DIVERGENCES[trl.f_divergence_type], "global_batch_size": batch}.items():
        if own.setdefault(name, value) != value and (keys := _DERIVED_FROM[name] & values.keys()):
            raise UserError(f"{origin}: {name} contradicts {' and '.join(sorted(keys))}. Keep one.")

    overruled = [key for key in stated if key not in ("dtype", "report_to") and own.get(key, 0) != stated[key]]
    log.info("%s is read as TRL reads it, with TRL's defaults. Flags win over it.", origin)
    if overruled:
        log.info("As in TRL, other keys of the file override or disable these: %s.", ", ".join(overruled))
    if unused := [key for key in values if is_trl_key(key) and key not in (*_Translated.model_fields, *_ALLOWED)]:
        log.info("These keys have no effect here: %s.", ", ".join(unused))
    return _DEFAULTS | own


def _tracker(stated: Any) -> str:
    names = [str(name) for name in (stated if isinstance(stated, list) else [stated])]
    if set(names) <= {"none", "False"}:
        return "none"
    if others := [name for name in names if name != "mlflow"]:
        log.warning(
            "report_to: nothing is sent to %s. The run logs to MLflow instead; --report_to none turns that off.",
            ", ".join(others),
        )
    return "mlflow"


def _check_batch(values: dict[str, Any], file: DeepSpeedFile, origin: str) -> None:
    """Refuses a DeepSpeed file that states another batch size, as transformers does."""
    for key, path in _BATCH_KEYS.items():
        if key in values and file.get(path, values[key]) != values[key]:
            raise UserError(
                f"{file.name}: {path} = {file.get(path)} contradicts {key}: {values[key]} in {origin}. "
                'Make them agree, or write "auto".'
            )


def _with_adapter(own: dict[str, Any], trl: _Translated) -> dict[str, Any]:
    if trl.use_peft:
        # TRL turns all dropout off, the adapter's too.
        return {"lora_r": 16, "lora_target_modules": [PEFT_DEFAULT_TARGETS]} | own | {"lora_dropout": 0}
    return {key: value for key, value in own.items() if key not in LoraSettings.model_fields} | {"lora_r": 0}


def _with_schedule(own: dict[str, Any], trl: _Translated, file: DeepSpeedFile) -> dict[str, Any]:
    own = dict(own)
    warmup = own.pop("warmup_steps", 0) or trl.warmup_ratio
    if file.get("scheduler"):
        own.pop("lr_scheduler_type", None)
    # In transformers, the schedule `constant` ignores the warm-up. Only constant_with_warmup has one.
    return own | ({"warmup_steps": warmup} if warmup and own.get("lr_scheduler_type") != "constant" else {})


def _refuse_unsupported(values: dict[str, Any], trl: _Translated, losses: list[str], origin: str) -> None:
    refused = {key: _HINTS.get(key) for key in values if key in _ALLOWED and values[key] not in _ALLOWED[key]}
    if values.get("data_seed") == values.get("seed", TrainSettings.model_fields["seed"].default):
        refused.pop("data_seed", None)
    if trl.f_divergence_type not in _DIVERGENCES:
        refused["f_divergence_type"] = f"choose from {', '.join(_DIVERGENCES)}, or use divergence"
    if values.get("label_smoothing") and (ignoring := sorted(_SMOOTHED_ONLY_HERE.intersection(losses))):
        refused["label_smoothing"] = f"TRL 1.21 ignores it for {ignoring[0]}; the flag --label_smoothing applies it"
    if values.get("load_in_4bit") and not trl.use_bnb_nested_quant:
        refused["use_bnb_nested_quant"] = "4-bit weights are always nested here: set it to true"
    if _SPLITS_BATCHES.search(str(values.get("accelerator_config"))):
        refused["accelerator_config"] = "split_batches changes the batch: use global_batch_size"
    if refused:
        listing = "; ".join(key + (f" ({hint})" if hint else "") for key, hint in refused.items())
        raise UserError(
            f"{origin}: as set, these would change the result and are not supported: {listing}. Remove or change them."
        )


def _dtype(stated: str | None, bf16: bool | None) -> str:
    """In TRL, float32 weights still compute in bfloat16 unless bf16 is false, so bf16 decides for them."""
    if stated not in (None, "auto", "float32"):
        return stated or ""
    return {True: "bfloat16", False: "float32", None: "auto"}[bf16]


def _with_periods(own: dict[str, Any], trl: _Translated, origin: str) -> dict[str, Any]:
    """Sets eval_steps, save_steps and the validation split as TRL's two strategies imply."""
    own, strategy = dict(own), trl.eval_strategy or trl.evaluation_strategy or "no"
    if strategy not in ("no", "steps", "epoch"):
        raise UserError(f"{origin}: eval_strategy must be no, steps or epoch.")
    periods = {
        "eval_steps": strategy == "steps" and own.pop("eval_steps", trl.logging_steps),
        "save_steps": trl.save_strategy == "steps" and own.pop("save_steps", None),
    }
    for name, period in periods.items():
        own.pop(name, None)
        # TRL reads a period under 1 as a share of the run. Here, the end of each epoch takes its place.
        if period and not (isinstance(period, float) and period < 1):
            own[name] = period
    if strategy == "no":
        own.pop("dataset_test_split", None)
    elif "validation_size" not in own:
        own.setdefault("dataset_test_split", "test")
    return own
