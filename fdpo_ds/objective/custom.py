"""Divergences that are not built in: a formula alone, or a formula with a link that the user wrote.

Either link is checked against exact arithmetic before it is used, and is kept finite far from the reference.
"""

import logging
import math
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from typing import Any

import mpmath
import sympy
import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import EXPONENT_LIMIT, CheckedDivergence, Divergence
from fdpo_ds.objective.formula import numeric, t
from fdpo_ds.objective.theory import Generator

_FAR = 10_000.0
_FORMULA_TEST_POINTS = (-_FAR, -800.0, -45.0, -12.0, -1.5, -0.01, 0.0, 0.01, 1.5, 12.0, 45.0, 800.0, _FAR)
_OWN_LINK_TEST_POINTS = (0.1, -0.1, 0.6, -0.6, 1.7, -1.7, 4.0, -4.0, 9.0, -9.0, 24.0, -24.0)
_INNER_LIMIT = 20.0
"""The argument of exp, sin or cos is capped at e^20. No useful generator needs a larger one."""
_LARGEST_FINITE = 1e30
"""Leaves room in float32 for the factor β and a sum over pairs."""


@cache
def from_formula(formula: str) -> CheckedDivergence:
    generator = Generator(formula)
    if generator.start_note:
        logging.getLogger(__name__).warning(generator.start_note)
    link = _FormulaLink(generator.slope)
    _check_formula_link(link, generator)
    return CheckedDivergence(formula, formula, link, link.exponent)


@lru_cache(maxsize=64)
def from_own_link(divergence: Divergence) -> CheckedDivergence:
    """The user's link, continued along its tangent where it would overflow."""
    _check_own_link(divergence)
    (low, low_slope), (high, high_slope) = (_last_safe_point(divergence.score, side) for side in (-1, 1))

    def link(r: Tensor) -> Tensor:
        return divergence.score(r.clamp(low, high)) - low_slope * (low - r).relu() + high_slope * (r - high).relu()

    return CheckedDivergence(divergence.name, divergence.generator, link, divergence.exponent)


class _FormulaLink:
    """f′(e^r) − f′(1) in torch. Each part is held as mantissa · e^exponent in float64, so e^10000 is never formed."""

    def __init__(self, slope: Any) -> None:
        self._slope = slope
        mantissa, exponent = _split(slope, torch.tensor([-_FAR, -_FAR / 2, _FAR, _FAR / 2, 0], dtype=torch.float64))
        self._at_zero = (mantissa[-1] * exponent[-1].exp()).item()
        # Past the clip, a mantissa that grows with r still gives a gradient. One that does not needs the tangent.
        self._needs_tangent = [bool(mantissa[side].abs() < 1.5 * mantissa[side + 1].abs()) for side in (0, 2)]

    def __call__(self, r: Tensor) -> Tensor:
        mantissa, exponent = _split(self._slope, r.double())
        needs_tangent = (r < 0) * self._needs_tangent[0] + (r > 0) * self._needs_tangent[1]
        tangent = 1 + needs_tangent * (exponent - EXPONENT_LIMIT).relu()
        return (mantissa * exponent.clamp(max=EXPONENT_LIMIT).exp() * tangent - self._at_zero).to(r.dtype)

    def exponent(self, r: Tensor) -> Tensor:
        return _split(self._slope, r.double())[1]


