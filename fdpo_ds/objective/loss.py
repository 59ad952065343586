"""The f-divergence DPO loss."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import Divergence
from fdpo_ds.objective.lookup import get_divergence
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
    """Each pair's loss, −log σ(β·(s(r_chosen) − s(r_rejected))), in at least float32.

    The inputs and the result have shape [pairs]. A log-prob is the sum over a response's tokens.
    """
    logps = (chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps)
    if len({vector.shape for vector in logps}) > 1:
        raise UserError(f"The four log-prob vectors must have one shape, not {[tuple(v.shape) for v in logps]}.")
    chosen, rejected, ref_chosen, ref_rejected = (v.to(torch.promote_types(v.dtype, torch.float32)) for v in logps)
    score = get_divergence(divergence, alpha).score
    margin = beta * (score(chosen - ref_chosen) - score(rejected - ref_rejected))
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


class Objective:
    """The loss that a run's settings describe, on [pairs, 2] tensors: chosen, then rejected."""

    def __init__(self, settings: ObjectiveSettings) -> None:
        self.settings = settings
        self.divergence = get_divergence(settings.divergence, settings.f_alpha_divergence_coef)

    def losses(self, logps: Tensor, ref_logps: Tensor, token_counts: Tensor) -> Tensor:
        losses = fdpo_loss(
            *logps.unbind(1),
            *ref_logps.unbind(1),
            divergence=self.divergence,
            beta=self.settings.beta,
            label_smoothing=self.settings.label_smoothing,
        )
        return losses - self.settings.nll_weight * logps[:, 0] / token_counts[:, 0]
