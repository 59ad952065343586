"""The pair losses. Each is a function from `PairLogps` to one loss per pair, with its parameters as keywords."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import Divergence


@dataclass(frozen=True, eq=False)
class PairLogps:
    """What a loss knows about a batch of pairs. Each tensor has shape [pairs].

    A log-prob is the sum over a response's tokens, and a length is the number of those tokens.
    """

    chosen: Tensor
    rejected: Tensor
    ref_chosen: Tensor
    ref_rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor

    def log_ratios(self) -> tuple[Tensor, Tensor]:
        """log π − log π_ref of the chosen and of the rejected responses, in at least float32."""
        logps = (self.chosen, self.rejected, self.ref_chosen, self.ref_rejected)
        if len({vector.shape for vector in logps}) > 1:
            raise UserError(f"The four log-prob vectors must have one shape, not {[tuple(v.shape) for v in logps]}.")
        chosen, rejected, ref_chosen, ref_rejected = (v.to(torch.promote_types(v.dtype, torch.float32)) for v in logps)
        return chosen - ref_chosen, rejected - ref_rejected


PairLoss = Callable[[PairLogps], Tensor]
"""A loss with its parameters bound. A pair's loss must not depend on the other pairs, which vary with packing."""


def sigmoid_loss(pairs: PairLogps, *, divergence: Divergence, beta: float, label_smoothing: float) -> Tensor:
    """−log σ(β·(s(r_chosen) − s(r_rejected))) for the link s. Label smoothing mixes in the flipped pair's loss."""
    chosen, rejected = map(divergence.score, pairs.log_ratios())
    margin = beta * (chosen - rejected)
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def nll_loss(pairs: PairLogps, *, weight: float) -> Tensor:
    """The chosen response's negative log-likelihood per token, times `weight`."""
    return -weight * pairs.chosen / pairs.chosen_length
