"""What a pair loss is given, and how it declares which settings it obeys. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from fdpo_ds.objective.settings import ObjectiveSettings


@dataclass(frozen=True, eq=False)
class PairLogps:
    """What a loss knows about some pairs. Each tensor has shape [pairs].

    A log-prob is the sum over a response's tokens, discounted if `ld_alpha` is set. A length is the number of tokens.
    """

    chosen: Tensor
    rejected: Tensor
    ref_chosen: Tensor
    ref_rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor
    chosen_nll: Tensor
    """Its mean over a step's pairs is the negative log-likelihood per token, pooled over all chosen responses."""
    columns: Mapping[str, Tensor]
    """The numeric columns of the pairs' rows."""
    settings: ObjectiveSettings
    link: Callable[[Tensor], Tensor]
    """The divergence's s(r) = f′(eʳ), up to a constant."""

    @property
    def beta(self) -> float:
        return self.settings.beta

    @property
    def log_ratios(self) -> tuple[Tensor, Tensor]:
        """log π − log π_ref of the chosen and of the rejected responses."""
        return self.chosen - self.ref_chosen, self.rejected - self.ref_rejected

    @property
    def link_gap(self) -> Tensor:
        """s(r_chosen) − s(r_rejected)."""
        chosen, rejected = map(self.link, self.log_ratios)
        return chosen - rejected

    @property
    def link_gap_per_token(self) -> Tensor:
        """As `link_gap`, with each link divided by its length. A constant would not cancel, so s(0) is taken off."""
        at_zero = self.link(self.chosen.new_zeros(()))
        chosen, rejected = (self.link(ratio) - at_zero for ratio in self.log_ratios)
        return chosen / self.chosen_length - rejected / self.rejected_length

    def logit(self, gap: Tensor) -> Tensor:
        """β·gap, less the pair's margin if `margin_column` is set."""
        margin = self.settings.margin_column
        return self.beta * gap - self.columns[margin] if margin else self.beta * gap


PairLoss: TypeAlias = Callable[[PairLogps], "Tensor"]
"""A function that returns one loss for each pair."""


@dataclass(frozen=True)
class LossTraits:
    """Which settings have a meaning for a loss. The others are refused with it."""

    obeys: frozenset[str] = frozenset()
    whole_step: bool = False
    """Whether a pair's loss depends on the other pairs of the step."""
    bounded: bool = False
    """Whether its gradient is bounded wherever the link's is."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The published settings, which apply when the loss is named and they are not."""


def pair_loss(
    *obeys: str, whole_step: bool = False, bounded: bool = False, beta: float = 0.1, **defaults: float
) -> Callable[[PairLoss], PairLoss]:
    """Declares the settings that a loss obeys, such as "divergence", and whether it looks at the whole step."""

    def declare(loss: Any) -> PairLoss:
        loss.traits = LossTraits(frozenset(obeys), whole_step, bounded, {"beta": beta} | defaults)
        return loss

    return declare


def traits_of(loss: PairLoss) -> LossTraits:
    return getattr(loss, "traits", None) or LossTraits(defaults={"beta": 0.1})
