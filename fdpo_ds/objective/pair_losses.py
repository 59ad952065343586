"""The built-in losses. To add one, write a function and decorate it: its name is then a `--loss_type`.

They import torch only when they run, because the settings read their names and traits.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fdpo_ds.objective.divergences import bounded_expm1
from fdpo_ds.objective.pair_logps import PairLogps, PairLoss, pair_loss

if TYPE_CHECKING:
    from torch import Tensor

_F, _SMOOTHING, _MARGIN, _LD = "divergence", "label_smoothing", "margin_column", "ld_alpha"
_LARGEST_SQUARED = 1e5
"""Past this, IPO's square continues along its tangent, since the square of an exponential link would overflow."""
_MOST_LOGP_PER_TOKEN = -1e-7
"""At 0, ORPO's odds would be infinite."""


def logistic(logit: Tensor, smoothing: float = 0.0) -> Tensor:
    """−log σ(logit). Label smoothing mixes in the flipped pair's loss."""
    from torch.nn.functional import logsigmoid

    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit) if smoothing else -logsigmoid(logit)


@pair_loss(_F, _SMOOTHING, _MARGIN, _LD, bounded=True)
def sigmoid(pairs: PairLogps) -> Tensor:
    return logistic(pairs.logit(pairs.link_gap), pairs.settings.label_smoothing)


@pair_loss(_F, _SMOOTHING, _MARGIN, _LD, bounded=True)
def sigmoid_norm(pairs: PairLogps) -> Tensor:
    return logistic(pairs.logit(pairs.link_gap_per_token), pairs.settings.label_smoothing)


@pair_loss(_F, _MARGIN, _LD, bounded=True)
def hinge(pairs: PairLogps) -> Tensor:
    return (1 - pairs.logit(pairs.link_gap)).relu()


@pair_loss(_F, _LD)
def ipo(pairs: PairLogps) -> Tensor:
    gap = pairs.link_gap_per_token
    near = gap.clamp(-_LARGEST_SQUARED, _LARGEST_SQUARED)
    error = near - 1 / (2 * pairs.beta)
    return error**2 + 2 * error.detach() * (gap - near)


@pair_loss(_F, _SMOOTHING, _MARGIN, _LD, bounded=True)
def robust(pairs: PairLogps) -> Tensor:
    logit, epsilon = pairs.logit(pairs.link_gap), pairs.settings.label_smoothing
    return ((1 - epsilon) * logistic(logit) - epsilon * logistic(-logit)) / (1 - 2 * epsilon)


@pair_loss(_F, _SMOOTHING, _MARGIN, _LD, bounded=True, label_smoothing=0.001)
def exo_pair(pairs: PairLogps) -> Tensor:
    logit, epsilon = pairs.logit(pairs.link_gap), pairs.settings.label_smoothing
    wins = logit.sigmoid() * (-logistic(logit) - math.log1p(-epsilon))
    return wins + (-logit).sigmoid() * (-logistic(-logit) - math.log(epsilon))


@pair_loss(_F, _SMOOTHING, _MARGIN, _LD, bounded=True)
def udpo(pairs: PairLogps) -> Tensor:
    logit, epsilon = pairs.logit(pairs.link_gap), pairs.settings.label_smoothing
    odds = epsilon / (1 - epsilon)
    log_mixture = (-logistic(logit)).logaddexp((math.log(odds) if odds else -math.inf) - logistic(-logit))
    return -(1 + odds**0.5) / (1 - odds**0.5) * log_mixture


@pair_loss(_F, _MARGIN, _LD, "discopop_tau")
def discopop(pairs: PairLogps) -> Tensor:
    logit = pairs.logit(pairs.link_gap)
    gate = logit / pairs.settings.discopop_tau
    # σ(gate)·exp(−logit) as one exponential, since its factors would be 0 and infinity.
    return (-gate).sigmoid() * logistic(logit) + bounded_expm1(-logistic(gate) - logit) + 1


@pair_loss(_LD, bounded=True)
def nca_pair(pairs: PairLogps) -> Tensor:
    chosen, rejected = (pairs.beta * ratio for ratio in pairs.log_ratios)
    return logistic(chosen) + logistic(-chosen) / 2 + logistic(-rejected) / 2


@pair_loss(_LD, bounded=True)
def bco_pair(pairs: PairLogps) -> Tensor:
    chosen, rejected = (pairs.beta * ratio for ratio in pairs.log_ratios)
    return logistic(chosen) + logistic(-rejected)


