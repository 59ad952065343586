"""Finds the divergence or the loss that a setting names. A built-in's name imports neither SymPy nor torch."""

import sys
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from fdpo_ds.common.errors import UserError, first_line, suggestion
from fdpo_ds.objective.divergences import CheckedDivergence, Divergence, built_in, generator_formula
from fdpo_ds.objective.pair_logps import PairLoss
from fdpo_ds.objective.pair_losses import BUILT_IN


@cache
def checked_name_or_formula(text: str, allow_any: bool = False) -> str:
    """Returns a built-in's name in lower case, or the formula if training can use it."""
    if text.lower() in built_in():
        return text.lower()
    formula = generator_formula(text)
    from fdpo_ds.objective.theory import Generator

    Generator(formula).check_trainable(must_be_dpo_inducing=not allow_any)
    return formula


def get_divergence(divergence: str | Divergence, alpha: float = 0.5, allow_any: bool = False) -> Divergence:
    if isinstance(divergence, CheckedDivergence):
        return divergence
    if isinstance(divergence, str) and (known := built_in(alpha).get(checked_name_or_formula(divergence, allow_any))):
        return known
    from fdpo_ds.objective.custom import from_formula, from_own_link

    return from_formula(divergence) if isinstance(divergence, str) else from_own_link(divergence)


def get_loss(loss: str | PairLoss) -> PairLoss:
    """A built-in by its name, or a user's function as "module:function". The module may be in the working folder."""
    if callable(loss):
        return loss
    if loss in BUILT_IN:
        return BUILT_IN[loss]
    if ":" not in loss:
        raise UserError(f"Choose from {', '.join(BUILT_IN)}, or give module:function.{suggestion(loss, BUILT_IN)}")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = resolve_name(loss)
    except (ImportError, AttributeError, ValueError) as error:
        way_out = "Give module:function, with the module in the working folder or on PYTHONPATH."
        raise UserError(f"Cannot import {loss} ({first_line(error)}). {way_out}") from None
    if not callable(found):
        raise UserError(f"{loss} is not a function.")
    return found


def loss_name(loss: str | PairLoss) -> str:
    """How a run records it."""
    if isinstance(loss, str):
        return loss
    return f"{loss.__module__}:{getattr(loss, '__qualname__', type(loss).__qualname__)}"
