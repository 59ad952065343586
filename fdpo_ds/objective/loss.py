"""The two ways to call the pair losses: `fdpo_loss` for a user's own loop, and `Objective` for a run."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.divergences import Divergence
from fdpo_ds.objective.lookup import get_divergence
from fdpo_ds.objective.pair_logps import PairLogps, PairLoss, traits_of
from fdpo_ds.objective.pair_losses import logistic, sft, sigmoid
from fdpo_ds.objective.settings import ObjectiveSettings
from fdpo_ds.objective.trials import check_own_loss, reads_lengths

_DEFAULTS = ObjectiveSettings.parse({})


class Scores(NamedTuple):
    """What one model makes of some pairs. Each tensor is [pairs, 2]: the chosen response, then the rejected one."""

    logps: Tensor
    shared: Tensor | None = None
    """The log-probs of as many leading tokens as the pair's shorter response has."""
    confidence: Tensor | None = None
    """The mean over a response's tokens of log π(token) − log Σᵥ π(v)², from which WPO's weights come."""


class Objective:
    """The loss that a run's settings describe: a weighted sum of pair losses."""

    def __init__(self, settings: ObjectiveSettings) -> None:
        self.settings = settings
        self.divergence = get_divergence(
            settings.divergence, settings.f_alpha_divergence_coef, settings.allow_any_generator
        )
        losses = settings.losses
        self._terms = list(zip(losses, settings.loss_weights or [1.0] * len(losses), strict=True))
        self._terms += [(sft, settings.rpo_alpha)] if settings.rpo_alpha else []
        self.needs_shared, self.needs_confidence = settings.ld_alpha is not None, settings.use_weighting
        # As in TRL, WPO's weights multiply the pooled likelihood term, which ties each pair to all the others.
        self._pools_weights = settings.use_weighting and any(loss is sft for loss, _ in self._terms)
        self.needs_whole_step = self._pools_weights or any(traits_of(loss).whole_step for loss in losses)
        for loss in settings.own_losses:
            check_own_loss(loss, settings, self.divergence.score)

    def losses(
        self,
        policy: Scores,
        reference: Scores,
        token_counts: Tensor,
        columns: Mapping[str, Tensor],
        positions: Tensor | None = None,
    ) -> Tensor:
        """One loss for each pair of `policy`, which are the step's pairs at `positions`, or all of them.

        The other arguments cover the whole step, so that a pooled term does not depend on how the step is packed.
        """
        settings, own = self.settings, ... if positions is None else positions
        lengths, chosen = token_counts[own], policy.logps[..., 0]
        nll = -chosen / token_counts[..., 0].to(chosen.dtype).mean()
        scored, base = self._discounted(policy), self._discounted(reference)[own]
        pairs = PairLogps(
            chosen=scored[..., 0],
            rejected=scored[..., 1],
            ref_chosen=base[..., 0],
            ref_rejected=base[..., 1],
            chosen_length=lengths[..., 0],
            rejected_length=lengths[..., 1],
            chosen_nll=nll.mean().expand_as(nll) if self._pools_weights else nll,
            columns=_Columns(columns, own),
            settings=settings,
            link=self.divergence.score,
        )
        terms = (loss(pairs) if weight == 1 else weight * loss(pairs) for loss, weight in self._terms)
        total = reduce(Tensor.add, terms)
        if settings.nll_weight:
            total = total - settings.nll_weight * chosen / pairs.chosen_length
        if settings.use_weighting:
            assert policy.confidence is not None
            total = total * policy.confidence.detach().sum(-1).exp()
        return total * pairs.columns[settings.weight_column] if settings.weight_column else total

    def _discounted(self, scores: Scores) -> Tensor:
        if self.settings.ld_alpha is None:
            return scores.logps
        assert scores.shared is not None
        return scores.shared + self.settings.ld_alpha * (scores.logps - scores.shared)


class _Columns(Mapping[str, Tensor]):
    """Some pairs' part of each column. A column is read only if a loss asks for it."""

    def __init__(self, columns: Mapping[str, Tensor], positions: Any) -> None:
        self._columns, self._positions = columns, positions

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name][self._positions]

    def __iter__(self) -> Any:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def fdpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor,
    ref_rejected_logps: Tensor,
    *,
    divergence: str | Divergence | None = None,
    beta: float | None = None,
    alpha: float = 0.5,
    label_smoothing: float | None = None,
    loss_type: str | PairLoss | Sequence[str | PairLoss] | None = None,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    **parameters: Any,
) -> Tensor:
    """Each pair's loss. By default it is SquaredPO's, −log σ(β·(s(r_chosen) − s(r_rejected))) with β = 0.01.

    The inputs and the result have shape [pairs], and the result is at least float32. A log-prob is the sum over a
    response's tokens. The keywords and `parameters` mean what the settings of those names do.
    """
    vectors = chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps
    lengths = [one for one in (chosen_lengths, rejected_lengths) if one is not None]
    if len({vector.shape for vector in (*vectors, *lengths)}) > 1:
        shapes = [tuple(vector.shape) for vector in (*vectors, *lengths)]
        raise UserError(f"The four log-prob vectors, and any lengths, must have one shape, not {shapes}.")
    exact = [vector.to(torch.promote_types(vector.dtype, torch.float32)) for vector in vectors]
    if loss_type is None and not parameters:
        # Without settings in between, β may be a tensor, and torch.compile can trace the whole call.
        link = get_divergence(divergence or _DEFAULTS.divergence, alpha).score
        gap = link(exact[0] - exact[2]) - link(exact[1] - exact[3])
        return logistic((_DEFAULTS.beta if beta is None else beta) * gap, label_smoothing or 0.0)
    named = {"divergence": divergence, "beta": beta, "label_smoothing": label_smoothing, "loss_type": loss_type}
    given = {name: value for name, value in named.items() if value is not None}
    settings = ObjectiveSettings.parse({"f_alpha_divergence_coef": alpha} | given | parameters)
    if settings.ld_alpha is not None or settings.use_weighting or settings.named_columns:
        raise UserError("ld_alpha, use_weighting and columns need more than summed log-probs. Use PreferenceEngine.")
    policy, reference = Scores(torch.stack(exact[:2], -1)), Scores(torch.stack(exact[2:], -1))
    objective = Objective(settings)
    if len(lengths) == 2:
        return objective.losses(policy, reference, torch.stack(lengths, -1), {})
    others = (loss for loss in settings.losses if loss is not sigmoid)
    if settings.nll_weight or settings.rpo_alpha or any(reads_lengths(one, settings, lambda r: r) for one in others):
        raise UserError("This loss needs chosen_lengths and rejected_lengths, the responses' numbers of tokens.")
    return objective.losses(policy, reference, torch.ones_like(policy.logps), {})
