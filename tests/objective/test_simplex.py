"""The paper's lemmas, numerically."""

import json

import numpy as np
import pytest
from scipy.optimize import minimize

from fdpo_ds import SimplexProblem, UserError
from fdpo_ds.commands import cli

GENERATORS = {
    "dpo": (lambda t: t * np.log(t), lambda t: np.log(t) + 1, 1 / np.e),
    "chipo": (lambda t: (t - 1) ** 2 / 2 + t * np.log(t), lambda t: t + np.log(t), 0.567143291),
    "js": (lambda t: t * np.log(t) - (t + 1) * np.log((t + 1) / 2), lambda t: np.log(2 * t / (t + 1)), 1),
    "forward_kl": (lambda t: -np.log(t), lambda t: -1 / t, None),
    "squaredpo": (lambda t: np.log(t) ** 2 / 2, lambda t: np.log(t) / t, 1),
}
SEEN = [0, 1, 2]


def random_problem(name, seed, unseen_bonus=0.0):
    rng = np.random.default_rng(seed)
    rewards = rng.uniform(0, 1, 5) + unseen_bonus * np.array([0, 0, 0, 1, 1])
    return SimplexProblem(name, rng.dirichlet([3] * 5), rewards, rng.uniform(0.3, 1.5))


def value(problem, name, policy, seen):
    q = problem.reference[seen]
    return problem.rewards @ policy - problem.beta * q @ GENERATORS[name][0](policy[seen] / q)


def by_slsqp(problem, name, seen, start):
    return minimize(
        lambda policy: -value(problem, name, policy, seen),
        start,
        method="SLSQP",
        bounds=[(1e-12, 1)] * 5,
        constraints={"type": "eq", "fun": lambda policy: policy.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x


@pytest.mark.parametrize("name", ["dpo", "chipo", "js", "forward_kl"])
@pytest.mark.parametrize(("seed", "unseen_bonus"), [(0, 0), (1, 0), (2, 3), (3, -3)])
def test_lemma_5_matches_an_independent_optimiser(name, seed, unseen_bonus):
    problem = random_problem(name, seed, unseen_bonus)
    closed = problem.closed_form(SEEN)
    assert closed == pytest.approx(by_slsqp(problem, name, SEEN, problem.reference), abs=1e-5)
    assert closed == pytest.approx(problem.solve(SEEN), rel=1e-6, abs=1e-12)
    if unseen_bonus:
        assert (closed[3:].sum() > 0) == (unseen_bonus > 0)


def test_the_full_dpo_optimum_is_the_known_one():
    problem = SimplexProblem("dpo", [0.2, 0.3, 0.5], [1, 0.5, 0], beta=0.01)
    expected = problem.reference * np.exp(problem.rewards / 0.01)
    assert np.log(problem.solve()) == pytest.approx(np.log(expected / expected.sum()), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_nonconvex_optimum_is_global(seed):
    rng = np.random.default_rng(seed)
    problem = SimplexProblem("squaredpo", rng.dirichlet([0.7] * 5), rng.uniform(0, 1, 5), beta=1.5)
    everything = list(range(5))
    local = [by_slsqp(problem, "squaredpo", everything, rng.dirichlet([1] * 5)) for _ in range(15)]
    best = max(value(problem, "squaredpo", policy / policy.sum(), everything) for policy in local)
    assert value(problem, "squaredpo", problem.solve(), everything) >= best - 1e-9


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("seed", range(2))
def test_lemma_1_both_optima_give_the_same_loss(name, seed):
    problem = random_problem(name, seed)
    for policy in (problem.solve(), problem.solve(SEEN)):
        scores = problem.beta * GENERATORS[name][1](policy[SEEN] / problem.reference[SEEN])
        assert np.diff(scores) == pytest.approx(np.diff(problem.rewards[SEEN]), abs=1e-7)


@pytest.mark.parametrize("name", ["dpo", "chipo", "js", "squaredpo"])
@pytest.mark.parametrize("seed", range(3))
def test_lemma_2_seen_responses_end_under_the_argmin(name, seed):
    problem = random_problem(name, seed)
    problem.rewards[3] = problem.rewards[SEEN].max()
    problem.rewards[4] = 0
    ratios = problem.solve(SEEN)[SEEN] / problem.reference[SEEN]
    # The best seen response ties with an unseen one, so the bound is met exactly.
    assert ratios.max() == pytest.approx(GENERATORS[name][2], rel=1e-6)


@pytest.mark.parametrize("generator", [*GENERATORS, "(t - 1)**2", "t*log(t)**2/2", "t**3 - 1"])
def test_corollary_1_inducing_generators_are_those_that_drop_no_response(generator):
    problem = SimplexProblem(generator, [0.3, 0.3, 0.4], [0, 0.2, -30], beta=1)
    assert (problem.solve().min() > 0) == problem.generator.dpo_inducing.value


def test_bad_problems_are_refused():
    with pytest.raises(UserError, match="sum to 1"):
        SimplexProblem("dpo", [0.5, 0.6], [0, 1], 1)
    with pytest.raises(UserError, match="among 0 to 1"):
        SimplexProblem("dpo", [0.5, 0.5], [0, 1], 1).solve([2])
    with pytest.raises(UserError, match="needs a convex generator"):
        SimplexProblem("squaredpo", [0.5, 0.5], [0, 1], 1).closed_form([0])


def test_simplex_command(capsys):
    cli.main(["simplex", "dpo", "--reference", "0.5", "0.5", "--rewards", "-1", "-1", "--in_sample", "0", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["in_sample"] == pytest.approx([0.5 / np.e, 1 - 0.5 / np.e])
    cli.main(["simplex", "squaredpo"])
    assert "go from 60.0% of the probability to 47.0%" in capsys.readouterr().out
