"""Knowing a run again under a later release, which has more settings and other defaults."""

from typing import Any

from fdpo_ds.engine.settings import TrainSettings

FIRST_DEFAULTS: dict[str, Any] = {
    "model_name_or_path": None,
    "trust_remote_code": False,
    "chat_template_path": None,
    "prompt_columns": [],
    "chosen_column": None,
    "rejected_column": None,
    "response_columns": [],
    "label_column": None,
    "label_values": [],
    "ignore_columns": [],
    "wrap_as_chat": False,
    "chat_template_kwargs": {},
    "max_length": 2048,
    "dataset_name": [],
    "dataset_config": None,
    "dataset_train_split": "train",
    "dataset_test_split": None,
    "validation_size": None,
    "ref_model_name_or_path": None,
    "num_train_epochs": 1.0,
    "max_steps": -1,
    "global_batch_size": 64,
    "group_by_prompt": False,
    "seed": 42,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_modules": ["all-linear"],
    "lora_modules_to_save": [],
    "load_in_4bit": False,
    "divergence": "squaredpo",
    "beta": 0.01,
    "f_alpha_divergence_coef": 0.5,
    "label_smoothing": 0.0,
    "nll_weight": 0.0,
    "learning_rate": 5e-07,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.0,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-08,
    "max_grad_norm": 1.0,
    "dtype": "auto",
    "scoring_path": "auto",
    "drop_highest_ches": 0.0,
    "track_pairs": "all",
}
"""Those of the first release. Never edit them: they are part of the name of every default folder."""


def _recipe(settings: TrainSettings) -> dict[str, Any]:
    return settings.recipe() | {"track_pairs": settings.track_pairs}


def folder_key(settings: TrainSettings) -> dict[str, Any]:
    """What names the default folder. It follows from the command alone, whatever today's defaults are."""
    key = FIRST_DEFAULTS | {name: value for name, value in _recipe(settings).items() if name in settings.given()}
    return key | {"track_pairs": None} if key["track_pairs"] == "all" else key


def deciding_settings(settings: TrainSettings) -> dict[str, Any]:
    """Later settings are left out at their defaults, so that a run equals one from before they existed."""
    defaults = settings.parse({}).recipe()
    return {
        name: value for name, value in settings.recipe().items() if name in FIRST_DEFAULTS or value != defaults[name]
    }


def with_run_defaults(settings: TrainSettings, record: dict[str, Any]) -> TrainSettings:
    """What was left unset when the run began, and still is, keeps the value that it had. `record` may be empty."""
    stored, now = record.get("settings", {}), _recipe(settings)
    if "given" in record:
        unset = stored.keys() - set(record["given"])
    else:
        unset = {name for name, value in FIRST_DEFAULTS.items() if name in stored and stored[name] == value}
    return settings.with_defaults(**{name: stored[name] for name in unset & now.keys() if stored[name] != now[name]})
