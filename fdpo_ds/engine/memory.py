"""Fitting the token budget and activation checkpointing to the device's memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.engine.settings import MemorySettings
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.model.head import CHUNK_LOGITS

LARGEST_BUDGET = {"cpu": 1024, "cuda": 32768}
"""Larger packs are no faster: a GPU is already busy, and a CPU's activations leave its caches."""
_SMALLEST_BUDGET = {"cpu": 1024, "cuda": 4096}
"""Smaller packs leave a GPU waiting for Python, which costs more than recomputing layers."""
_USABLE_SHARE = 0.9
_BUDGET_STEP = 256


@dataclass(frozen=True)
class MemoryPlan:
    """A pack of n tokens with c checkpointed layers needs n · (kept − c · saving + transient) bytes."""

    settings: MemorySettings
    device_type: str
    room: float
    layers: int
    kept: float
    saving: float
    transient: float

    @classmethod
    def fit(
        cls, settings: MemorySettings, device_type: str, size: Footprint, free: int, kept: tuple[float, float]
    ) -> "MemoryPlan":
        """`kept` is the bytes that a token keeps for the backward pass, without and with all layers checkpointed."""
        kept_in_full, kept_if_checkpointed = kept
        saving = max(0.0, kept_in_full - kept_if_checkpointed) / max(size.layers, 1)
        # Transient memory holds a recomputed layer and its gradients or, on the plain path, the logits and theirs.
        transient = 3 * max(saving, kept_if_checkpointed - 4 * size.layers * size.hidden)
        room = _USABLE_SHARE * free - _head_bytes(device_type)
        return cls(settings, device_type, room, size.layers, kept_in_full, saving, transient)

    def _capacity(self, checkpointed: int) -> float:
        return self.room / (self.kept - checkpointed * self.saving + self.transient)

    @property
    def budget(self) -> int:
        if self.settings.max_tokens_per_pack:
            return self.settings.max_tokens_per_pack
        forced = self.settings.gradient_checkpointing
        tokens = self._capacity(self.layers if forced else 0)
        if forced is None:
            tokens = max(tokens, min(_SMALLEST_BUDGET[self.device_type], self._capacity(self.layers)))
        return _rounded(tokens, self.device_type)

    def checkpointed_layers(self, tokens: int) -> int:
        """The fewest layers to recompute so that a pack fits, so one long pair does not slow down the others."""
        if self.settings.gradient_checkpointing is not None:
            return self.layers if self.settings.gradient_checkpointing else 0
        return next((count for count in range(self.layers) if tokens <= self._capacity(count)), self.layers)

    def bytes_for(self, tokens: int) -> float:
        per_token = self.kept - self.checkpointed_layers(tokens) * self.saving + self.transient
        return tokens * per_token + _head_bytes(self.device_type)

    def preferring(self, budget: int) -> "MemoryPlan":
        """This plan with an earlier run's budget, unless the user set one or that budget is well above this one."""
        if self.settings.max_tokens_per_pack or budget > 1.1 * self.budget:
            return self
        return replace(self, settings=self.settings.model_copy(update={"max_tokens_per_pack": budget}))

    def shrunk(self) -> "MemoryPlan":
        return replace(self, room=0.85 * self.room)


def _head_bytes(device_type: str) -> int:
    return 6 * CHUNK_LOGITS[device_type]


def _rounded(tokens: float, device_type: str) -> int:
    """Rounds down coarsely, so that a small change in free memory changes neither the packs nor their rounding."""
    return int(max(1, min(tokens, LARGEST_BUDGET[device_type]) // _BUDGET_STEP) * _BUDGET_STEP)


def scoring_budget(settings: MemorySettings, device_type: str, size: Footprint, free: int, is_packed: bool) -> int:
    """Without a backward pass only one layer's activations are alive, generously counted here in float32."""
    per_token = 4 * (3 * size.widest + 12 * size.hidden + (0 if is_packed else 6 * size.vocabulary))
    room = _USABLE_SHARE * free - _head_bytes(device_type)
    return settings.max_tokens_per_pack or _rounded(room / per_token, device_type)


def saved_bytes(forward: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """Runs `forward`, and counts the activations that autograd keeps for its backward pass."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Any:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        # A saved output would hold its own graph, and never be freed if the pass fails. ZeRO-3 needs the parameter.
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return forward(), sum(storages.values())


def made_up_pairs(lengths: list[int], tokens: int) -> Pairs:
    """Distinct pairs with these prompt and response lengths, about `tokens` in all, to try memory with."""
    count = max(1, math.floor(tokens / sum(lengths)))
    starts = np.arange(3 * count).reshape(count, 3)
    ids = np.zeros(3 * count + max(lengths), np.int32)
    return Pairs(ids, starts, np.tile(lengths, (count, 1)), np.arange(count), starts[:, 0])
