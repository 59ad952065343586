"""Telling from a run's metrics that it has collapsed."""

import math
from collections.abc import Mapping, Sequence

from fdpo_ds.errors import UserError

ADVICE = "Start a run with a lower --learning_rate, and keep --max_grad_norm on."
_HIGHEST_LOSS = 1000
"""A run starts at log 2."""
_LOWEST_NATS_A_TOKEN = -5
"""Each token of the chosen responses has then become 150 times less likely. Under DPO the loss can stay low."""
_LAST_STEPS = 10
_PAIRS = {"": "the batch", "eval_": "the validation pairs", "displacement/train/": "the tracked training pairs"}

Metrics = Mapping[str, float | None]


class Diverged(UserError):
    """The weights or the gradients are not finite, so the run cannot go on. All ranks raise it together."""


def symptom(metrics: Metrics) -> str | None:
    """What shows a collapse in one step's metrics."""
    for prefix, pairs in _PAIRS.items():
        loss, fall = metrics.get(f"{prefix}loss", 0), metrics.get(f"{prefix}logratios/chosen_per_token")
        if loss is None or not math.isfinite(loss):
            return f"the loss on {pairs} is not finite"
        if loss > _HIGHEST_LOSS:
            return f"the loss on {pairs} is {loss:.3g}"
        if fall is not None and fall < _LOWEST_NATS_A_TOKEN:
            return f"the chosen responses of {pairs} are {-fall:.3g} nats a token below the reference"
    return None


def verdict(steps: Sequence[Metrics]) -> str | None:
    """What follows the run's name in a warning, unless every step was healthy."""
    found = {step["step"]: sign for step in steps if (sign := symptom(step))}
    if not found:
        return None
    first, *_ = found
    last, ending = next(reversed(found)), [step["step"] in found for step in steps[-_LAST_STEPS:]]
    signs = f"{len(found):,} of {len(steps):,} steps show it, the first being step {first}"
    if ending[-1] or 2 * sum(ending) > len(ending):
        return f"has collapsed: at step {last}, {found[last]}. {signs}. Do not use its model. {ADVICE}"
    return f"came near a collapse, though its last step looks sound: at step {last}, {found[last]}. {signs}."
