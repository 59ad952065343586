"""Recognising a collapsed run from its metrics."""

import math
from collections.abc import Mapping, Sequence

from fdpo_ds.common.errors import UserError
from fdpo_ds.runs.record import Record, is_plain_sigmoid

ADVICE = "Start a run with a lower --learning_rate, and keep --max_grad_norm on."
_SUSPECT_LOSS = 1e3
"""In units of `loss_scale`. Under SquaredPO, one chosen response 13 nats down takes a batch's mean loss this high."""
_HOPELESS_LOSS = 1e9
_LOWEST_NATS_A_TOKEN = -5
"""Each token of the chosen responses has then become 150 times less likely. Under DPO the loss can stay low."""
_LAST_STEPS = 10
_PAIRS = {"": "the batch", "eval_": "the validation pairs", "displacement/train/": "the tracked training pairs"}

Metrics = Mapping[str, float | None]


class Diverged(UserError):
    """The weights or the gradients are not finite, so the run cannot go on. All ranks raise it together."""


def loss_scale(steps: Sequence[Metrics], record: Record) -> float:
    """The size of a healthy loss. The sigmoid starts at log 2, and others start anywhere: Cal-DPO at 250,000."""
    if is_plain_sigmoid(record.settings):
        return 1
    first = next((loss for step in steps if (loss := step.get("loss")) is not None and math.isfinite(loss)), 0)
    return max(1, abs(first))


def symptom(metrics: Metrics, scale: float, highest_loss: float = _SUSPECT_LOSS) -> str | None:
    """The first sign of collapse in one step's metrics, if there is one. `scale` is the run's `loss_scale`."""
    for prefix, pairs in _PAIRS.items():
        loss, fall = metrics.get(f"{prefix}loss", 0), metrics.get(f"{prefix}logratios/chosen_per_token")
        if loss is None or not math.isfinite(loss):
            return f"the loss on {pairs} is not finite"
        if loss > highest_loss * scale:
            return f"the loss on {pairs} is {loss:.3g}"
        if fall is not None and fall < _LOWEST_NATS_A_TOKEN:
            return f"the chosen responses of {pairs} are {-fall:.3g} nats a token below the reference"
    return None


def verdict(steps: Sequence[Metrics], record: Record) -> str | None:
    """A warning that continues the words "This run", or None if every step was healthy."""
    scale = loss_scale(steps, record)
    found = {step["step"]: sign for step in steps if (sign := symptom(step, scale))}
    if not found:
        return None
    first, last = next(iter(found)), next(reversed(found))
    signs = f"at step {last}, {found[last]}. {len(found):,} of {len(steps):,} steps show a sign, from step {first} on"
    ending = [step["step"] in found for step in steps[-_LAST_STEPS:]]
    if symptom(steps[-1], scale, _HOPELESS_LOSS) or 2 * sum(ending) > len(ending):
        return f"has collapsed: {signs}. Do not use its model. {ADVICE}"
    return f"has shown signs of collapse: {signs}. Check its curves and its most displaced pairs."
