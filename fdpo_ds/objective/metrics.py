"""What is logged about a batch of pairs. Names that TRL has mean what they mean there."""

from torch import Tensor

from fdpo_ds.objective.divergences import EXPONENT_LIMIT, NOISE_NATS
from fdpo_ds.objective.loss import Objective


def pair_metrics(objective: Objective, logps: Tensor, ref_logps: Tensor, token_counts: Tensor) -> dict[str, float]:
    """Means over the pairs. The tensors are [pairs, 2]: chosen, then rejected."""
    beta = objective.settings.beta
    ratios, divergence = logps - ref_logps, objective.divergence
    chosen, rejected = ratios.unbind(1)
    # The β with which plain DPO would give the same score. At r = 0 it is a limit, so it is taken just beside.
    nonzero = ratios.double().where(ratios != 0, 1e-8)
    effective_beta = beta * (divergence.score(nonzero) - divergence.score(0 * nonzero)) / nonzero
    score_gap = divergence.score(chosen) - divergence.score(rejected)
    per_pair = {
        "loss": objective.losses(logps, ref_logps, token_counts),
        "rewards/chosen": beta * chosen,
        "rewards/rejected": beta * rejected,
        "rewards/margins": beta * (chosen - rejected),
        "rewards/accuracies": chosen > rejected,
        "scores/margins": beta * score_gap,
        "scores/accuracies": score_gap > 0,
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
