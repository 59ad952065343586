"""Tries a loss on made-up pairs, so that a mistake in it shows before any model loads."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fdpo_ds.common.errors import UserError
from fdpo_ds.objective.lookup import loss_name
from fdpo_ds.objective.pair_logps import PairLogps, PairLoss, traits_of
from fdpo_ds.objective.settings import ObjectiveSettings

_PAIRS = 6
Link = Callable[[Tensor], Tensor]


class _AnyColumn(dict[str, Tensor]):
    def __init__(self, values: Tensor) -> None:
        self._values = values

    def __missing__(self, name: str) -> Tensor:
        return self._values


def _made_up(settings: ObjectiveSettings, link: Link, part: slice = slice(None)) -> PairLogps:
    """The same few pairs at every call, or a part of them."""
    values = 1 + 9 * torch.rand(7, _PAIRS, generator=torch.Generator().manual_seed(0), device="cpu")[:, part]
    chosen, rejected, ref_chosen, ref_rejected = -values[:4].requires_grad_()
    lengths, columns = (values[4].long(), values[5].long()), _AnyColumn(values[6])
    return PairLogps(chosen, rejected, ref_chosen, ref_rejected, *lengths, -chosen / 5, columns, settings, link)


@torch.inference_mode(False)
@torch.enable_grad()
def check_own_loss(loss: PairLoss, settings: ObjectiveSettings, link: Link) -> None:
    name, together = loss_name(loss), loss(_made_up(settings, link))
    if not isinstance(together, Tensor) or together.shape != (_PAIRS,):
        raise UserError(f"The loss {name} must return a tensor with one loss for each pair. Do not take the mean.")
    if not together.requires_grad:
        raise UserError(f"The loss {name} has no gradient. Compute it from pairs.chosen and pairs.rejected.")
    if traits_of(loss).whole_step:
        return
    alone = torch.cat([loss(_made_up(settings, link, slice(index, index + 1))).reshape(-1) for index in range(_PAIRS)])
    if alone.shape != together.shape or not torch.allclose(alone, together, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise UserError(
            f"A pair's loss under {name} depends on the other pairs, so it would change with packing. "
            "Decorate it with @fdpo_ds.pair_loss(whole_step=True), and it is given the whole step at once."
        )


@torch.inference_mode(False)
def reads_lengths(loss: PairLoss, settings: ObjectiveSettings, link: Link) -> bool:
    pairs = _made_up(settings, link)
    longer = replace(pairs, chosen_length=2 * pairs.chosen_length, rejected_length=3 * pairs.rejected_length)
    return not torch.equal(loss(pairs), loss(replace(longer, chosen_nll=pairs.chosen_nll / 2)))
