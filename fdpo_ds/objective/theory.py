"""What the paper's theory says about a generator (Pipano et al., arXiv 2602.06788)."""

import math
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import mpmath
import numpy as np
import sympy

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import built_in
from fdpo_ds.objective.formula import numeric, parse_formula, t

_PATIENCE_SECONDS = 10
_DIGITS = 60
_SCAN = [math.exp(r) for r in np.sinh(np.linspace(-4.1, 4.1, 821))]
"""t from 1e-13 to 1e13, in steps of 1% near t = 1."""
_PROBES = (0.01, 0.3, 0.8, 1.7, 6.0, 90.0)
_MOST_MINIMA = 8


@dataclass(frozen=True)
class Verdict:
    value: bool | None
    """None means that the question could not be decided."""
    reason: str


@dataclass(frozen=True)
class Twin:
    """A built-in whose loss is the same once β is multiplied by `beta_factor`."""

    name: str
    generator: str
    beta_factor: float


class _OutOfTime(BaseException):
    """This does not derive from Exception, because SymPy would catch it."""


def _attempt(work: Callable[[], Any]) -> Any:
    """The result of `work`, or None if SymPy gives up or does not finish in time."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    can_interrupt = threading.current_thread() is threading.main_thread()
    if can_interrupt:
        previous = signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, _PATIENCE_SECONDS)
    try:
        return work()
    except (_OutOfTime, Exception):
        return None
    finally:
        if can_interrupt:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)


def _limit(expression: Any, point: Any) -> tuple[float, float] | None:
    """The lower and the upper limit. They differ where the expression oscillates."""

    def bounds() -> tuple[float, float]:
        value = sympy.limit(expression, t, point)
        return (float(value.min), float(value.max)) if isinstance(value, sympy.AccumBounds) else (float(value),) * 2

    found = _attempt(bounds)
    return None if found is None or math.isnan(found[0]) else found


class Generator:
    """A function f on t > 0. Each verdict is worked out when it is first asked for."""

    def __init__(self, f: Any) -> None:
        self.f = parse_formula(f) if isinstance(f, str) else f
        self.slope = self.f.diff(t)
        self._f_at, self._slope_at = numeric(self.f), numeric(self.slope)
        for point in (1.0, *_PROBES, *_SCAN[::20]):
            if not mpmath.isfinite(_real(self._f_at, point)):
                raise UserError(
                    f"{self.f} is not a finite real number at t = {point:.3g}. A generator needs all t > 0."
                )

    @property
    def at_one(self) -> float:
        value = float(_real(self._f_at, 1))
        return 0.0 if abs(value) < 1e-12 else value

    @property
    def link(self) -> Any:
        """f′(e^r), as an expression in r."""
        tidy = min(self.slope, _attempt(lambda: sympy.simplify(self.slope)) or self.slope, key=sympy.count_ops)
        return tidy.subs(t, sympy.exp(sympy.Symbol("r", real=True)))

    @cached_property
    def dpo_inducing(self) -> Verdict:
        slope = _limit(self.slope, 0)
        if slope is not None and slope[0] == slope[1]:
            if slope[0] == -math.inf:
                return Verdict(True, "f′(t) → −∞ as t → 0⁺ (Corollary 1).")
            reason = f"f′(t) → {slope[0]:.6g}, not −∞, as t → 0⁺, so the optimum may drop responses (Corollary 1)."
            return Verdict(False, reason)
        at_zero = _limit(self.f, 0)
        if at_zero is not None and at_zero[0] == math.inf:
            return Verdict(True, "f(t) → ∞ as t → 0⁺ (Theorem 1).")
        if at_zero is not None and at_zero[0] == at_zero[1] > -math.inf:
            chord = _limit((self.f - sympy.limit(self.f, t, 0)) / t, 0)
            # SymPy's range for an oscillation can be too wide, so an unbounded one proves nothing.
            if chord is not None and (chord[0] > -math.inf or chord[1] == -math.inf):
                bound = "unbounded" if chord[1] == -math.inf else "bounded"
                return Verdict(bound == "unbounded", f"(f(t) − f(0))/t is {bound} below near 0 (Theorem 1).")
        return Verdict(None, "The limits at 0 that Corollary 1 and Theorem 1 need could not be found.")

    @cached_property
    def _slopes(self) -> list[tuple[float, Any]]:
        return [(point, slope) for point in _SCAN if mpmath.isfinite(slope := _real(self._slope_at, point))]

    @cached_property
    def argmin(self) -> float | None:
        """The least t at which f is lowest: 0 or inf if f only falls toward that end, and None if unknown."""
        signs = [(point, slope > 0) for point, slope in self._slopes if slope != 0]
        brackets = [(low, high) for (low, rose), (high, rises) in pairwise(signs) if rises and not rose]
        ends = [_limit(self.f, 0), _limit(self.f, sympy.oo)]
        if len(brackets) > _MOST_MINIMA or not signs or ends[0] is None or ends[1] is None:
            return None
        for (point, rises), end, is_outward in zip((signs[0], signs[-1]), ends, (True, False), strict=True):
            # If f still falls where the scan ends, but its limit is higher, a minimum lies beyond the scan.
            if end and rises == is_outward and end[0] > _real(self._f_at, point) + 1e-30:
                return None
        candidates = [(float(_real(self._f_at, point)), point) for point in map(self._turning_point, brackets)]
        lowest = min((value for value, _ in candidates), default=math.inf)
        # A limit at 0 or ∞ counts only if it is lower than every local minimum.
        candidates += [
            (end[0], point) for end, point in zip(ends, (0.0, math.inf), strict=True) if end and end[0] < lowest - 1e-12
        ]
        lowest = min((value for value, _ in candidates), default=math.inf)
        return min((point for value, point in candidates if value <= lowest + 1e-12), default=None)

    def _turning_point(self, bracket: tuple[float, float]) -> float:
        low, high = bracket
        if low <= 1 <= high and _real(self._slope_at, 1) == 0:
            return 1.0
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (low, middle) if _real(self._slope_at, middle) > 0 else (middle, high)
        return float(f"{low:.12g}")

    @property
    def displacement_resistant(self) -> Verdict:
        if self.argmin is None:
            return Verdict(None, "The minimum of f could not be found.")
        if self.argmin == math.inf:
            return Verdict(True, "f has no minimum: it is lowest as t → ∞.")
        if self.argmin >= 1:
            return Verdict(True, f"f is lowest at t = {self.argmin:.5g} ≥ 1. That is necessary, not sufficient.")
        where = f"at t = {self.argmin:.5g} < 1" if self.argmin else "as t → 0⁺"
        reason = f"f is lowest {where}, so responses in the data can lose probability to those outside (Lemma 2)."
        return Verdict(False, reason)

    def _first_move(self, direction: int) -> float | None:
        """The t nearest to 1 where f′ is seen to rise (+1) or to fall (−1)."""
        moves = [low for (low, a), (_, b) in pairwise(self._slopes) if direction * (b - a) > 1e-25 * (1 + abs(a))]
        return min(moves, key=lambda point: abs(math.log(point)), default=None)

    @cached_property
    def convex(self) -> Verdict:
        if (fall := self._first_move(-1)) is not None:
            return Verdict(False, f"f′ falls near t = {fall:.3g}.")
        second = _attempt(lambda: sympy.factor(sympy.together(self.slope.diff(t)).replace(sympy.DiracDelta, _impulse)))
        if second is not None and second.is_nonnegative:
            return Verdict(True, "f″ ≥ 0 for all t > 0.")
        return Verdict(None, "f′ never falls on a scan from 1e-13 to 1e13, but f″ ≥ 0 could not be proved.")

    @property
    def monotone_score(self) -> Verdict:
        """Whether the link never falls as r grows. Since s(r) = f′(e^r), this holds exactly when f is convex."""
        if (fall := self._first_move(-1)) is not None:
            reason = f"The link falls near r = {math.log(fall):.2g}, so it can rank a pair against its log-ratios."
            return Verdict(False, reason)
        return Verdict(True, "The link never falls, because f is convex.") if self.convex.value else self.convex

    @cached_property
    def twin(self) -> Twin | None:
        """The built-in with the same loss, if any. A constant in f′ cancels in the loss, and a factor goes into β."""
        gains = _gains(self._slope_at)
        # For the alpha family, the gains at 4 and at 2 are in the ratio 2^(α−1) + 1.
        base = _real(self._slope_at, 1)
        at_two = _real(self._slope_at, 2) - base
        ratio = float((_real(self._slope_at, 4) - base) / at_two) if at_two else math.nan
        alpha = round(1 + math.log2(ratio - 1), 9) if 1 + 2**-20 < ratio < 2**20 else 0.5
        for name, divergence in built_in(alpha).items():
            theirs = _gains(numeric(parse_formula(divergence.generator).diff(t)))
            factor = gains[0] / theirs[0]
            if factor > 0 and np.allclose(gains, factor * theirs, rtol=1e-7, atol=0):
                label = f"alpha with α = {alpha:g}" if name == "alpha" else name
                return Twin(label, divergence.generator, round(factor, 9))
        return None

    @cached_property
    def linear_term_note(self) -> str | None:
        """A warning if the verdict on displacement flips when f loses its linear term, which the loss ignores."""
        if (verdict := self.displacement_resistant.value) is None:
            return None
        nonlinear = sympy.Add(*(term for term in sympy.Add.make_args(self.f) if term.diff(t).has(t)))
        others = [nonlinear - nonlinear.subs(t, 1)] if nonlinear.has(t) else []
        others += [parse_formula(self.twin.generator)] if self.twin else []
        for other in others:
            if other != self.f and Generator(other).displacement_resistant.value is (not verdict):
                return (
                    f"This verdict rests only on a linear term, which the loss never sees: {other} gives the same loss "
                    f"and is {'not ' * verdict}displacement-resistant."
                )
        return None

    @property
    def start_note(self) -> str | None:
        """Training starts at r = 0, where the link's slope is f″(1)."""
        rise = _real(self._slope_at, 1 + 1e-9) - _real(self._slope_at, 1 - 1e-9)
        if rise > 1e-20:
            return None
        effect = "pushes the wrong way" if rise < -1e-20 else "has no gradient"
        return f"f″(1) is not positive, so at the reference, where training starts, the loss {effect}."

    def check_trainable(self, must_be_dpo_inducing: bool = True) -> None:
        if self.at_one:
            raise UserError(f"A generator needs f(1) = 0, and {self.f} gives {self.at_one:.6g}. Subtract that.")
        if must_be_dpo_inducing and not self.dpo_inducing.value:
            verdict = "is not" if self.dpo_inducing.value is False else "cannot be shown to be"
            raise UserError(
                f"{self.f} {verdict} DPO-inducing: {self.dpo_inducing.reason} Adding t*log(t) usually makes it so. "
                "To train it as it is, as a baseline, add --allow_any_generator."
            )


def _impulse(*_: Any) -> Any:
    """Stands for the Dirac delta that a kink in f puts into f″. Only its sign matters."""
    return sympy.Dummy(nonnegative=True)


def _real(function: Callable[[Any], Any], point: float) -> Any:
    """The value with many digits, or NaN where there is no real one."""
    with mpmath.workdps(_DIGITS):
        try:
            value = mpmath.mpmathify(function(mpmath.mpf(point)))
        except (ArithmeticError, ValueError, MemoryError):
            return mpmath.nan
    return value if isinstance(value, mpmath.mpf) else mpmath.nan


def _gains(slope: Callable[[Any], Any]) -> np.ndarray:
    """f′(t) − f′(1) at each probe."""
    return np.array([float(_real(slope, point) - _real(slope, 1)) for point in _PROBES])
