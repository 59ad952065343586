"""From a name or a formula to a divergence. SymPy is only imported for a formula."""

from functools import cache

from fdpo_ds.objective.divergences import Divergence, SoundDivergence, built_in, generator_formula


@cache
def checked_divergence(text: str) -> str:
    """A built-in's name in lower case, or a formula that can be trained with."""
    if text.lower() in built_in():
        return text.lower()
    formula = generator_formula(text)
    from fdpo_ds.objective.theory import Generator

    Generator(formula).check_trainable()
    return formula


def get_divergence(divergence: str | Divergence, alpha: float = 0.5) -> Divergence:
    if isinstance(divergence, SoundDivergence):
        return divergence
    if isinstance(divergence, Divergence):
        from fdpo_ds.objective.own_score import made_sound

        return made_sound(divergence)
    if known := built_in(alpha).get(checked_divergence(divergence)):
        return known
    from fdpo_ds.objective.symbolic import divergence_from_formula

    return divergence_from_formula(divergence)
