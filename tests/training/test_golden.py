"""A refactor must leave these curves as they are. FDPO_UPDATE_GOLDEN=1 rewrites them, for a change that is meant."""

import json
import os
from pathlib import Path

import pytest

from tests import tiny
from tests.ranks import fdpo

GOLDEN = Path(__file__).with_name("golden.json")
RUNS = {
    "squaredpo": {"divergence": "squaredpo"},
    "dpo_all_weights": {"divergence": "dpo", "lora_r": 0},
    "chipo_chat": {"divergence": "chipo", "wrap_as_chat": True, "lr_scheduler_type": "cosine", "warmup_steps": 2},
}


def test_the_loss_curves_are_the_golden_ones(common):
    settings = {"beta": 0.1, "learning_rate": 3e-4, "adam_epsilon": 1e-5, "global_batch_size": 4, "max_steps": 9}
    runs = [own | {"output_dir": name} for name, own in RUNS.items()]
    fdpo("train", *runs, report_to="none", dtype="float32", track_pairs=0, **settings, **common)
    curves = {
        f"{name} {metric}": [round(step[metric], 6) for step in tiny.read_jsonl(f"{name}/metrics.jsonl")]
        for name in RUNS
        for metric in ("loss", "grad_norm")
    }
    if os.getenv("FDPO_UPDATE_GOLDEN"):
        GOLDEN.write_text(json.dumps(curves).replace("], ", "],\n ") + "\n")
    # CPUs differ in the order of their sums.
    assert curves == {name: pytest.approx(curve, rel=1e-4) for name, curve in json.loads(GOLDEN.read_text()).items()}
