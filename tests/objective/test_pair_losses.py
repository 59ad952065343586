"""The losses that TRL lacks against their papers' formulas, and what holds for every loss.

tests/training/test_against_trl.py compares the others with TRL itself.
"""

import math
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from fdpo_ds import UserError, fdpo_loss, pair_loss
from fdpo_ds.common.yaml_files import find_recipe, read_recipe
from fdpo_ds.objective.divergences import built_in
from fdpo_ds.objective.loss import Objective, Scores
from fdpo_ds.objective.pair_logps import traits_of
from fdpo_ds.objective.pair_losses import BUILT_IN
from fdpo_ds.objective.settings import ObjectiveSettings, objective_name
from fdpo_ds.training.settings import TrainSettings

SEEDED = torch.Generator().manual_seed(0)
LOGPS, REFERENCE = -1 - 6 * torch.rand(2, 9, 2, generator=SEEDED, dtype=torch.float64)
LENGTHS = torch.randint(1, 7, (9, 2), generator=SEEDED)
COLUMNS = {"m": torch.rand(9, generator=SEEDED, dtype=torch.float64)}
COMBINATIONS = [
    (name, divergence)
    for name, loss in BUILT_IN.items()
    for divergence in (built_in() if "divergence" in traits_of(loss).obeys else ["dpo"])
]


def objective(**settings):
    return Objective(ObjectiveSettings.parse(settings))


def losses(logps=LOGPS, **settings):
    return objective(**settings).losses(Scores(logps), Scores(REFERENCE), LENGTHS, COLUMNS)


def log_sigmoid(x):
    return torch.log(1 / (1 + torch.exp(-x)))


def plainly(name, logps):
    """The step's loss with each loss's defaults, written in probabilities as the papers do."""
    (w, l), (ref_w, ref_l), (n_w, n_l) = logps.exp().T, REFERENCE.exp().T, LENGTHS.T  # noqa: E741
    r_w, r_l, nll = torch.log(w / ref_w), torch.log(l / ref_l), -w.log().sum() / n_w.sum()
    odds_w, odds_l = (p / (1 - p) for p in (w ** (1 / n_w.double()), l ** (1 / n_l.double())))
    return {
        "dpop": -log_sigmoid(0.1 * (r_w - r_l - 50 * torch.log(ref_w / w).clamp(min=0))),
        "dpo_shift": -log_sigmoid(0.1 * r_w - 0.95 * 0.1 * r_l),
        "bdpo": -log_sigmoid(0.1 * r_w - 0.1 * torch.log((0.5 * l + 0.5 * ref_l) / ref_l)),
        "cal_dpo": -log_sigmoid(r_w - r_l) + 0.5 * ((r_w - 500) ** 2 + (r_l + 500) ** 2),
        "simpo": -log_sigmoid(2 / n_w.double() * w.log() - 2 / n_l.double() * l.log() - 0.5),
        "cpo": -log_sigmoid(0.1 * w.log() - 0.1 * l.log()) + nll,
        "orpo": nll - 0.1 * log_sigmoid(torch.log(odds_w / odds_l)),
    }[name].mean()


@pytest.mark.parametrize("name", ["dpop", "dpo_shift", "bdpo", "cal_dpo", "simpo", "cpo", "orpo"])
def test_a_loss_is_its_papers_formula(name):
    logps = LOGPS.clone().requires_grad_()
    ours, plain = losses(logps, loss_type=name).mean(), plainly(name, logps)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logps)[0] for loss in (ours, plain)))


@pytest.mark.parametrize(("name", "divergence"), COMBINATIONS)
def test_loss_and_gradient_are_finite_far_from_the_reference(name, divergence):
    far = torch.tensor([-1e4, -300, -51, -20, 0, 20, 51, 300, 1e4])
    ratios = torch.cartesian_prod(far, far)
    reference = -ratios.clamp(min=0)
    logps = (reference + ratios).requires_grad_()
    own = objective(loss_type=name, divergence=divergence)
    values = own.losses(Scores(logps), Scores(reference), torch.ones_like(ratios), {})
    assert values.mean().isfinite() and torch.autograd.grad(values.sum(), logps)[0].isfinite().all()


