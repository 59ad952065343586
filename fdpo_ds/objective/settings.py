from typing import Annotated

from pydantic import Field, InstanceOf, PlainValidator

from fdpo_ds.objective.divergences import Divergence, get_divergence
from fdpo_ds.schema import Settings


def _checked(divergence: object) -> str | Divergence:
    return divergence if isinstance(divergence, Divergence) else get_divergence(str(divergence)).name


class ObjectiveSettings(Settings):
    """Objective"""

    divergence: Annotated[str | InstanceOf[Divergence], PlainValidator(_checked)] = "squaredpo"
    """squaredpo, dpo, chipo, forward_kl, js or alpha."""
    beta: float = Field(0.01, gt=0)
    """The strength of the pull toward the reference."""
    f_alpha_divergence_coef: float = 0.5
    """α of the alpha divergence, as TRL defines it: 1 is dpo and 0 is forward_kl."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The assumed share of flipped labels (conservative DPO)."""
    nll_weight: float = Field(0.0, ge=0)
    """The weight of an added term: the chosen response's negative log-likelihood per token."""
