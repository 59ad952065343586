"""A user's own score function: held against its formula, and kept finite far from the reference."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import EXPONENT_LIMIT, Divergence, SoundDivergence
from fdpo_ds.objective.symbolic import exact_score
from fdpo_ds.objective.theory import Generator

_CHECKPOINTS = (0.1, -0.1, 0.6, -0.6, 1.7, -1.7, 4.0, -4.0, 9.0, -9.0, 24.0, -24.0)
_LARGEST_FINITE = 1e30
"""Leaves float32 room for β and a sum over pairs."""


@lru_cache(maxsize=64)
def made_sound(divergence: Divergence) -> SoundDivergence:
    # The first use may be inside no_grad.
    with torch.inference_mode(False), torch.enable_grad():
        _check_against_formula(divergence)
        (low, low_slope), (high, high_slope) = (_last_safe_point(divergence.score, side) for side in (-1, 1))

    def score(r: Tensor) -> Tensor:
        return divergence.score(r.clamp(low, high)) - low_slope * (low - r).relu() + high_slope * (r - high).relu()

    return SoundDivergence(divergence.name, divergence.generator, score, divergence.exponent)


def _values_and_slopes(score: Callable[[Tensor], Tensor], r: Tensor) -> tuple[Tensor, Tensor]:
    values = score(r.requires_grad_())
    slopes = torch.autograd.grad(values.sum(), r)[0] if values.requires_grad else torch.zeros_like(r)
    return values.detach(), slopes


def _check_against_formula(divergence: Divergence) -> None:
    exact = exact_score(Generator(divergence.generator).slope)
    values, slopes = _values_and_slopes(divergence.score, torch.tensor([0, *_CHECKPOINTS], dtype=torch.float64))
    for point, *own in zip(_CHECKPOINTS, (values[1:] - values[0]).tolist(), slopes[1:].tolist(), strict=True):
        truths = exact(point)
        # Past this a score may be clipped, as the built-in ones are.
        if max(map(abs, truths)) > math.exp(EXPONENT_LIMIT):
            continue
        for what, found, truth in zip(("s(r) − s(0)", "its gradient"), own, truths, strict=True):
            if not abs(found - truth) <= 1e-4 * abs(truth) + 1e-6:
                raise UserError(
                    f"The score of {divergence.name} is not the derivative of {divergence.generator}: at log-ratio "
                    f"{point:g}, {what} is {found:.6g} and should be {float(truth):.6g}. Write the score as f′(exp(r)) "
                    "with nothing detached, or pass the formula alone."
                )


def _last_safe_point(score: Callable[[Tensor], Tensor], side: int) -> tuple[float, float]:
    """Where on this side of 0 the score gives way to its tangent, and that slope. Infinity if it never has to."""
    r = side * torch.logspace(-2, 4, 2000, dtype=torch.float32)
    values, slopes = _values_and_slopes(score, r.clone())
    size = values.abs().maximum(slopes.abs())
    if (size <= _LARGEST_FINITE).all():
        return side * math.inf, 0.0
    last = max(0, int((size <= math.exp(EXPONENT_LIMIT)).cumprod(0).sum()) - 1)
    return r[last].item(), slopes[last].item()
