import json
import math
import random
from pathlib import Path

import pytest
import torch

from fdpo_ds import UserError, analyze_generator, fdpo_loss
from fdpo_ds.commands import cli
from fdpo_ds.objective import theory
from fdpo_ds.objective.divergences import built_in
from fdpo_ds.objective.formula import parse_formula, t
from fdpo_ds.objective.lookup import get_divergence


@pytest.mark.parametrize(
    ("generator", "inducing", "resistant", "argmin", "convex"),
    [
        ("dpo", True, False, 1 / math.e, True),
        ("chipo", True, False, 0.567143, True),
        ("squaredpo", True, True, 1, False),
        ("forward_kl", True, True, None, True),
        ("js", True, True, 1, True),
        ("alpha", True, True, 1, True),
        ("(t-1)^2", False, True, 1, True),
        ("t*log(t)**2/2", False, True, 1, False),
        ("abs(t - 1)/2", False, True, 1, True),
        ("t - 1", False, False, 0, True),
        ("(sqrt(t) - 1)**2", True, True, 1, True),
        ("(log(t) - 2)**2 - 4", True, True, math.e**2, False),
        # Two minima, of which the one below 1 is lower.
        ("(log(t)**2 - 1)**2 - 1 + log(t)/10", True, False, 0.36338, False),
    ],
)
def test_verdicts(generator, inducing, resistant, argmin, convex):
    facts = analyze_generator(generator)
    assert (facts["dpo_inducing"], facts["displacement_resistant"]) == (inducing, resistant)
    assert facts["argmin"] == (argmin and pytest.approx(argmin, rel=1e-4))
    assert facts["convex"] == facts["monotone_score"] == convex


@pytest.mark.parametrize("formula", ["t*log(t) - 40*(t - 1)", "0.01*t*log(t) - (t - 1)"])
def test_a_minimum_past_the_scan_is_undecided(formula):
    assert analyze_generator(formula)["displacement_resistant"] is None


def test_a_generator_with_no_gradient_at_the_start_is_pointed_out():
    assert "has no gradient" in analyze_generator("log(t)**4")["start_note"]
    assert analyze_generator("(t - 1)*log(t)")["start_note"] is None


def test_theorem_1_decides_where_the_slope_has_no_limit():
    verdict = theory.Generator("t**2*sin(1/t) - sin(1)").dpo_inducing
    assert (verdict.value, "Theorem 1" in verdict.reason) == (False, True)


def test_what_sympy_cannot_finish_is_undecided(monkeypatch):
    monkeypatch.setattr(theory, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(theory.sympy, "limit", lambda *_: any(False for _ in iter(int, 1)))
    generator = theory.Generator("t*log(t)")
    assert (generator.dpo_inducing.value, generator.displacement_resistant.value) == (None, None)
    with pytest.raises(UserError, match="cannot be shown to be DPO-inducing"):
        generator.check_trainable()


@pytest.mark.parametrize(
    ("formula", "twin", "factor", "rests_on_linear_term"),
    [
        ("t*log(t) - t + 1", "dpo", 1, True),
        ("t*(log(t) - 1) + 1", "dpo", 1, True),
        ("t*log(t)", "dpo", 1, False),
        ("log(t)**2", "squaredpo", 2, False),
        ("log(t)**2/2 + (t - 1)", "squaredpo", 1, True),
        ("1 - t**0.3", "alpha with α = 0.3", 0.21, False),
        ("log(t)**4", None, None, False),
    ],
)
def test_same_loss_and_linear_terms(formula, twin, factor, rests_on_linear_term):
    facts = analyze_generator(formula)
    found = facts["same_loss_as"] or {}
    assert (found.get("name"), found.get("beta_factor")) == (twin, factor)
    assert bool(facts["linear_term_note"]) == rests_on_linear_term


@pytest.mark.parametrize(
    "formula",
    [
        "open('ran', 'w')",
        "__import__('pathlib').Path('ran').touch()",
        "t.__class__",
        "log(t, base=2)",
        "[t][0]",
        "'t'",
        "x*log(x)",
        "t log t",
        "t*9**9**9",
        "(((t + 1)**40)**40)**40",
        "t*exp(exp(exp(9)))",
        "t/0",
        "t*sqrt(-1)",
        "2",
        "-" * 100 + "t",
        "t+" * 200 + "t",
    ],
)
def test_only_maths_is_read(formula):
    with pytest.raises(UserError):
        parse_formula(formula)
    assert not Path("ran").exists()


def test_formula_spellings():
    assert parse_formula(" 0.5*ln(t)^2 − e**t ") == theory.sympy.log(t) ** 2 / 2 - theory.sympy.exp(t)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("t*log(t) + 1", r"needs f\(1\) = 0"),
        ("(t - 1)**2", "is not DPO-inducing: f′.* → -2"),
        ("log(t - 1)", "not a finite real number"),
        ("t*log(t) + sqrt(t**4 + 1) - t**2 + 1 - sqrt(2)", "cannot be computed reliably"),
    ],
)
def test_formulas_that_cannot_train_are_refused(formula, reason):
    with pytest.raises(UserError, match=reason):
        get_divergence(formula)


def value_and_gradient(divergence, points):
    r = torch.tensor(points, requires_grad=True)
    scores = divergence.score(r)
    return scores, *torch.autograd.grad(scores.sum(), r)


@pytest.mark.parametrize(("name", "alpha"), [(name, 0.5) for name in built_in()] + [("alpha", -1.5), ("alpha", 0.0)])
def test_each_built_in_equals_its_own_formula(name, alpha):
    magnitudes = [0, 1e-4, 0.5, 3, 20, 49, 51, 90, 750, 10_000]
    points = [sign * float(magnitude) for magnitude in magnitudes for sign in (-1, 1)]
    own = get_divergence(name, alpha)
    compiled = get_divergence(own.generator)
    assert compiled.score is not own.score
    torch.testing.assert_close(
        value_and_gradient(compiled, points), value_and_gradient(own, points), rtol=2e-5, atol=2e-7
    )


@pytest.mark.parametrize("seed", range(6))
def test_mixtures_of_generators(seed):
    rng = random.Random(seed)
    parts = {name: rng.randint(1, 9) / 4 for name in rng.sample(sorted(built_in()), 3)}
    mixture = get_divergence(" + ".join(f"{weight}*({built_in()[name].generator})" for name, weight in parts.items()))
    near = torch.linspace(-40, 40, 33, dtype=torch.float64)
    expected = sum(weight * built_in()[name].score(near) for name, weight in parts.items())
    torch.testing.assert_close(mixture.score(near), expected, rtol=1e-9, atol=1e-9)
    chosen, zeros = torch.linspace(-10_000, 10_000, 401, requires_grad=True), torch.zeros(401)
    losses = fdpo_loss(chosen, zeros, zeros, zeros, divergence=mixture)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert chosen.grad.isfinite().all()
    assert (chosen.grad[:200] < 0).all()


def test_divergence_command(capsys):
    cli.main(["divergence", "--json", "-log(t)", "--output_dir", "pictures"])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["score"], facts["same_loss_as"]["name"]) == ("-exp(-r)", "forward_kl")
    assert len(list(Path("pictures").glob("figure[14]_*.p[nd][gf]"))) == 4
    cli.main(["divergence", "t*log(t) - t + 1"])
    assert "rests only on a linear term" in capsys.readouterr().out