@pair_loss(_LD)
def sppo_hard(pairs: PairLogps) -> Tensor:
    (chosen, rejected), target = pairs.log_ratios, 1 / (2 * pairs.beta)
    return (chosen - target) ** 2 + (rejected + target) ** 2


@pair_loss(_LD, bounded=True)
def apo_zero(pairs: PairLogps) -> Tensor:
    chosen, rejected = (pairs.beta * ratio for ratio in pairs.log_ratios)
    return (-chosen).sigmoid() + rejected.sigmoid()


@pair_loss(_LD, bounded=True)
def apo_down(pairs: PairLogps) -> Tensor:
    chosen, rejected = (pairs.beta * ratio for ratio in pairs.log_ratios)
    return chosen.sigmoid() + (rejected - chosen).sigmoid()


def _sorted(values: Tensor) -> Tensor:
    # Stable, so that every rank breaks ties alike.
    return values.sort(stable=True).values


@pair_loss(_SMOOTHING, _LD, whole_step=True, bounded=True)
def aot(pairs: PairLogps) -> Tensor:
    gaps = _sorted(pairs.chosen - pairs.rejected) - _sorted(pairs.ref_chosen - pairs.ref_rejected)
    return logistic(pairs.beta * gaps, pairs.settings.label_smoothing)


@pair_loss(_SMOOTHING, _LD, whole_step=True, bounded=True)
def aot_unpaired(pairs: PairLogps) -> Tensor:
    chosen, rejected = map(_sorted, pairs.log_ratios)
    return logistic(pairs.beta * (chosen - rejected), pairs.settings.label_smoothing)


@pair_loss(bounded=True)
def sft(pairs: PairLogps) -> Tensor:
    return pairs.chosen_nll


@pair_loss(_F, _MARGIN, _LD, "dpop_lambda", bounded=True)
def dpop(pairs: PairLogps) -> Tensor:
    fall = (pairs.ref_chosen - pairs.chosen).relu()
    return logistic(pairs.logit(pairs.link_gap - pairs.settings.dpop_lambda * fall))


@pair_loss(_MARGIN, _LD, "dpo_shift_lambda", bounded=True)
def dpo_shift(pairs: PairLogps) -> Tensor:
    chosen, rejected = pairs.log_ratios
    return logistic(pairs.logit(chosen - pairs.settings.dpo_shift_lambda * rejected))


@pair_loss(_F, _MARGIN, _LD, "bdpo_lambda", bounded=True)
def bdpo(pairs: PairLogps) -> Tensor:
    (chosen, rejected), share = pairs.log_ratios, pairs.settings.bdpo_lambda
    mixture = (rejected + math.log(share)).logaddexp(rejected.new_full((), math.log1p(-share)))
    return logistic(pairs.logit(pairs.link(chosen) - pairs.link(mixture)))


@pair_loss(_LD, beta=0.001)
def cal_dpo(pairs: PairLogps) -> Tensor:
    chosen, rejected = pairs.log_ratios
    return logistic(chosen - rejected) + sppo_hard(pairs) / 2


@pair_loss(_SMOOTHING, _MARGIN, "simpo_gamma", bounded=True, beta=2.0)
def simpo(pairs: PairLogps) -> Tensor:
    gap = pairs.chosen / pairs.chosen_length - pairs.rejected / pairs.rejected_length
    return logistic(pairs.logit(gap) - pairs.settings.simpo_gamma, pairs.settings.label_smoothing)


@pair_loss(_SMOOTHING, _MARGIN, "cpo_alpha", bounded=True)
def cpo(pairs: PairLogps) -> Tensor:
    preference = logistic(pairs.logit(pairs.chosen - pairs.rejected), pairs.settings.label_smoothing)
    return preference + pairs.settings.cpo_alpha * pairs.chosen_nll


@pair_loss()
def orpo(pairs: PairLogps) -> Tensor:
    per_token = pairs.chosen / pairs.chosen_length, pairs.rejected / pairs.rejected_length
    chosen, rejected = (logp - (-logp.clamp(max=_MOST_LOGP_PER_TOKEN).expm1()).log() for logp in per_token)
    return pairs.chosen_nll + pairs.beta * logistic(chosen - rejected)


BUILT_IN: dict[str, PairLoss] = {name: loss for name, loss in dict(globals()).items() if hasattr(loss, "traits")}
