"""The built-in generators f and their scores s(r) = f′(e^r), up to a constant.

Scores use tensor methods only, so naming a divergence imports no torch.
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
"""Regrouping pairs into other packs moves a log-ratio by less than this, so a smaller fall is not displacement."""


@dataclass(frozen=True)
class Divergence:
    name: str
    generator: str
    """f as a formula in the likelihood ratio t."""
    score: Callable[[Tensor], Tensor]
    """s as a function of the log-ratio r = log t."""
    exponent: Callable[[Tensor], Tensor] | None = None
    """The exponent in s that is clipped at EXPONENT_LIMIT, if there is one."""


class SoundDivergence(Divergence):
    """One whose score is known to follow its formula, and to be finite far from the reference."""


def _bounded_expm1(x: Tensor) -> Tensor:
    """e^x − 1, continued along its tangent past the limit: a plain clamp would zero the gradient that recovers."""
    return x.clamp(max=EXPONENT_LIMIT).expm1() + math.exp(EXPONENT_LIMIT) * (x - EXPONENT_LIMIT).relu()


def _squaredpo(r: Tensor) -> Tensor:
    # The paper's clip. The gradient flows through the exponential: detaching it keeps the loss and changes the method.
    return r * (-r).clamp(max=EXPONENT_LIMIT).exp()


def _js(r: Tensor) -> Tensor:
    return math.log(2) - (-r).logaddexp(r.new_zeros(()))


def _alpha_divergence(alpha: float) -> Divergence:
    """TRL's parametrisation: α = 1 is DPO and α = 0 is forward KL."""
    if alpha == 1:
        return SoundDivergence("alpha", _alpha_generator(alpha), lambda r: r)
    return SoundDivergence(
        "alpha",
        _alpha_generator(alpha),
        lambda r: _bounded_expm1((alpha - 1) * r) / (alpha - 1),
        lambda r: (alpha - 1) * r,
    )


def _alpha_generator(alpha: float) -> str:
    """The formula is read exactly, so it gets the short fraction that α stands for. The score uses α itself."""
    a = Fraction(alpha).limit_denominator(10**6)
    at_the_poles = {Fraction(0): "t - 1 - log(t)", Fraction(1): "t*log(t) - t + 1"}
    return at_the_poles.get(a, f"(t**({a}) - 1 - ({a})*(t - 1))/(({a})*({a} - 1))")


def built_in(alpha: float = 0.5) -> dict[str, Divergence]:
    divergences = [
        SoundDivergence("squaredpo", "log(t)**2/2", _squaredpo, lambda r: -r),
        SoundDivergence("dpo", "t*log(t)", lambda r: r),
        SoundDivergence("chipo", "(t - 1)**2/2 + t*log(t)", lambda r: _bounded_expm1(r) + r, lambda r: r),
        SoundDivergence("forward_kl", "-log(t)", lambda r: -_bounded_expm1(-r), lambda r: -r),
        SoundDivergence("js", "t*log(t) - (t + 1)*log((t + 1)/2)", _js),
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
