"""A formula's score as a torch function that is as stable in log space as the built-in ones.

Each part of f′(e^r) is carried as mantissa · e^exponent in float64, so that e^10000 is never formed.
"""

import logging
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import mpmath
import sympy
import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import EXPONENT_LIMIT, Divergence, SoundDivergence
from fdpo_ds.objective.formula import numeric, t
from fdpo_ds.objective.theory import Generator

_FAR = 10_000.0
_CHECKPOINTS = (-_FAR, -800.0, -45.0, -12.0, -1.5, -0.01, 0.0, 0.01, 1.5, 12.0, 45.0, 800.0, _FAR)
_INNER_LIMIT = 20.0
"""For the argument of exp, sin or cos, which is itself past any use by e^20."""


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


def exact_score(slope: Any) -> Callable[[float], list[Any]]:
    """s(r) − s(0) and s′(r) in exact arithmetic, from f′."""
    curvature = (t * slope.diff(t)).replace(sympy.DiracDelta, lambda *_: 0)
    functions = numeric(slope - slope.subs(t, 1)), numeric(curvature)

    def at(r: float) -> list[Any]:
        with mpmath.workdps(200):
            return [function(mpmath.exp(r)) for function in functions]

    return at


class _Score:
    def __init__(self, generator: Generator) -> None:
        self._slope = generator.slope
        far = torch.tensor([-_FAR, -_FAR / 2, _FAR, _FAR / 2, 0], dtype=torch.float64)
        mantissa, exponent = _split(self._slope, far)
        self._at_zero = (mantissa[-1] * exponent[-1].exp()).item()
        # As in the built-ins: a mantissa that grows with r keeps a gradient past the clip; otherwise a tangent does.
        self._needs_tangent = [bool(mantissa[side].abs() < 1.5 * mantissa[side + 1].abs()) for side in (0, 2)]
        # The first use may be inside no_grad.
        with torch.inference_mode(False), torch.enable_grad():
            self._check(generator, torch.tensor(_CHECKPOINTS, dtype=torch.float32, requires_grad=True))

    def __call__(self, r: Tensor) -> Tensor:
        mantissa, exponent = _split(self._slope, r.double())
        needs_tangent = (r < 0) * self._needs_tangent[0] + (r > 0) * self._needs_tangent[1]
        tangent = 1 + needs_tangent * (exponent - EXPONENT_LIMIT).relu()
        return (mantissa * exponent.clamp(max=EXPONENT_LIMIT).exp() * tangent - self._at_zero).to(r.dtype)

    def exponent(self, r: Tensor) -> Tensor:
        return _split(self._slope, r.double())[1]

    def _check(self, generator: Generator, r: Tensor) -> None:
        """Against exact arithmetic, because terms that cancel can leave nothing but rounding error."""
        scores = self(r)
        scores.sum().backward()
        assert r.grad is not None
        exact = exact_score(generator.slope)
        for point, exponent, *ours in zip(*(v.tolist() for v in (r, self.exponent(r), scores, r.grad)), strict=True):
            is_sound = all(map(mpmath.isfinite, ours))
            if is_sound and abs(point) < EXPONENT_LIMIT and exponent < EXPONENT_LIMIT:
                is_sound = all(
                    abs(our - truth) <= 1e-5 * abs(truth) + 1e-7 for our, truth in zip(ours, exact(point), strict=True)
                )
            if not is_sound:
                raise UserError(
                    f"The score of {generator.f} cannot be computed reliably at log-ratio {point:g}. "
                    "Rewrite the formula without terms that cancel or oscillate, or pass a Divergence from Python."
                )


@cache
def divergence_from_formula(formula: str) -> Divergence:
    generator = Generator(formula)
    if generator.start_note:
        logging.getLogger(__name__).warning(generator.start_note)
    score = _Score(generator)
    return SoundDivergence(formula, formula, score, score.exponent)
