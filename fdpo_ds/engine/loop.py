"""The training loop."""

import gc
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NoReturn

import numpy as np
import torch

from fdpo_ds.cluster import Stopped, StopSignal
from fdpo_ds.data.planning import epoch_batches
from fdpo_ds.engine.checkpoints import Checkpoints, Progress, weights_are_finite
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.job import Job
from fdpo_ds.engine.reference import ScoredPairs
from fdpo_ds.engine.tracker import Tracker, chosen_per_token
from fdpo_ds.tracking.health import ADVICE, Diverged
from fdpo_ds.tracking.records import RunRecords

log = logging.getLogger(__name__)

MOST_NONFINITE_IN_A_ROW = 3


@dataclass
class Loop:
    job: Job
    engine: PreferenceEngine
    data: ScoredPairs
    tracker: Tracker
    records: RunRecords
    checkpoints: Checkpoints
    progress: Progress

    def run(self) -> None:
        world, progress = self.engine.world, self.progress
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        # A full collection would walk a million long-lived objects, in mid-step, with the GPU waiting.
        gc.freeze()
        try:
            if progress.step > world.on_first_rank(lambda: self.records.last_step):
                self._record_step()
            self._started = time.perf_counter()
            for positions in islice(self._batches(), progress.step, self.job.total_steps):
                world.stop_if_signalled()
                self._take_step(self.data[positions])
                # Before the step's tracking passes, which can take hours.
                if self._checkpoint_is_due():
                    self._checkpoint()
                self._record_step()
        except Stopped:
            self._checkpoint()
            raise

    def export(self, name: str) -> None:
        card = self.records.model_card(self.job.policy.base_name, is_adapter=hasattr(self.engine.model, "peft_config"))
        self.engine.save(self.records.folder / name, self.job.tokenizer, card)

    def _batches(self) -> Iterator[np.ndarray]:
        settings = self.job.settings
        for epoch in count():
            yield from epoch_batches(
                self.data.pairs, settings.global_batch_size, settings.seed, epoch, settings.group_by_prompt
            )

    def _take_step(self, batch: ScoredPairs) -> None:
        world, progress = self.engine.world, self.progress
        # Seeded by the step, so that a resumed run draws the same dropout with no generator state to save.
        torch.manual_seed(
            np.random.SeedSequence([self.job.settings.seed, progress.step, world.rank]).generate_state(1)[0]
        )
        metrics = self.engine.train_step(batch.pairs, batch.logps)
        seconds = time.perf_counter() - self._started
        progress.step += 1
        StopSignal.has_made_progress = True
        is_skipped = not math.isfinite(metrics["grad_norm"])
        progress.nonfinite_steps += is_skipped
        progress.nonfinite_in_a_row = (progress.nonfinite_in_a_row + 1) * is_skipped
        assert self.engine.last_logps is not None
        logratios = self.engine.last_logps - batch.logps
        self.records.log_pairs(progress.step, batch.pairs.rows, logratios.numpy())
        metrics |= {
            "logratios/chosen_per_token": chosen_per_token(logratios, batch.pairs),
            "epoch": progress.step / self.job.steps_per_epoch,
            "nonfinite_steps": progress.nonfinite_steps,
            "pairs_per_second": len(batch.pairs) / seconds,
            "tokens_per_second": int(batch.pairs.lengths.sum()) / seconds,
            "peak_memory_gib": world.peak_memory() / 2**30,
        }
        progress.metrics = metrics
        if is_skipped:
            self._check_weights()
        if progress.nonfinite_in_a_row >= MOST_NONFINITE_IN_A_ROW:
            self._give_up(
                f"The gradient was not finite {progress.nonfinite_in_a_row} times in a row, "
                f"up to step {progress.step}, and was never applied."
            )

    def _check_weights(self) -> None:
        progress = self.progress
        if progress.step > progress.nonfinite_steps and not weights_are_finite(self.engine.placement):
            self._give_up(f"The weights are not finite at step {progress.step}, so they are not saved.")

    def _give_up(self, reason: str) -> NoReturn:
        if self.records.last_step < self.progress.step:
            self.records.log_step(self.progress.step, self.progress.metrics)
        raise Diverged(f"{reason} {ADVICE}")

    def _record_step(self) -> None:
        """The metrics line comes last, so that it vouches for the step's export and snapshots."""
        step = self.progress.step
        epochs, into_epoch = divmod(step, self.job.steps_per_epoch)
        name = f"epoch-{epochs}"
        if not into_epoch and not self.engine.world.on_first_rank((self.records.folder / name).exists):
            self.export(name)
        metrics = self.progress.metrics | self.tracker.after_step(step)
        self._started = time.perf_counter()
        self.records.log_step(step, metrics)
        StopSignal.has_made_progress = True

    def _checkpoint_is_due(self) -> bool:
        settings, step = self.job.settings, self.progress.step
        is_late = self.engine.world.any(time.monotonic() - self._saved_at >= 60 * settings.save_minutes)
        periods = self.job.steps_per_epoch, self.job.total_steps, settings.save_steps
        return is_late or any(step % period == 0 for period in periods if period)

    def _checkpoint(self) -> None:
        if self.progress.step > self._saved_step:
            # Or a checkpoint of no use would push out the last good one.
            self._check_weights()
            self.records.flush()
            self.checkpoints.save(self.engine.placement, self.progress)
            self._saved_step, self._saved_at, self._started = self.progress.step, time.monotonic(), time.perf_counter()
