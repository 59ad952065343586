import math

import pytest
import sympy
import torch

from fdpo_ds import Divergence, UserError, fdpo_loss
from fdpo_ds.objective.divergences import built_in
from fdpo_ds.objective.lookup import get_divergence
from fdpo_ds.objective.loss import Objective, Scores
from fdpo_ds.objective.metrics import pair_metrics
from fdpo_ds.objective.settings import ObjectiveSettings
from fdpo_ds.objective.theory import Generator
from tests import plain

CASES = [(name, 0.5) for name in built_in()] + [("alpha", alpha) for alpha in (-2.0, 0.0, 0.999, 1.0, 3.0)]


@pytest.mark.parametrize(("name", "alpha"), CASES)
def test_the_link_is_the_generators_derivative(name, alpha):
    divergence = get_divergence(name, alpha)
    t = sympy.Symbol("t", positive=True)
    generator = sympy.sympify(divergence.generator, {"t": t})
    slope = generator.diff(t)
    assert float(generator.subs(t, 1)) == pytest.approx(0, abs=1e-12)
    for point in (-12.0, -1.0, 0.3, 7.0):
        r = torch.tensor([point, 0.0], dtype=torch.float64, requires_grad=True)
        scores = divergence.score(r)
        (gradient,) = torch.autograd.grad(scores[0], r)
        at = {t: math.exp(point)}
        assert (scores[0] - scores[1]).item() == pytest.approx(float(slope.subs(at) - slope.subs(t, 1)), rel=1e-8)
        assert gradient[0].item() == pytest.approx(float((t * slope.diff(t)).subs(at)), rel=1e-8)


def test_squaredpo_gradient_passes_through_its_coefficient():
    r = torch.tensor([-1.0, 1.0, 3.0], requires_grad=True)
    get_divergence("squaredpo").score(r).sum().backward()
    assert r.grad.tolist() == pytest.approx([5.437, 0.0, -0.0996], abs=1e-3)


