"""Validation and per-pair tracking: when the policy is scored between steps, and what is kept of it."""

import math
import time

import numpy as np
from torch import Tensor

from fdpo_ds.engine.engine import PreferenceEngine, token_counts
from fdpo_ds.engine.job import Job
from fdpo_ds.engine.reference import ScoredPairs
from fdpo_ds.objective.metrics import pair_metrics
from fdpo_ds.objective.theory import Generator
from fdpo_ds.tracking.displacement import Snapshot, monotone_counts, summary
from fdpo_ds.tracking.records import RunRecords

_PAIRS_WITH_TEXT = 20


class Tracker:
    def __init__(self, engine: PreferenceEngine, job: Job, splits: dict[str, ScoredPairs], records: RunRecords) -> None:
        self._engine, self._job, self._records = engine, job, records
        self._splits = splits | {"train": _fixed_sample(splits["train"], job.settings.track_pairs)}
        argmin = Generator(engine.objective.divergence.generator).argmin
        self.argmin = argmin if argmin and argmin < math.inf else None

    def after_step(self, step: int) -> dict[str, float]:
        """Scores whatever is due, and returns its metrics."""
        job = self._job
        metrics: dict[str, float] = {}
        labels = self._snapshot_labels(step)
        validates = step == job.total_steps or step % (job.settings.eval_steps or job.steps_per_epoch) == 0
        for role, split in self._splits.items():
            is_evaluated = validates and role == "validation"
            if not (labels or is_evaluated):
                continue
            started = time.perf_counter()
            logps = self._engine.score(split.pairs, f"Scoring the {role} pairs")
            if is_evaluated:
                results = pair_metrics(self._engine.objective, logps, split.logps, token_counts(split.pairs))
                results["pairs_per_second"] = len(logps) / (time.perf_counter() - started)
                metrics |= {f"eval_{name}": value for name, value in results.items()}
            if labels and self._engine.world.rank == 0:
                results = self._keep_snapshot(role, labels, step, logps)
                metrics |= {f"displacement/{role}/{name}": value for name, value in results.items()}
        return metrics

    def _snapshot_labels(self, step: int) -> list[str]:
        job, settings = self._job, self._job.settings
        epochs, into_epoch = divmod(step, job.steps_per_epoch)
        labels = [] if into_epoch else [f"epoch-{epochs}"]
        if (settings.track_steps and step % settings.track_steps == 0) or (into_epoch and step == job.total_steps):
            labels.append(f"step-{step}")
        return [] if settings.track_pairs == 0 else labels

    def _keep_snapshot(self, role: str, labels: list[str], step: int, logps: Tensor) -> dict[str, float]:
        split = self._splits[role]
        chosen, rejected = (logps - split.logps).T.numpy()
        columns = {"row": split.pairs.rows, "chosen_logratio": chosen, "rejected_logratio": rejected}
        snapshot = Snapshot(step, step / self._job.steps_per_epoch, columns | split.columns(logp_prefix="ref_"))
        self._records.write_snapshot(role, labels, snapshot)
        if role == "train":
            self._records.write_lines(
                "most_displaced.jsonl", [self._with_text(snapshot, i) for i in np.argsort(chosen)[:_PAIRS_WITH_TEXT]]
            )
        results = summary(chosen, self.argmin)
        if snapshot.ends_epoch:
            counts = monotone_counts(self._records.chosen_by_epoch(role, int(snapshot.epoch)))
            results |= {"down_after_epoch_1": counts[0], "monotone_count": counts[-1]}
            if counts[0] and len(counts) > 1:
                results["monotone_share"] = counts[-1] / counts[0]
        return results

    def _with_text(self, snapshot: Snapshot, position: int) -> dict[str, object]:
        texts = [self._job.tokenizer.decode(ids.tolist()) for ids in self._splits["train"].pairs.ids(position)]
        numbers = {name: column[position].item() for name, column in snapshot.columns.items()}
        return {"step": snapshot.step} | numbers | dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))


def _fixed_sample(split: ScoredPairs, count: int | None) -> ScoredPairs:
    """The same pairs whatever the run's seed, so that runs can be compared pair by pair."""
    return split[np.sort(np.random.default_rng(0).permutation(len(split.pairs))[:count])]
