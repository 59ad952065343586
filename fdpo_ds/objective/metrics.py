"""The metrics that are logged for a batch of pairs. A name that TRL also logs has the same meaning as in TRL."""

from collections.abc import Mapping

from torch import Tensor

from fdpo_ds.objective.divergences import EXPONENT_LIMIT, NOISE_NATS
from fdpo_ds.objective.loss import Objective, Scores


def pair_metrics(
    objective: Objective, policy: Scores, reference: Scores, token_counts: Tensor, columns: Mapping[str, Tensor]
) -> dict[str, float]:
    """Means over the pairs. Only the loss depends on `loss_type` and `ld_alpha`."""
    beta, logps = objective.settings.beta, policy.logps
    ratios, divergence = logps - reference.logps, objective.divergence
    chosen, rejected = ratios.unbind(1)
    # The effective β makes plain DPO's reward equal to β·s(r). It is 0/0 at r = 0, so a tiny r stands in there.
    nonzero = ratios.double().where(ratios != 0, 1e-8)
    effective_beta = beta * (divergence.score(nonzero) - divergence.score(0 * nonzero)) / nonzero
    link_gap = divergence.score(chosen) - divergence.score(rejected)
    per_pair = {
        "loss": objective.losses(policy, reference, token_counts, columns),
        "rewards/chosen": beta * chosen,
        "rewards/rejected": beta * rejected,
        "rewards/margins": beta * (chosen - rejected),
        "rewards/accuracies": chosen > rejected,
        "scores/margins": beta * link_gap,
        "scores/accuracies": link_gap > 0,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
        "logratios/chosen": chosen,
        "logratios/rejected": rejected,
        "displacement/share": chosen < -NOISE_NATS,
        "beta/effective_chosen": effective_beta[:, 0],
        "beta/effective_rejected": effective_beta[:, 1],
        "beta/clip_share": (divergence.exponent(ratios) if divergence.exponent else 0 * ratios) > EXPONENT_LIMIT,
    }
    return {name: values.double().mean().item() for name, values in per_pair.items()}