@pytest.mark.parametrize("name", plain.SCORES)
def test_loss_matches_the_plain_formula(name):
    logps = -20 + 2 * torch.randn(4, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    score = plain.SCORES[name]
    margin = 0.003 * (score(logps[0] - logps[2]) - score(logps[1] - logps[3]))
    expected = -0.9 * margin.sigmoid().log() - 0.1 * (-margin).sigmoid().log()
    torch.testing.assert_close(fdpo_loss(*logps, divergence=name, beta=0.003, label_smoothing=0.1), expected)


@pytest.mark.parametrize(("name", "alpha"), CASES)
@pytest.mark.parametrize("label_smoothing", [0, 0.2])
def test_loss_and_gradient_are_finite_for_any_log_ratio(name, alpha, label_smoothing):
    magnitudes = torch.cat([torch.logspace(-3, 4, 60), torch.tensor([0, 49.999, 50, 50.001, 88, 89, 104])])
    ratios = torch.cartesian_prod(*[torch.cat([magnitudes, -magnitudes])] * 2).requires_grad_()
    zeros = torch.zeros(len(ratios))
    options = {"divergence": name, "alpha": alpha, "label_smoothing": label_smoothing}
    losses = fdpo_loss(*ratios.unbind(1), zeros, zeros, beta=1.0, **options)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert ratios.grad.isfinite().all()


@pytest.mark.parametrize("name", built_in())
def test_a_collapsed_chosen_response_is_still_pushed_up(name):
    chosen, zero = torch.tensor([-5000.0], requires_grad=True), torch.zeros(1)
    fdpo_loss(chosen, zero, zero, zero, divergence=name).backward()
    assert chosen.grad.item() < 0


def test_bfloat16_inputs_are_widened():
    logps = torch.tensor([[-200.0], [-201.0], [-0.3], [-0.7]], dtype=torch.bfloat16)
    assert fdpo_loss(*logps, divergence="dpo") == fdpo_loss(*logps.float(), divergence="dpo")


def test_own_divergence():
    hellinger = Divergence("hellinger", "(sqrt(t) - 1)**2", lambda r: 1 - (-r / 2).exp())
    logps = torch.tensor([[-1.0], [-2.0], [-1.5], [-1.0]])
    torch.testing.assert_close(
        fdpo_loss(*logps, divergence=hellinger, beta=2), fdpo_loss(*logps, divergence="alpha", beta=1)
    )


@pytest.mark.parametrize(
    ("generator", "score"),
    [
        ("(sqrt(t) - 1)**2", lambda r: 1 - (-r / 2).exp()),
        ("log(t)**2/2", lambda r: r / r.exp()),
        ("(t - 1)**2/2 + t*log(t)", lambda r: r.exp() + r + 7),
        ("t*log(t) - (t + 1)*log((t + 1)/2)", lambda r: (2 * r.exp() / (1 + r.exp())).log()),
    ],
)
def test_an_own_link_that_would_overflow_follows_its_tangent(generator, score):
    checked = get_divergence(Divergence("own", generator, score)).score
    r = torch.cat([-torch.logspace(-2, 4, 500), torch.logspace(-2, 4, 500)]).requires_grad_()
    checked(r).sum().backward()
    assert checked(r).isfinite().all() and r.grad.isfinite().all()
    assert (r.grad[r < 0] > 0).all()
    near = r[r.abs() < 20]
    assert torch.equal(checked(near), score(near))


def test_an_own_clip_is_kept():
    score, r = built_in()["squaredpo"].score, torch.tensor([-9000.0, -70.0, 300.0])
    with torch.inference_mode():
        assert torch.equal(get_divergence(Divergence("own", "log(t)**2/2", lambda r: score(r))).score(r), score(r))


@pytest.mark.parametrize(
    "score",
    [
        lambda r: r,
        lambda r: 2 * r * (-r).exp(),
        lambda r: r * (-r).exp().detach(),
        lambda r: r * math.nan,
        lambda r: r * (-r).clamp(max=20).exp(),
    ],
    ids=["another", "scaled", "detached", "nan", "clipped early"],
)
def test_a_link_that_is_not_the_derivative_is_refused(score):
    with pytest.raises(UserError, match=r"not the derivative of log\(t\)"):
        fdpo_loss(*torch.zeros(4, 1), divergence=Divergence("own", "log(t)**2/2", score))


@pytest.mark.parametrize("alpha", [1 / 3, -2 / 7, math.pi, 0.1 + 0.2, 1e-40, 1 - 1e-16, 1e-6, 19.999999999999996])
def test_alpha_with_all_its_digits_has_a_generator(alpha):
    assert Generator(get_divergence("alpha", alpha).generator).argmin == 1


def test_a_formula_can_spell_alpha_with_all_its_digits():
    a, r = 1 / 3, torch.linspace(-9, 9, 7)
    score = get_divergence(f"(t**{a} - 1 - {a}*(t - 1))/({a}*({a} - 1))").score
    torch.testing.assert_close(score(r), ((a - 1) * r).expm1() / (a - 1))


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(UserError, match="one shape"):
        fdpo_loss(torch.zeros(3), torch.zeros(3), torch.zeros(3, 1), torch.zeros(3))


def test_a_formula_can_first_be_used_in_inference_mode():
    with torch.inference_mode():
        assert get_divergence("3*t*log(t)").score(torch.tensor([2.0])).item() == pytest.approx(6)


def test_metrics_with_the_nll_term():
    objective = Objective(ObjectiveSettings(divergence="squaredpo", beta=0.5, nll_weight=2))
    logps, reference = torch.tensor([[-4.0, -6.0], [-3.0, -3.0]]), torch.tensor([[-7.0, -7.0], [-2.0, -1.0]])
    metrics = pair_metrics(objective, Scores(logps), Scores(reference), torch.tensor([[2, 9], [3, 9]]), {})
    gaps = [3 * math.exp(-3) - math.exp(-1), -math.e + 2 * math.e**2]
    assert metrics["loss"] == pytest.approx(sum(math.log1p(math.exp(-gap / 2)) for gap in gaps) / 2 + 2 * 1.5)
    assert (metrics["rewards/chosen"], metrics["rewards/margins"], metrics["logratios/rejected"]) == (0.5, 0.75, -0.5)
    # Past its peak at r = 1, SquaredPO's link ranks the first pair the other way round.
    assert (metrics["rewards/accuracies"], metrics["scores/accuracies"], metrics["displacement/share"]) == (1, 0.5, 0.5)
