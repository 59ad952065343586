"""The built-in divergences. Each is a generator f and its link s(r) = f′(e^r), up to a constant.

To add one, add a line to `built_in`. The links use only tensor methods, so that this module does not import torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from fdpo_ds.common.errors import UserError, suggestion

if TYPE_CHECKING:
    from torch import Tensor

EXPONENT_LIMIT = 50.0
NOISE_NATS = 0.01
"""Packing pairs differently moves a log-ratio by less than this, so a smaller fall does not count as displacement."""


@dataclass(frozen=True)
class Divergence:
    name: str
    generator: str
    """f as a formula in the likelihood ratio t."""
    score: Callable[[Tensor], Tensor]
    """The link s(r) = f′(e^r), as a function of the log-ratio r = log t."""
    exponent: Callable[[Tensor], Tensor] | None = None
    """The exponent in s that is clipped at EXPONENT_LIMIT. A built-in without one must have a bounded gradient."""


class CheckedDivergence(Divergence):
    """A divergence whose link is known to match its generator, and to stay finite far from the reference."""


def bounded_expm1(x: Tensor) -> Tensor:
    """e^x − 1, continued along its tangent past the limit. A clamp would leave a collapsed response no gradient."""
    return x.clamp(max=EXPONENT_LIMIT).expm1() + math.exp(EXPONENT_LIMIT) * (x - EXPONENT_LIMIT).relu()


def _squaredpo(r: Tensor) -> Tensor:
    # This is the paper's clip. Do not detach the exponential: the loss would be the same, but not its gradient.
    return r * (-r).clamp(max=EXPONENT_LIMIT).exp()


def _js(r: Tensor) -> Tensor:
    return math.log(2) - (-r).logaddexp(r.new_zeros(()))


def _alpha_divergence(alpha: float) -> Divergence:
    """TRL's parametrisation: α = 1 is DPO and α = 0 is forward KL."""
    # Formulas are read in exact arithmetic, so this one gets the short fraction that α stands for. The link uses α.
    a = Fraction(alpha).limit_denominator(10**6)
    at_the_poles = {Fraction(0): "t - 1 - log(t)", Fraction(1): "t*log(t) - t + 1"}
    generator = at_the_poles.get(a, f"(t**({a}) - 1 - ({a})*(t - 1))/(({a})*({a} - 1))")
    if alpha == 1:
        return CheckedDivergence("alpha", generator, lambda r: r)
    rate = alpha - 1
    return CheckedDivergence("alpha", generator, lambda r: bounded_expm1(rate * r) / rate, lambda r: rate * r)


def built_in(alpha: float = 0.5) -> dict[str, Divergence]:
    divergences = [
        CheckedDivergence("squaredpo", "log(t)**2/2", _squaredpo, lambda r: -r),
        CheckedDivergence("dpo", "t*log(t)", lambda r: r),
        CheckedDivergence("chipo", "(t - 1)**2/2 + t*log(t)", lambda r: bounded_expm1(r) + r, lambda r: r),
        CheckedDivergence("forward_kl", "-log(t)", lambda r: -bounded_expm1(-r), lambda r: -r),
        CheckedDivergence("js", "t*log(t) - (t + 1)*log((t + 1)/2)", _js),
        _alpha_divergence(alpha),
    ]
    return {divergence.name: divergence for divergence in divergences}


def generator_formula(text: str, alpha: float = 0.5) -> str:
    """A built-in's formula, or `text` itself if it is not a name."""
    known = built_in(alpha)
    if text.lower() in known:
        return known[text.lower()].generator
    if text.isidentifier() and text != "t":
        raise UserError(f"Choose from {', '.join(known)}, or give a formula in t.{suggestion(text, known)}")
    return text