@pytest.mark.parametrize("name", [name for name, loss in BUILT_IN.items() if not traits_of(loss).whole_step])
def test_a_pairs_loss_does_not_depend_on_its_pack(name):
    own = objective(loss_type=[name, "sft"], weight_column="m")
    parts = [own.losses(Scores(LOGPS[at]), Scores(REFERENCE), LENGTHS, COLUMNS, at) for at in torch.arange(9).split(2)]
    torch.testing.assert_close(torch.cat(parts), own.losses(Scores(LOGPS), Scores(REFERENCE), LENGTHS, COLUMNS))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_setting_changes_the_loss_or_is_refused(name):
    changes = {"divergence": "js", "label_smoothing": 0.2, "margin_column": "m", "ld_alpha": 0.5, "discopop_tau": 0.5}
    changes |= {"dpop_lambda": 2, "dpo_shift_lambda": 0.6, "bdpo_lambda": 0.2, "simpo_gamma": 1, "cpo_alpha": 0.3}
    for setting, value in changes.items():
        if setting in traits_of(BUILT_IN[name]).obeys:
            scores = Scores(LOGPS, LOGPS / 2), Scores(REFERENCE, REFERENCE / 2)
            changed = objective(loss_type=name, **{setting: value}).losses(*scores, LENGTHS, COLUMNS)
            assert not torch.allclose(changed, losses(loss_type=name)), setting
        else:
            with pytest.raises(UserError, match=f"--{setting} has no meaning with the loss {name}"):
                objective(loss_type=name, **{setting: value})


def test_a_length_divides_the_link_without_its_constant():
    ratios = LOGPS - REFERENCE
    for divergence, link in {"squaredpo": ratios * (-ratios).exp(), "chipo": ratios.exp() - 1 + ratios}.items():
        chosen, rejected = (link / LENGTHS).T
        ours = losses(loss_type="sigmoid_norm", divergence=divergence, beta=5)
        torch.testing.assert_close(ours, -torch.nn.functional.logsigmoid(5 * (chosen - rejected)))


def test_margins_weights_and_added_terms():
    (chosen, rejected), column = (LOGPS - REFERENCE).T, COLUMNS["m"]
    preference, nll = -log_sigmoid(0.1 * (chosen - rejected) - column), -LOGPS[:, 0] / LENGTHS[:, 0]
    ours = losses(loss_type="sigmoid", margin_column="m", weight_column="m", nll_weight=3)
    torch.testing.assert_close(ours, column * (preference + 3 * nll))
    listed = losses(loss_type="sigmoid,sft", loss_weights=[1, 0.2])
    torch.testing.assert_close(losses(loss_type="sigmoid", rpo_alpha=0.2), listed)


@pytest.mark.parametrize(
    ("given", "name", "beta"),
    [
        ({}, "squaredpo", 0.01),
        ({"loss_type": "Sigmoid"}, "dpo", 0.1),
        ({"loss_type": "simpo"}, "simpo", 2),
        ({"loss_type": "sft simpo"}, "sft+simpo", 2),
        ({"loss_type": ["sigmoid", "sft"], "beta": 0.3}, "sigmoid+sft", 0.3),
        ({"loss_type": "sigmoid_norm", "divergence": "squaredpo"}, "sigmoid_norm squaredpo", 0.1),
    ],
)
def test_a_named_loss_is_as_published(given, name, beta):
    recorded = ObjectiveSettings.parse(given).model_dump(mode="json")
    assert (objective_name(recorded), recorded["beta"]) == (name, beta)
    assert ObjectiveSettings.parse(recorded).model_dump(mode="json") == recorded


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss_type": "ipoo"}, "Did you mean ipo"),
        ({"loss_type": []}, "at least 1"),
        ({"loss_type": "nowhere:loss"}, "Cannot import nowhere:loss"),
        ({"loss_type": ["sigmoid", "apo_zero"], "divergence": "js"}, "no meaning with the loss apo_zero"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1]}, "one weight for each loss"),
        ({"loss_type": "exo_pair", "label_smoothing": 0}, "above 0"),
        ({"loss_type": "aot", "use_weighting": True}, "sorts the pairs"),
        ({"loss_type": lambda pairs: -pairs.chosen, "divergence": "js"}, r'pair_loss\("divergence"\)'),
        ({"loss_type": lambda pairs: -pairs.chosen.mean()}, "Do not take the mean"),
        ({"loss_type": lambda pairs: -pairs.chosen.detach()}, "no gradient"),
        ({"loss_type": lambda pairs: pairs.chosen - pairs.chosen.mean()}, "whole_step=True"),
        ({"rpo_alpha": 1, "use_weighting": True, "weight_column": "m"}, "cannot weight it"),
        ({"divergence": "(t - 1)**2"}, "--allow_any_generator"),
    ],
)
def test_what_has_no_meaning_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        objective(**given)


