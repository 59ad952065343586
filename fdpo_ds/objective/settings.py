from pathlib import Path
from typing import Annotated

from pydantic import Field, InstanceOf, PlainValidator

from fdpo_ds.common.errors import UserError
from fdpo_ds.common.schema import POSITIONAL, Settings
from fdpo_ds.objective.divergences import Divergence, built_in
from fdpo_ds.objective.lookup import checked_name_or_formula

Alpha = Annotated[float, Field(ge=-20, le=20)]


def _checked(divergence: object) -> str | Divergence:
    return divergence if isinstance(divergence, Divergence) else checked_name_or_formula(str(divergence))


class ObjectiveSettings(Settings):
    """Objective"""

    divergence: Annotated[str | InstanceOf[Divergence], PlainValidator(_checked)] = Field(
        "squaredpo", description=f'{", ".join(built_in())}, or a generator as a formula in t, such as "log(t)**2/2".'
    )
    beta: float = Field(0.01, gt=0)
    """The strength of the pull toward the reference."""
    f_alpha_divergence_coef: Alpha = 0.5
    """α of the alpha divergence, as TRL defines it: 1 is dpo and 0 is forward_kl."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The assumed share of flipped labels (conservative DPO)."""
    nll_weight: float = Field(0.0, ge=0)
    """The weight of an added term: the chosen response's negative log-likelihood per token."""

    @property
    def needs_clipping(self) -> bool:
        """Unless the link's slope is known to be bounded, one pair can give a gradient norm of 1e20."""
        known = built_in(self.f_alpha_divergence_coef).get(self.divergence)  # type: ignore[arg-type]
        return known is None or known.exponent is not None

    def refuse_unclipped(self, statement: str) -> None:
        """Refuses a file that turns clipping off, which is harmless in the trainer that the file was written for."""
        if self.needs_clipping:
            raise UserError(
                f"{statement} turns gradient clipping off. This objective's gradient is unbounded, so one pair could "
                "destroy the run. Remove that line, or confirm it with --max_grad_norm 0."
            )


class GeneratorSettings(Settings):
    """Generator"""

    generator: Annotated[str, POSITIONAL]
    """A built-in divergence's name, or a formula in t such as "log(t)**2/2"."""
    f_alpha_divergence_coef: Alpha = 0.5
    """α, for the generator named alpha."""
    as_json: bool = Field(False, alias="json")
    """Print JSON."""


class DivergenceSettings(GeneratorSettings):
    """Say whether a generator is DPO-inducing and displacement-resistant, and why."""

    output_dir: Path = Path("figures")
    """Where the figures go."""


class SimplexSettings(GeneratorSettings):
    """Solve the full and the in-sample problem over a few responses, to see what displacement a generator implies."""

    reference: list[float] = Field([0.3, 0.3, 0.2, 0.2])
    """Each response's probability under the reference."""
    rewards: list[float] = Field([1.0, 0.0, 1.0, 0.5])
    """Each response's reward."""
    in_sample: list[int] = Field([0, 1])
    """The responses that the data holds, counted from 0."""
    beta: float = Field(1.0, gt=0)
    """The strength of the pull toward the reference, on the rewards' scale."""