def _split(node: Any, r: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa and the exponent of `node` at t = e^r."""
    zero = r.new_zeros(()).expand_as(r)
    if node.is_number:
        return zero + float(node), zero
    if node == t:
        return zero + 1, r
    if node.is_Pow and not node.exp.is_number:
        return _split(sympy.exp(node.exp * sympy.log(node.base), evaluate=False), r)
    parts = [_split(argument, r) for argument in node.args]
    mantissa, exponent = parts[0]
    if node.is_Add:
        largest = reduce(lambda a, b: a.maximum(b), (exponent for _, exponent in parts))
        return sum((mantissa * (exponent - largest).exp() for mantissa, exponent in parts), zero), largest
    if node.is_Mul:
        return reduce(lambda a, b: (a[0] * b[0], a[1] + b[1]), parts)
    if node.is_Pow:
        return mantissa ** float(node.exp), exponent * float(node.exp)
    if isinstance(node, sympy.log):
        return mantissa.log() + exponent, zero
    if isinstance(node, sympy.Abs):
        return mantissa.abs(), exponent
    if isinstance(node, sympy.sign):
        return mantissa.sign(), zero
    value = mantissa * exponent.clamp(max=_INNER_LIMIT).exp()
    if isinstance(node, sympy.exp):
        return zero + 1, value
    if isinstance(node, sympy.sin | sympy.cos):
        return (value.sin() if isinstance(node, sympy.sin) else value.cos()), zero
    raise UserError(f"Cannot train with {node} in a generator's derivative. Write the formula without it.")


def _exact_link(slope: Any) -> Callable[[float], list[Any]]:
    """A function of r that gives s(r) − s(0) and s′(r) to 200 digits. `slope` is f′."""
    curvature = (t * slope.diff(t)).replace(sympy.DiracDelta, lambda *_: 0)
    functions = numeric(slope - slope.subs(t, 1)), numeric(curvature)
    return mpmath.workdps(200)(lambda r: [function(mpmath.exp(r)) for function in functions])


def _values_and_slopes(link: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
    # A divergence may first be used inside no_grad or inference mode.
    with torch.inference_mode(False), torch.enable_grad():
        r = points.clone().requires_grad_()
        values = link(r)
        slopes = torch.autograd.grad(values.sum(), r)[0] if values.requires_grad else torch.zeros_like(r)
    return values.detach(), slopes


def _check_formula_link(link: _FormulaLink, generator: Generator) -> None:
    """Terms of a formula that cancel can leave nothing but rounding error."""
    r, exact = torch.tensor(_FORMULA_TEST_POINTS, dtype=torch.float32), _exact_link(generator.slope)
    for point, exponent, *ours in torch.stack([r, link.exponent(r), *_values_and_slopes(link, r)], 1).tolist():
        is_right = all(map(math.isfinite, ours))
        if is_right and abs(point) < EXPONENT_LIMIT and exponent < EXPONENT_LIMIT:
            compared = zip(ours, exact(point), strict=True)
            is_right = all(abs(our - truth) <= 1e-5 * abs(truth) + 1e-7 for our, truth in compared)
        if not is_right:
            raise UserError(
                f"The link f′(exp(r)) of {generator.f} cannot be computed reliably at log-ratio {point:g}. "
                "Rewrite the formula without terms that cancel or oscillate, or pass a Divergence from Python."
            )


def _check_own_link(divergence: Divergence) -> None:
    exact = _exact_link(Generator(divergence.generator).slope)
    r = torch.tensor([0, *_OWN_LINK_TEST_POINTS], dtype=torch.float64)
    values, slopes = _values_and_slopes(divergence.score, r)
    for point, *own in torch.stack([r, values - values[0], slopes], 1)[1:].tolist():
        truths = exact(point)
        # A link may be clipped where it is this large, as the built-in ones are.
        if max(map(abs, truths)) > math.exp(EXPONENT_LIMIT):
            continue
        for what, found, truth in zip(("s(r) − s(0)", "its gradient"), own, truths, strict=True):
            if not abs(found - truth) <= 1e-4 * abs(truth) + 1e-6:
                raise UserError(
                    f"The `score` of {divergence.name} is not the derivative of {divergence.generator}: at log-ratio "
                    f"{point:g}, {what} is {found:.6g} and should be {float(truth):.6g}. Write it as f′(exp(r)) "
                    "with nothing detached, or pass the formula alone."
                )


def _last_safe_point(link: Callable[[Tensor], Tensor], side: int) -> tuple[float, float]:
    """The r on this side of 0 at which the tangent takes over, and its slope. r is infinite if nothing overflows."""
    r = side * torch.logspace(-2, 4, 2000, dtype=torch.float32)
    values, slopes = _values_and_slopes(link, r)
    size = values.abs().maximum(slopes.abs())
    if (size <= _LARGEST_FINITE).all():
        return side * math.inf, 0.0
    last = max(0, int((size <= math.exp(EXPONENT_LIMIT)).cumprod(0).sum()) - 1)
    return r[last].item(), slopes[last].item()
