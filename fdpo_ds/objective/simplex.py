"""The paper's two problems over a few responses, to see what displacement a generator implies.

With reference q and rewards R, both maximise R·p − β Σ q_i f(p_i / q_i) over the simplex. The full problem
sums over all responses. The in-sample problem sums only over the responses in the data. The loss cannot tell
the two problems apart.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import generator_formula
from fdpo_ds.objective.formula import numeric
from fdpo_ds.objective.theory import Generator

MOST_RESPONSES = 32
_GRID = 1000
_FLOOR = -200.0
"""A probability whose logarithm is this low counts as zero."""


class SimplexProblem:
    def __init__(self, generator: str, reference: Sequence[float], rewards: Sequence[float], beta: float) -> None:
        self.generator, self.beta = Generator(generator_formula(generator)), beta
        self.reference, self.rewards = np.array(reference, float), np.array(rewards, float)
        if not 2 <= len(reference) == len(rewards) <= MOST_RESPONSES:
            raise UserError(f"Give 2 to {MOST_RESPONSES} reference probabilities, and as many rewards.")
        if self.reference.min() < 1e-30 or abs(self.reference.sum() - 1) > 1e-6 or beta <= 0:
            raise UserError("The reference probabilities must be positive and sum to 1, and beta must be positive.")
        self._f, self._slope = (numeric(part, "numpy") for part in (self.generator.f, self.generator.slope))

    def solve(self, in_sample: Sequence[int] | None = None) -> np.ndarray:
        """The optimum of the full problem or, given the responses seen, of the in-sample problem.

        f need not be convex: a grid search finds the best basin, and moving mass between responses refines it.
        """
        is_seen = self._mask(in_sample)
        with np.errstate(all="ignore"):
            policy = self._refined(self._best_on_grid(is_seen), is_seen)
        policy[policy < np.exp(_FLOOR + 1)] = 0
        return self._with_rest_outside(policy[is_seen], is_seen, policy[~is_seen].sum())

    def closed_form(self, in_sample: Sequence[int]) -> np.ndarray:
        """The in-sample optimum by Lemma 5, for a convex f."""
        if not self.generator.convex.value:
            raise UserError(f"Lemma 5 needs a convex generator. {self.generator.convex.reason}")
        is_seen = self._mask(in_sample)

        def excess(target: float, r: float) -> float:
            return self._slope(np.exp(r)) - target

        def log_masses(shift: float) -> np.ndarray:
            targets = (self.rewards[is_seen] + shift) / self.beta
            ratios = [_root(partial(excess, target), _FLOOR, -_FLOOR) for target in targets]
            return np.log(self.reference[is_seen]) + ratios

        with np.errstate(all="ignore"):
            if not is_seen.all() and logsumexp(masses := log_masses(-self.rewards[~is_seen].max())) < 0:
                return self._with_rest_outside(np.exp(masses), is_seen, 1 - np.exp(masses).sum())
            # With all ratios at 1 / q(seen) the masses sum to 1, so the shift lies within the rewards' range of that.
            level = self.beta * self._slope(1 / self.reference[is_seen].sum())
            lowest, highest = level - self.rewards.max(), level - self.rewards.min()
            shift = _root(lambda shift: logsumexp(log_masses(shift)), lowest, highest)
            return self._with_rest_outside(np.exp(log_masses(shift)), is_seen, 0)

    def _mask(self, in_sample: Sequence[int] | None) -> np.ndarray:
        responses = range(len(self.reference))
        if in_sample is not None and not (len(in_sample) and set(in_sample) <= set(responses)):
            raise UserError(f"The in-sample responses must be among 0 to {responses[-1]}.")
        return np.isin(responses, responses if in_sample is None else in_sample)

    def _with_rest_outside(self, seen: np.ndarray, is_seen: np.ndarray, rest: float) -> np.ndarray:
        """Unseen responses are not penalised, so the best of them take all that is left."""
        policy = np.zeros(len(is_seen))
        policy[is_seen] = seen
        is_best = ~is_seen & (self.rewards == self.rewards[~is_seen].max(initial=-np.inf))
        policy[is_best] = rest * self.reference[is_best] / self.reference[is_best].sum()
        return policy

    def _best_on_grid(self, is_seen: np.ndarray) -> np.ndarray:
        """By dynamic programming, which works because the objective is a sum with one term per response."""
        steps = np.arange(_GRID + 1)
        left_over = steps[:, None] - steps
        best, choices = np.where(steps == 0, 0.0, -np.inf), []
        for q, reward, seen in zip(self.reference, self.rewards, is_seen, strict=True):
            # Grid point 0 stands for the best mass below one step, whose value may be far from the value at zero.
            masses = np.concatenate([np.geomspace(1e-40, 0.5, 200), steps[1:]]) / _GRID
            values = np.nan_to_num(reward * masses - (self.beta * q * self._f(masses / q) if seen else 0), nan=-np.inf)
            least = values[:200].argmax()
            totals = np.where(left_over >= 0, best[left_over] + np.append(values[least], values[200:]), -np.inf)
            best = totals.max(1)
            choices.append((totals.argmax(1), masses[least]))
        policy, left = [], _GRID
        for choice, least_mass in reversed(choices):
            policy.append(choice[left] / _GRID or least_mass)
            left -= choice[left]
        return np.array(policy[::-1]) / sum(policy)

    def _refined(self, policy: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
        def marginal(i: int, mass: float) -> float:
            return self.rewards[i] - (self.beta * self._slope(mass / self.reference[i]) if is_seen[i] else 0)

        outside = np.flatnonzero(~is_seen)
        for _ in range(500):
            before = policy.copy()
            # Trading with the best unseen response too lets mass return to it from zero.
            for partner in {int(policy.argmax()), *outside[np.argsort(-self.rewards[outside])[:1]].tolist()}:
                for other in range(len(policy)):
                    if other != partner:
                        small, large = sorted((other, partner), key=lambda i: policy[i])
                        total = policy[small] + policy[large]
                        policy[small] = _climb(marginal, small, large, policy[small], total)
                        policy[large] = total - policy[small]
            if np.allclose(policy, before, rtol=1e-11, atol=0):
                break
        return policy


def _climb(marginal: Callable[[int, float], float], small: int, large: int, mass: float, total: float) -> float:
    """The nearest mass for `small` at which moving more between the two gains nothing."""

    def gain(log_mass: float) -> float:
        return marginal(small, np.exp(log_mass)) - marginal(large, total - np.exp(log_mass))

    start, ceiling = max(np.log(mass), _FLOOR), np.log(total) - 1e-13
    step = 1e-3 * np.sign(gain(start))
    while step and ceiling > _FLOOR:
        end = np.clip(start + step, _FLOOR, ceiling)
        if gain(end) * step < 0:
            return np.exp(brentq(gain, start, end, xtol=1e-14))
        if end in (_FLOOR, ceiling):
            return np.exp(end)
        start, step = end, 2 * step
    return mass


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function is zero, or the end that comes closest."""
    if rising(low) >= 0:
        return low
    return high if rising(high) <= 0 else brentq(rising, low, high, xtol=1e-14, maxiter=500)
