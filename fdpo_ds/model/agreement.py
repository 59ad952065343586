"""Holding the fast path against a loaded model's own forward and backward pass."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.model.families import causal_lm, context_limit
from fdpo_ds.model.overrides import Override, applied
from fdpo_ds.model.selection import Agree, alone, problem_of

LOGPS = "log-probs"
Outcome = dict[str, Tensor]
"""LOGPS, a value for each token, and any other results under the names that a message gives them."""

_WINDOW = 8
_SAMPLE_LENGTHS = ((20, 12, 5), (4, 14, 1))
_ROUNDING = {torch.float32: (0.002, 0.01), torch.bfloat16: (0.02, 0.05)}
"""Gaps that always pass: the mean in nats a token, and the relative error of any other result."""
_NOISE_MULTIPLE = 3


def sample_pairs(model: Any, texts: Sequence[Sequence[int] | np.ndarray]) -> Pairs:
    """Two short pairs cut from real token ids. A prompt and a response each cross the window of `Yardstick`."""
    longest = context_limit(causal_lm(model).config) or 2**31
    lengths = np.clip(_SAMPLE_LENGTHS, 1, longest // 2)
    parts = np.split(np.resize(np.concatenate(texts), lengths.sum()), lengths.cumsum())
    return Pairs.from_ids([tuple(part.tolist() for part in parts[start : start + 3]) for start in (0, 3)])


def _short_windows(model: Any) -> list[Override]:
    """A window of thousands of tokens moves too few log-probs to be seen, and crossing it takes gigabytes of logits.

    So it is shortened for both passes. The attention kernels are probed at its real length.
    """
    config = causal_lm(model).config.get_text_config()
    window = getattr(config, "sliding_window", None) or 0
    owners = [config, *model.modules()] if window > _WINDOW else []
    return [(owner, "sliding_window", _WINDOW) for owner in owners if vars(owner).get("sliding_window") == window]


def _gaps(outcome: Outcome, truth: Outcome) -> dict[str, float]:
    sizes = {name: values.square().mean().sqrt() for name, values in truth.items() if name != LOGPS}
    # Some gradients, such as a key bias's, are nothing but rounding.
    least = 0.05 * float(np.median([size for name, size in sizes.items() if size and "gradient" in name] or [1e-30]))
    gaps = {LOGPS: float((outcome[LOGPS] - truth[LOGPS]).abs().mean())}
    for name, size in sizes.items():
        gaps[name] = float((outcome.get(name, 0) - truth[name]).square().mean().sqrt() / (size + least))
    return gaps


class Yardstick:
    """The model's own results on a sample, and how far from them rounding alone can be."""

    def __init__(self, model: Any, dtype: torch.dtype, own: Callable[[], Outcome], agree: Agree = alone) -> None:
        self._model, self._dtype, self._own, self._agree = model, dtype, own, agree
        self._truth = self._run(own)

    def objection(self, run: Callable[[], Outcome]) -> str | None:
        """What is wrong with the results of `run`, on any rank."""
        if self._agree(None if all(values.isfinite().all() for values in self._truth.values()) else "not finite"):
            # The weights are at fault, which the caller finds and reports.
            return None
        gaps: dict[str, float] = {}
        if problem := self._agree(problem_of(lambda: gaps.update(_gaps(self._run(run), self._truth)))):
            return problem
        if not self._agree(self._first_excess(gaps, {})):
            return None
        return self._agree(self._first_excess(gaps, self._noise))

    def _first_excess(self, gaps: dict[str, float], noise: dict[str, float]) -> str | None:
        for name, gap in gaps.items():
            if not gap <= max(_ROUNDING[self._dtype][name != LOGPS], _NOISE_MULTIPLE * noise.get(name, 0)):
                size = f"{gap:.3g} nats a token" if name == LOGPS else f"{gap:.1%}"
                return f"its {name} are {size} away from the model's own"
        return None

    @cached_property
    def _noise(self) -> dict[str, float]:
        """Deep models, and experts' routing above all, amplify rounding. This moves the embeddings by one rounding."""

        def jitter(_: Any, __: Any, output: Tensor) -> Tensor:
            return output * (1 + torch.finfo(self._dtype).eps * torch.randn(output.shape, generator=random).to(output))

        random = torch.Generator().manual_seed(0)
        with causal_lm(self._model).get_input_embeddings().register_forward_hook(jitter):
            draws = [_gaps(self._run(self._own), self._truth) for _ in range(3)]
        return {name: max(draw[name] for draw in draws) for name in draws[0]}

    def _run(self, run: Callable[[], Outcome]) -> Outcome:
        with applied(_short_windows(self._model)):
            return {name: values.detach().to("cpu", torch.float64) for name, values in run().items()}
