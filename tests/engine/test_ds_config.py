import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from deepspeed.runtime import lr_schedules

from fdpo_ds import UserError
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.training.settings import TrainSettings
from tests import tiny
from tests.ranks import RankError, fdpo

AUTO = dict.fromkeys
TRAINER_STYLE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": AUTO(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": AUTO(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
        **AUTO(["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"),
    },
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
    **AUTO(
        ["gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"],
        "auto",
    ),
}


@pytest.fixture
def common(common):
    return common | {"report_to": "none", "learning_rate": 1e-3, "max_steps": 4}


def column(folder, name):
    return [step[name] for step in tiny.read_jsonl(f"{folder}/metrics.jsonl")]


def test_a_hugging_face_file_gives_the_same_run(common):
    Path("hf.json").write_text(json.dumps(TRAINER_STYLE))
    runs = [{"output_dir": "bare"}, {"output_dir": "hf", "deepspeed": "hf.json"}]
    runs.append({"output_dir": "sharded", "deepspeed": "hf.json", "weight_placement": "sharded"})
    fdpo("train", *runs, ranks=2, **common)
    for folder in ("hf", "sharded"):
        assert column(folder, "loss") == pytest.approx(column("bare", "loss"), abs=1e-6)
        assert column(folder, "learning_rate") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def rates(scheduler, learning_rate, steps):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=learning_rate)
    schedule = getattr(lr_schedules, scheduler["type"])(optimizer, **scheduler["params"])
    return [(optimizer.param_groups[0]["lr"], schedule.step())[0] for _ in range(steps)]


@pytest.mark.parametrize("warmup", [1, 3, 0.25])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"]),
        ("WarmupDecayLR", ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]),
        ("WarmupCosineLR", ["warmup_num_steps", "total_num_steps"]),
    ],
)
def test_auto_means_what_transformers_fills_in(kind, params, warmup):
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    given = {"learning_rate": 5e-7, "warmup_steps": warmup, "max_grad_norm": 0.3, "weight_decay": 0.2}
    given |= {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-5}
    values = TRAINER_STYLE | {"scheduler": {"type": kind, "params": AUTO(params, "auto")}}
    arguments = TrainingArguments("out", use_cpu=True, gradient_accumulation_steps=3, **given)
    theirs = HfTrainerDeepSpeedConfig(values)
    unset_hf_deepspeed_config()
    theirs.trainer_config_process(arguments)
    theirs.trainer_config_finalize(arguments, SimpleNamespace(config=SimpleNamespace(hidden_size=8)), 10)
    assert '"auto"' not in json.dumps(theirs.config)

    file = DeepSpeedFile.read(values)
    ours = file.reconcile(TrainSettings(global_batch_size=24, dtype="float32", **given), ranks=1)
    filled = DeepSpeedFile.read(theirs.config).reconcile(TrainSettings(), ranks=1)
    assert filled.given() | {"warmup_steps": warmup} == ours.given()
    applied = rates(file.scheduler(ours, 10), ours.learning_rate, 10)
    assert applied == rates(theirs.config["scheduler"], 5e-7, 10)
    assert max(applied) == pytest.approx(5e-7, rel=1e-9)


def test_clipping_is_only_turned_off_on_purpose():
    file = DeepSpeedFile.read({"gradient_clipping": 0})
    for given in ({"max_grad_norm": 0}, {"divergence": "dpo"}, {"divergence": "js"}):
        file.check_clipping(TrainSettings(**given))
        assert file.reconcile(TrainSettings(**given), ranks=1).max_grad_norm == 0
    for divergence in ("squaredpo", "chipo", "forward_kl", "alpha", "log(t)**2/2"):
        with pytest.raises(UserError, match="confirm it with --max_grad_norm 0"):
            file.check_clipping(TrainSettings(divergence=divergence))


def test_warm_up_from_flags_and_from_the_file(common):
    schedule = {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 2e-4, "warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"},
    }
    Path("ds.json").write_text(json.dumps({"scheduler": schedule}))
    Path("hf.json").write_text(json.dumps(TRAINER_STYLE))
    runs = [{"output_dir": "flags", "warmup_steps": 0.5}, {"output_dir": "file", "deepspeed": "ds.json"}]
    runs.append({"output_dir": "auto", "deepspeed": "hf.json", "warmup_steps": 2, "learning_rate": 5e-7})
    fdpo("train", *runs, **common)
    assert column("auto", "learning_rate") == pytest.approx([0, 0, 5e-7, 5e-7])
    assert column("flags", "learning_rate") == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    # DeepSpeed's schedules repeat their first value.
    assert column("file", "learning_rate") == pytest.approx([2e-4, 2e-4, 6e-4, 1e-3])


def test_the_files_values_replace_defaults():
    values = {
        "gradient_clipping": 0.5,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 0.1, "betas": [0.8, 0.9]}},
    }
    values |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    settings = DeepSpeedFile.read(values).reconcile(TrainSettings(learning_rate=0.1), ranks=4)
    assert (settings.max_grad_norm, settings.dtype, settings.adam_beta2, settings.global_batch_size) == (
        0.5,
        "bfloat16",
        0.9,
        24,
    )


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ({"gradient_clipping": 0.5}, {"max_grad_norm": 1}, "gradient_clipping = 0.5 contradicts --max_grad_norm 1"),
        (
            {"train_batch_size": 32},
            {"global_batch_size": 64},
            "train_batch_size = 32 contradicts --global_batch_size 64",
        ),
        ({"bf16": {"enabled": True}}, {"dtype": "float32"}, "bf16.enabled = true contradicts --dtype float32"),
        ({"optimizer": {"params": {"lr": 0.1}}}, {"learning_rate": 0.2}, "lr = 0.1 contradicts --learning_rate 0.2"),
        (
            {"scheduler": {"type": "WarmupLR"}},
            {"lr_scheduler_type": "cosine"},
            "WarmupLR contradicts --lr_scheduler_type cosine",
        ),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-6}}}, {}, "0 to the learning rate, 5e-07"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": [0]}}}, {}, "0 to the learning rate"),
        ({"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 2}}}, {}, "must be from 0 to 1"),
        ({"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_min_lr": 0}}}, {}, "WarmupCosineLR takes"),
        ({"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": 5}}}, {}, "= 5 is not supported"),
        ({"optimizer": {"params": {"betas": 0.9}}}, {}, "must be two numbers"),
        ({"bf16": {"enabled": "false"}}, {}, "bf16.enabled is 'false'. Write true"),
        ({"fp16": {"enabled": True}}, {}, "fp16.enabled is not supported"),
        ({"optimizer": {"type": "Lamb"}}, {}, "must be AdamW"),
        ({"zero_optimization": {"stage": 4}}, {}, "stage is 4"),
    ],
)
def test_contradictions_name_both_sides(values, flags, message):
    with pytest.raises(UserError, match=message):
        DeepSpeedFile.read(values).reconcile(TrainSettings(**flags), ranks=1)


def test_a_misspelt_key_fails_before_the_reference_pass(common):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3, "overlap_com": True}}))
    with pytest.raises(RankError, match=r"Error: ds\.json.*overlap_com"):
        fdpo("train", deepspeed="ds.json", **common)
    assert not Path("cache/reference").exists()
