"""What must stop a run instead of training on wrong numbers."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fdpo_ds import PreferenceEngine, UserError
from tests import tiny
from tests.ranks import RankError, fdpo, on_ranks


def _step_above_the_rate():
    engine, pairs = PreferenceEngine(tiny.model(), learning_rate=5e-7), tiny.random_pairs(2)
    reference = engine.score(pairs)
    engine.placement.deepspeed.basic_optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.raises(UserError, match=r"learning rate of 0\.001, above the 5e-07"):
        engine.train_step(pairs, reference)
    return torch.equal(engine.score(pairs), reference)


def test_a_rate_above_the_one_asked_for_is_never_applied():
    assert on_ranks(1, _step_above_the_rate) == [True]


def _step_on_nan(placement, stage):
    model, pairs = tiny.model(), tiny.random_pairs(4)
    options = {"weight_placement": placement, "learning_rate": 0.1, "dtype": "bfloat16"}
    engine = PreferenceEngine(model, {"zero_optimization": {"stage": stage}}, **options)
    before = engine.score(pairs)
    assert engine.train_step(pairs, before.index_fill(0, torch.tensor([1]), torch.nan))["grad_norm"] == torch.inf
    unchanged = torch.equal(engine.score(pairs), before)
    return unchanged, engine.train_step(pairs, before)["grad_norm"] > 0


@pytest.mark.parametrize(("placement", "stage"), [("gathered", 3), ("gathered", 1), ("sharded", 3), ("sharded", 2)])
def test_a_nan_gradient_is_never_applied(placement, stage):
    assert on_ranks(2, _step_on_nan, placement, stage) == [(True, True)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target_modules": "q_proj,v_prj"}, "no layer v_prj. Did you mean v_proj?"),
        ({"model_name_or_path": "./nowhere"}, "no model folder ./nowhere"),
        ({"model_name_or_path": "."}, "not a model"),
        ({"eval_steps": 5}, "no split 'test'"),
    ],
)
def test_mistakes_show_before_the_reference_pass(settings, message, model_dir, data_file):
    with pytest.raises(RankError, match=f"Error: .*{message}"):
        fdpo("train", ranks=2, **{"model_name_or_path": model_dir, "dataset_name": data_file} | settings)
    assert not Path("cache/reference").exists()


def test_sequences_past_the_models_context(data_file, tmp_path):
    folder = tiny.save_model(tmp_path / "gpt2", "gpt2", n_positions=16, num_key_value_heads=..., intermediate_size=...)
    with pytest.raises(RankError, match="Set --max_length 16"):
        fdpo("train", model_name_or_path=folder, dataset_name=data_file)


def test_missing_weights_are_not_made_up(data_file, tmp_path):
    folder = tiny.save_model(tmp_path / "headless")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items() if "lm_head" not in name},
        folder / "model.safetensors",
    )
    with pytest.raises(RankError, match=r"lacks 1 weights, such as lm_head\.weight"):
        fdpo("train", model_name_or_path=folder, dataset_name=data_file)


def test_an_adapter_with_missing_weights_is_refused(model_dir, data_file):
    tiny.with_lora(AutoModelForCausalLM.from_pretrained(model_dir)).save_pretrained("sft")
    weights = load_file("sft/adapter_model.safetensors")
    save_file(
        {name: weights[name].clone() for name in weights if "q_proj" not in name}, "sft/adapter_model.safetensors"
    )
    with pytest.raises(RankError, match=r"Error: Cannot load the adapter .*missing adapter keys"):
        fdpo("train", model_name_or_path="sft", dataset_name=data_file, report_to="none")
