"""Finds the divergence for a name, a formula or a user's own `Divergence`. A name does not import SymPy."""

from functools import cache

from fdpo_ds.objective.divergences import CheckedDivergence, Divergence, built_in, generator_formula


@cache
def checked_name_or_formula(text: str) -> str:
    """Returns a built-in's name in lower case, or the formula if training can use it."""
    if text.lower() in built_in():
        return text.lower()
    formula = generator_formula(text)
    from fdpo_ds.objective.theory import Generator

    Generator(formula).check_trainable()
    return formula


def get_divergence(divergence: str | Divergence, alpha: float = 0.5) -> Divergence:
    if isinstance(divergence, CheckedDivergence):
        return divergence
    if isinstance(divergence, str) and (known := built_in(alpha).get(checked_name_or_formula(divergence))):
        return known
    from fdpo_ds.objective.custom import from_formula, from_own_link

    return from_formula(divergence) if isinstance(divergence, str) else from_own_link(divergence)
