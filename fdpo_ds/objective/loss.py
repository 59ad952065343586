"""The two ways to call the pair losses: `fdpo_loss` for a user's own loop, and `Objective` for a run."""

from functools import partial, reduce

from torch import Tensor

from fdpo_ds.objective.divergences import Divergence
from fdpo_ds.objective.lookup import get_divergence
from fdpo_ds.objective.pair_losses import PairLogps, PairLoss, nll_loss, sigmoid_loss
from fdpo_ds.objective.settings import ObjectiveSettings


def fdpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor,
    ref_rejected_logps: Tensor,
    *,
    divergence: str | Divergence = "squaredpo",
    beta: float = 0.01,
    alpha: float = 0.5,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Each pair's loss, −log σ(β·(s(r_chosen) − s(r_rejected))), where s is the divergence's link.

    The inputs and the result have shape [pairs], and the result is at least float32. A log-prob is the sum over a
    response's tokens.
    """
    # The sigmoid loss does not read the lengths.
    lengths = chosen_logps.new_ones(chosen_logps.shape)
    pairs = PairLogps(chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps, lengths, lengths)
    return sigmoid_loss(pairs, divergence=get_divergence(divergence, alpha), beta=beta, label_smoothing=label_smoothing)


class Objective:
    """The loss that a run's settings describe: a sum of pair losses, each with its parameters bound."""

    def __init__(self, settings: ObjectiveSettings) -> None:
        self.settings = settings
        self.divergence = divergence = get_divergence(settings.divergence, settings.f_alpha_divergence_coef)
        self._terms: list[PairLoss] = [
            partial(sigmoid_loss, divergence=divergence, beta=settings.beta, label_smoothing=settings.label_smoothing),
            partial(nll_loss, weight=settings.nll_weight),
        ]

    def losses(self, logps: Tensor, ref_logps: Tensor, token_counts: Tensor) -> Tensor:
        """Each pair's loss. The arguments have shape [pairs, 2]: the chosen response, then the rejected one."""
        pairs = PairLogps(*logps.unbind(1), *ref_logps.unbind(1), *token_counts.unbind(1))
        return reduce(Tensor.add, (term(pairs) for term in self._terms))
