"""`fdpo train`: data, reference pass, steps, export."""

import gc
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from fdpo_ds.data.planning import epoch_batches
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.job import Job, prepare_job
from fdpo_ds.engine.reference import reference_logps
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.tracking.records import RunRecords, new_output_dir

log = logging.getLogger(__name__)

_SUMMARY = (
    "Training {trainable_parameters:,} parameters on {world_size} × {device} in {dtype}: ZeRO-{zero_stage}, "
    "weights {weight_placement}, {scoring_path} path, up to {max_tokens_per_pack:,} tokens a pack."
)


def train(settings: TrainSettings) -> None:
    world = World.join()
    folder = settings.output_dir or world.on_first_rank(lambda: new_output_dir(str(settings.divergence)))
    with RunRecords(folder, is_writer=world.rank == 0) as records:
        world.on_first_rank(records.claim)
        job = prepare_job(settings, world.size)
        settings = job.settings
        world.on_first_rank(lambda: records.start(settings, job.accounts))

        references = reference_logps(
            job.reference, job.splits, job.reference_file, job.reference_settings, settings.cache_dir
        )
        engine = start_engine(job.policy, job.file, settings, settings, settings.seed, job.total_steps)
        engine.fit_memory(job.splits["train"])
        log.info(_SUMMARY.format(**engine.facts()))
        records.start_training(job.total_steps, engine.facts())

        # A full collection would walk a million long-lived objects, in mid-step, with the GPU waiting.
        gc.freeze()
        torch.manual_seed(settings.seed + world.rank)
        for step, metrics in _steps(engine, job, references):
            records.log_step(step, metrics)
        engine.save(records.final, job.tokenizer)
        engine.close()


def _steps(engine: PreferenceEngine, job: Job, references: dict[str, Tensor]) -> Iterator[tuple[int, dict[str, float]]]:
    validation = job.splits.get("validation")
    lap = _stopwatch()
    for step, positions in enumerate(islice(_batches(job), job.total_steps), 1):
        batch = job.splits["train"][positions]
        metrics = engine.train_step(batch, references["train"][positions])
        seconds = lap()
        metrics |= {
            "epoch": step / job.steps_per_epoch,
            "pairs_per_second": len(batch) / seconds,
            "tokens_per_second": int(batch.lengths.sum()) / seconds,
            "peak_memory_gib": engine.world.peak_memory() / 2**30,
        }
        if validation and (step == job.total_steps or step % (job.settings.eval_steps or job.steps_per_epoch) == 0):
            results = engine.evaluate(validation, references["validation"], "Validation")
            results["pairs_per_second"] = len(validation) / lap()
            metrics |= {f"eval_{name}": value for name, value in results.items()}
        yield step, metrics


def _batches(job: Job) -> Iterator[np.ndarray]:
    settings = job.settings
    for epoch in count():
        yield from epoch_batches(
            job.splits["train"], settings.global_batch_size, settings.seed, epoch, settings.group_by_prompt
        )


def _stopwatch() -> Callable[[], float]:
    """Seconds since the last call, so that a step's throughput counts the logging before it too."""
    marks = deque([time.perf_counter()], maxlen=2)

    def lap() -> float:
        marks.append(time.perf_counter())
        return marks[1] - marks[0]

    return lap