def test_a_generator_that_is_not_dpo_inducing_trains_on_request():
    chosen, rejected = (LOGPS - REFERENCE).exp().T
    ours = losses(divergence="(t - 1)**2", allow_any_generator=True)
    torch.testing.assert_close(ours, -log_sigmoid(0.01 * 2 * (chosen - rejected)))


def test_a_users_loss_by_name_and_as_a_function(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    file = Path("a_users_losses.py")
    file.write_text("def scaled(pairs):\n    return -pairs.columns['m'] * pairs.chosen\n")
    settings = ObjectiveSettings.parse({"loss_type": "a_users_losses:scaled"})
    torch.testing.assert_close(losses(**settings.given()), -COLUMNS["m"] * LOGPS[:, 0])
    before = settings.loss_fingerprint
    file.write_text(file.read_text().replace("-", ""))
    assert before != settings.loss_fingerprint and ObjectiveSettings().loss_fingerprint is None
    centred = pair_loss(whole_step=True)(lambda pairs: pairs.chosen - pairs.chosen.mean())
    assert objective(loss_type=centred).needs_whole_step


@pytest.mark.parametrize("name", BUILT_IN)
def test_fdpo_loss_takes_every_loss_and_asks_for_lengths_where_they_matter(name):
    vectors, (chosen, rejected) = (*LOGPS.T, *REFERENCE.T), LENGTHS.T
    ours = fdpo_loss(*vectors, loss_type=name, chosen_lengths=chosen, rejected_lengths=rejected)
    torch.testing.assert_close(ours, losses(loss_type=name))
    if name in ("sigmoid_norm", "ipo", "sft", "simpo", "cpo", "orpo"):
        with pytest.raises(UserError, match="needs chosen_lengths"):
            fdpo_loss(*vectors, loss_type=name)
    else:
        torch.testing.assert_close(fdpo_loss(*vectors, loss_type=name), ours)


def test_the_default_is_still_squaredpo():
    ratio = torch.tensor([-2.0])
    expected = math.log1p(math.exp(0.01 * 2 * math.exp(2)))
    assert fdpo_loss(ratio, 0 * ratio, 0 * ratio, 0 * ratio).item() == pytest.approx(expected)


def test_fdpo_loss_takes_a_learnable_beta_and_either_name_for_alpha():
    vectors, beta = (*LOGPS.T, *REFERENCE.T), torch.tensor(0.3, requires_grad=True)
    ours = fdpo_loss(*vectors, beta=beta, label_smoothing=0.1)
    assert torch.autograd.grad(ours.sum(), beta)[0] != 0
    torch.testing.assert_close(ours, losses(beta=beta.item(), label_smoothing=0.1))
    by_setting = fdpo_loss(*vectors, divergence="alpha", f_alpha_divergence_coef=0.9)
    torch.testing.assert_close(by_setting, fdpo_loss(*vectors, divergence="alpha", alpha=0.9))


def test_bound_arguments_are_part_of_a_loss():
    one, other = (ObjectiveSettings(loss_type=partial(plainly, name)) for name in ("cpo", "orpo"))
    assert one.loss_fingerprint != other.loss_fingerprint


@pytest.mark.parametrize("name", ["tldr_llama3_8b", "ultrafeedback_qwen2_0.5b"])
def test_the_papers_recipes_train_squaredpo_and_pass_it_to_no_other_loss(name):
    values = read_recipe(find_recipe(name))
    own, other = TrainSettings.parse(values), TrainSettings.parse(values | {"loss_type": "simpo"})
    assert (own.divergence, own.beta, other.divergence, other.beta) == ("squaredpo", 0.01, "dpo", 2)
