"""What is logged about a batch of pairs. Names that TRL has mean what they mean there."""

from torch import Tensor

from fdpo_ds.objective.loss import Objective

NOISE_NATS = 0.01
"""Regrouping pairs into other packs moves a log-prob by less than this, so a smaller fall is not displacement."""


def pair_metrics(objective: Objective, logps: Tensor, ref_logps: Tensor, token_counts: Tensor) -> dict[str, float]:
    """Means over the pairs. The tensors are [pairs, 2]: chosen, then rejected."""
    beta = objective.settings.beta
    chosen, rejected = (logps - ref_logps).unbind(1)
    score_gap = objective.divergence.score(chosen) - objective.divergence.score(rejected)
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
    }
    return {name: values.double().mean().item() for name, values in per_pair.items()}
