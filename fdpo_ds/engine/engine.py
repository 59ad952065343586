"""The plugin: a model and a DeepSpeed config in, scoring and training steps out."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fdpo_ds.data.pack import Pack, build_pack, to_device
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.planning import plan_packs, scoring_rounds
from fdpo_ds.engine import memory, zero
from fdpo_ds.engine.checks import (
    check_deepspeed_file,
    check_lengths,
    check_packed_path,
    check_quantization,
    check_vocabulary,
)
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.export import export_model
from fdpo_ds.engine.gathered import Gathered
from fdpo_ds.engine.placement import Placement, Setup, should_gather
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.sharded import Sharded
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.model import liger
from fdpo_ds.model.attention import attention_kernel
from fdpo_ds.model.cpu_bfloat16 import fast_products
from fdpo_ds.model.families import is_quantized, obstacle_to_packing
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.model.scorer import Scorer, pair_ches, pair_logps
from fdpo_ds.objective.loss import Objective
from fdpo_ds.objective.metrics import pair_metrics

log = logging.getLogger(__name__)

_PROBE_LENGTHS = [96, 16, 16]
_MEMORY_TRIES = 8


class PreferenceEngine:
    """Scores and trains a transformers or PEFT causal model. See docs/api.md.

    Every rank makes the same calls with the same pairs; the engine splits the work and returns whole results.
    """

    def __init__(
        self,
        model: Any,
        config: Path | str | Mapping[str, Any] | DeepSpeedFile | None = None,
        *,
        total_steps: int | None = None,
        **settings: Any,
    ) -> None:
        self.model, self.world = model, World.join()
        file = DeepSpeedFile.read(config)
        check_deepspeed_file(file)
        self.settings = file.reconcile(EngineSettings.parse(settings), self.world.size)
        self._size = Footprint.of(model)
        if self._size.trainable:
            self.settings = _with_usable_schedule(self.settings, file, total_steps)
        self.objective = Objective(self.settings)
        dtype = self.world.dtype(self.settings.dtype)
        obstacle = obstacle_to_packing(model)
        if obstacle and self.settings.scoring_path == "auto":
            log.warning("Scoring on the plain path, which is exact and slower: %s.", obstacle)
        scorer = Scorer(
            model, self.world.device, dtype, is_packed=not obstacle and self.settings.scoring_path == "auto"
        )
        check_quantization(model, self.settings, file)
        gathers = is_quantized(model) or (
            not zero.is_sharded(model)
            and (
                should_gather(self.settings, file, self._size, dtype, self.world)
                or (file.stage < 3 and not self._size.trainable)
            )
        )
        setup = Setup(self.world, file, self.settings, self._size, total_steps)
        self.placement: Placement = Gathered(scorer, setup) if gathers else Sharded(scorer, setup)
        self.memory_plan: memory.MemoryPlan | None = None
        self._is_checked, self._is_padded = False, not scorer.is_packed

    def score(self, pairs: Pairs, progress: str | None = None) -> Tensor:
        """[pairs, 2] float32 log-probs on the CPU: chosen, then rejected. `progress` labels a progress bar."""
        return self.score_with_ches(pairs, progress)[0]

    @torch.no_grad()
    def score_with_ches(self, pairs: Pairs, progress: str | None = None) -> tuple[Tensor, Tensor]:
        """The log-probs, and [pairs, 2] of CHES and length-normalised CHES, which cost next to nothing more."""
        self._begin(pairs, dropout=False)
        world, is_packed = self.world, self.placement.scorer.is_packed
        budget = memory.scoring_budget(self.settings, world.device.type, self._size, world.free_memory(), is_packed)
        results = torch.zeros(2, len(pairs), 2, device=world.device)
        counts = to_device(token_counts(pairs), world.device)
        bar = tqdm(desc=progress, total=len(pairs), unit=" pairs", disable=not progress or world.rank > 0, leave=False)
        with self._products(), bar:
            for positions in scoring_rounds(pairs, world.size, budget):
                for in_round, pack in self._packs(pairs[positions], budget):
                    scored = self.placement.forward(pack)
                    if len(in_round):
                        own = to_device(positions[in_round], world.device)
                        results[0, own] = pair_logps(scored.logps, pack)
                        results[1, own] = pair_ches(scored.states, pack, counts[own])
                bar.update(len(positions))
        logps, ches = world.sum(results).cpu()
        return logps, ches

    def evaluate(self, pairs: Pairs, ref_logps: Tensor, progress: str | None = None) -> dict[str, float]:
        """The metrics of a training step, without dropout and without training."""
        ref_logps = _checked_reference(pairs, ref_logps)
        return pair_metrics(self.objective, self.score(pairs, progress), ref_logps, token_counts(pairs))

    def train_step(self, pairs: Pairs, ref_logps: Tensor) -> dict[str, float]:
        """One optimizer step on the mean loss of `pairs`. Returns its metrics, from before the update."""
        ref_logps = _checked_reference(pairs, ref_logps)
        plan = self.memory_plan or self.fit_memory(pairs)
        self._begin(pairs, dropout=True)
        device = self.world.device
        logps = torch.zeros(len(pairs), 2, device=device)
        references, counts = to_device(ref_logps, device), to_device(token_counts(pairs), device)
        with self._products():
            for positions, pack in self._packs(pairs, plan.budget):
                own = to_device(positions, device)
                scored = self.placement.forward(
                    pack, checkpointed_layers=plan.checkpointed_layers(pack.size(self._is_padded))
                )
                own_logps = pair_logps(scored.logps, pack)[: len(own)]
                losses = self.objective.losses(own_logps, references[own], counts[own])
                # DeepSpeed averages over ranks, and the step is the mean over pairs.
                self.placement.backward(losses.sum() * (self.world.size / len(pairs)))
                logps[own] = own_logps.detach()
        learning_rate = self.placement.deepspeed.get_lr()[0]
        grad_norm = self.placement.step()
        if not math.isfinite(grad_norm):
            raise FloatingPointError("The gradient is not finite, and was not applied. Try a lower learning rate.")
        metrics = pair_metrics(self.objective, self.world.sum(logps).cpu(), ref_logps, token_counts(pairs))
        return metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate}

    def fit_memory(self, pairs: Pairs) -> memory.MemoryPlan:
        """Fits the token budget to the device and, on a GPU, tries the worst pack that `pairs` can make."""
        if not self._size.trainable:
            raise UserError("The model has no trainable parameters.")
        self._begin(pairs, dropout=True)
        world, size = self.world, self._size
        longest = pairs.lengths[pairs.lengths.sum(1).argmax()].tolist()
        probe = memory.made_up_pairs(np.minimum(_PROBE_LENGTHS, pairs.lengths.max(0)).tolist(), 0)
        kept = [self._rehearse(probe, layers) for layers in (0, size.layers)]
        free = world.free_memory() - self.placement.bytes_to_come
        plan = memory.MemoryPlan.fit(self.settings, world.device.type, size, free, *kept)
        for _ in range(_MEMORY_TRIES):
            if world.device.type == "cpu" or self._fits(plan, longest):
                self.memory_plan = plan
                return plan
            plan = plan.shrunk()
        raise _out_of_memory(longest)

    def facts(self) -> dict[str, Any]:
        """What was chosen for this model and device."""
        scorer, device = self.placement.scorer, self.world.device
        return {
            "world_size": self.world.size,
            "zero_stage": self.placement.deepspeed and self.placement.deepspeed.zero_optimization_stage(),
            "dtype": str(scorer.dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "weight_placement": type(self.placement).__name__.lower(),
            "scoring_path": "packed" if scorer.is_packed else "plain",
            "attention": attention_kernel(device, scorer.dtype) if scorer.is_packed else "the model's own",
            "liger": scorer.is_packed and liger.available(device),
            "max_tokens_per_pack": self.memory_plan and self.memory_plan.budget,
            "trainable_parameters": self._size.trainable,
        }

    def save(self, folder: Path | str, tokenizer: Any = None, card: str | None = None) -> None:
        """Writes a PEFT adapter or a safetensors model into a new folder. `card` becomes its README.md."""
        export_model(self.model, tokenizer, Path(folder), self.world, card)

    def close(self) -> None:
        """Frees the optimizer's state and DeepSpeed's hooks."""
        self.placement.close()

    def check(self, pairs: Pairs) -> None:
        """Refuses pairs that the model cannot score exactly. Every other method starts with this."""
        if not len(pairs):
            raise UserError("There are no pairs.")
        check_lengths(self.model, pairs)
        if not self._is_checked:
            check_vocabulary(self.model, pairs)
            self.placement.scorer.set_dropout(False)
            with self._products():
                check_packed_path(self.placement, pairs)
            self._is_checked = True

    def _begin(self, pairs: Pairs, dropout: bool) -> None:
        self.check(pairs)
        self.placement.scorer.set_dropout(dropout)

    def _products(self) -> AbstractContextManager[Any]:
        return fast_products(self.world.device, self.placement.scorer.dtype)

    def _packs(self, pairs: Pairs, budget: int) -> Iterator[tuple[np.ndarray, Pack]]:
        """This rank's packs, with their positions in `pairs`. A filler that keeps the rank in step has none."""
        for positions in plan_packs(pairs, self.world.size, budget, self._size.cost, self._is_padded)[self.world.rank]:
            if positions or self.placement.in_lockstep:
                members = pairs[positions] if positions else memory.made_up_pairs([2, 2, 2], 0)
                yield np.array(positions, np.int64), build_pack(members, self.world.device)

    def _rehearse(self, pairs: Pairs, checkpointed_layers: int) -> float:
        """A forward and backward pass that adds zero to the gradient. Returns the bytes kept a token."""
        pack = build_pack(pairs, self.world.device)
        devices = [self.world.device] if self.world.device.type == "cuda" else []
        with self._products(), torch.random.fork_rng(devices):
            logps, kept = memory.saved_bytes(
                lambda: self.placement.forward(pack, checkpointed_layers=checkpointed_layers).logps
            )
            self.placement.backward(0 * logps.sum())
        return kept / pack.size(self._is_padded)

    def _fits(self, plan: memory.MemoryPlan, longest: list[int]) -> bool:
        fits = True
        try:
            _ballast = torch.empty(self.placement.bytes_to_come, dtype=torch.uint8, device=self.world.device)
            for lengths in (longest, _PROBE_LENGTHS):
                worst = memory.made_up_pairs(lengths, plan.budget)
                own = max(plan_packs(worst, 1, plan.budget, self._size.cost, self._is_padded)[0], key=len)
                size = build_pack(worst[own], self.world.device).size(self._is_padded)
                self._rehearse(worst[own], plan.checkpointed_layers(size))
        except torch.OutOfMemoryError:
            if self.placement.in_lockstep:
                # The other ranks are inside a collective, so there is no second try.
                raise _out_of_memory(longest) from None
            fits = False
        return bool(self.world.least(int(fits)))


def _with_usable_schedule(settings: EngineSettings, file: DeepSpeedFile, total_steps: int | None) -> EngineSettings:
    if total_steps is not None:
        file.check_total_steps(total_steps)
        return settings
    settings = settings.with_defaults(lr_scheduler_type="constant")
    if not settings.lr_scheduler_type.startswith("constant") or 0 < settings.warmup_steps < 1:
        raise UserError("This learning rate schedule needs total_steps.")
    return settings


def token_counts(pairs: Pairs) -> Tensor:
    return torch.tensor(pairs.lengths[:, 1:])


def _checked_reference(pairs: Pairs, ref_logps: Tensor) -> Tensor:
    if tuple(ref_logps.shape) != (len(pairs), 2):
        raise UserError(f"ref_logps must have shape ({len(pairs)}, 2), one line a pair, not {tuple(ref_logps.shape)}.")
    return ref_logps.detach().to("cpu", torch.float32)


def _out_of_memory(longest: list[int]) -> UserError:
    return UserError(
        f"The worst pack does not fit in GPU memory (the longest pair has {sum(longest)} tokens). Lower --max_length "
        "or --max_tokens_per_pack, use more GPUs, or use ds_configs/zero3_offload.json."
    )
