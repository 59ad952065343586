"""The DeepSpeed internals that fdpo_ds relies on."""

import torch
from deepspeed.comm.torch import build_shm_op
from transformers import AutoModelForCausalLM

from fdpo_ds import PreferenceEngine, sharded_loading
from fdpo_ds.engine import zero
from fdpo_ds.model.footprint import Footprint
from tests import tiny
from tests.ranks import on_ranks


def _internals(folder):
    compiles_nothing = build_shm_op() is None
    with sharded_loading(None, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(folder)
    weight = model.lm_head.weight
    at_load = (
        zero.is_sharded(model),
        weight.numel(),
        weight.ds_tensor.numel(),
        tuple(weight.ds_shape),
        Footprint.of(model).weights,
    )
    later = AutoModelForCausalLM.from_pretrained(folder)
    engine = PreferenceEngine(model, dtype="float32")
    return compiles_nothing, at_load, zero.is_sharded(later), engine.placement.deepspeed.optimizer.loss_scale


def test_internals(model_dir):
    at_load = (True, 0, tiny.VOCABULARY * 32 // 2, (tiny.VOCABULARY, 32), tiny.model().num_parameters())
    assert on_ranks(2, _internals, model_dir) == [(True, at_load, False, zero.LOSS_SCALE)] * 2
