"""The Triton kernels for LoRA, inside a model, against PEFT's own modules."""

import pytest
import torch

from fdpo_ds.model.kernels import Kernels
from fdpo_ds.model.projections import project, swiglu_mlp
from tests import tiny
from tests.model.test_scorer import gradients, scored, scorer_of

pytestmark = pytest.mark.gpu
ALL = Kernels(frozenset(["triton-mlp", "triton-dropout", "lora-first"]))


def mask(seed, probability, rows, columns):
    """The kernels' hash, in 64-bit integers."""

    def mixed(bits):
        bits = bits % 2**32
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        return (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32

    starts = mixed(torch.arange(rows) * 0x7FEB352D + seed)
    return mixed(starts[:, None] + torch.arange(columns) * 0x9E3779B9) >> 8 >= probability * 2**24


class SameMasks(torch.nn.Module):
    def __init__(self, probability):
        super().__init__()
        self.probability = probability

    def forward(self, x):
        kept = mask(int(torch.randint(2**31, ())), self.probability, *x.shape[-2:])
        return x * kept.to(x.device) / (1 - self.probability)


@pytest.mark.parametrize(
    ("dropout", "options"),
    [(0.0, {}), (0.3, {}), (0.3, {"r": 24, "alpha_pattern": {"up_proj": 3}}), (0.3, {"rank_pattern": {"up_proj": 3}})],
)
def test_outputs_and_gradients_are_pefts(dropout, options, monkeypatch):
    from fdpo_ds.model.kernels import lora

    # So that a small input has several programs along each side, and ragged last ones.
    monkeypatch.setattr(lora, "_COLUMNS_A_PROGRAM", 128)
    monkeypatch.setattr(lora, "_ROWS_A_PROGRAM", 64)
    base = tiny.model(hidden_size=72, intermediate_size=200, num_hidden_layers=1, mlp_bias=bool(options))
    model = tiny.with_lora(base, lora_dropout=dropout, **options).cuda().train()
    layer, x = base.model.layers[0], torch.randn(1, 70, 72, device="cuda", requires_grad=True)
    siblings = [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]

    def outcome(run):
        torch.manual_seed(0)
        x.grad, output = None, torch.cat(run(), -1)
        return output, gradients(model, output), x.grad

    def fused():
        if "rank_pattern" in options:
            return project(x, [*siblings, layer.mlp.gate_proj, layer.mlp.up_proj], ALL)
        return [*project(x, siblings, ALL), swiglu_mlp(layer.mlp, ALL, x)]

    ours = outcome(fused)
    for module in model.modules():
        if dropout and hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = SameMasks(dropout)
    rest = [layer.mlp.gate_proj, layer.mlp.up_proj] if "rank_pattern" in options else [layer.mlp]
    torch.testing.assert_close(ours, outcome(lambda: [module(x) for module in siblings + rest]), atol=2e-3, rtol=1e-4)


def test_masks_look_independent():
    kept, other = (mask(seed, 0.05, 1000, 1000).double() - 0.95 for seed in (7, 8))
    spread = (0.05 * 0.95) ** 0.5
    assert abs(kept.mean()) < 4 * spread / 1000
    for neighbour in (other, kept.roll(1, 0), kept.roll(1, 1), kept.roll(64, 1)):
        assert abs((kept * neighbour).mean()) < 4 * spread**2 / 1000
    for side in (0, 1):
        assert kept.mean(side).std().item() == pytest.approx(spread / 1000**0.5, rel=0.1)


def test_a_recomputed_layer_draws_the_same_masks():
    model = tiny.with_lora(tiny.model(), lora_dropout=0.3).cuda()
    scorer, results = scorer_of(model).train(), []
    assert "triton-dropout" in scorer.kernels
    for seed, layers in ((0, 0), (0, 2), (1, 0)):
        torch.manual_seed(seed)
        logps = scored(scorer, tiny.random_ids(1, longest=8), checkpointed_layers=layers)
        results.append((logps, gradients(model, logps)))
    torch.testing.assert_close(results[0], results[1])
    assert not torch.allclose(results[0][0], results[2][0], atol=1e-2)


@torch.no_grad()
def test_an_adapter_at_zero_gives_the_base_models_bits():
    ids = tiny.random_ids(3, longest=10)
    model = tiny.model().to("cuda", torch.bfloat16)
    reference = scored(scorer_of(model, torch.bfloat16), ids)
    scorer = scorer_of(tiny.with_lora(model, init_lora_weights=True).bfloat16(), torch.bfloat16)
    assert {"triton-mlp", "lora-first"} <= scorer.kernels.passed
    assert torch.equal(scored(scorer, ids), reference)
