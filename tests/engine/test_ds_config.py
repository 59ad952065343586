import json
from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import TrainSettings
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


def test_warm_up_from_flags_and_from_the_file(common):
    schedule = {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 2e-4, "warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"},
    }
    Path("ds.json").write_text(json.dumps({"scheduler": schedule}))
    fdpo(
        "train", {"output_dir": "flags", "warmup_steps": 0.5}, {"output_dir": "file", "deepspeed": "ds.json"}, **common
    )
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
