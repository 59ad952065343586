"""`fdpo train`: data, reference pass, steps, export."""

import gc
import logging
import time
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch

from fdpo_ds.data.planning import epoch_batches
from fdpo_ds.engine.job import Job, prepare_job
from fdpo_ds.engine.reference import ScoredPairs, reference_pass
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.tracker import Tracker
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
        world.on_first_rank(lambda: records.start(settings))

        splits = reference_pass(
            job.reference, job.splits, job.reference_file, job.reference_settings, settings.cache_dir
        )
        if settings.drop_highest_ches:
            kept = _lowest_ches(splits["train"], 1 - settings.drop_highest_ches)
            job, splits["train"] = job.keeping(kept, "high CHES"), splits["train"][kept]
            log.info("Train data after the CHES filter: %s.", job.data["train"].account.describe())
        engine = start_engine(job.policy, job.file, settings, settings, settings.seed, job.total_steps)
        engine.fit_memory(job.splits["train"])
        log.info(_SUMMARY.format(**engine.facts()))
        tracker = Tracker(engine, job, splits, records)
        if world.rank == 0:
            _describe(job, records)
            records.start_training(job.total_steps, engine.facts() | {"generator_argmin": tracker.argmin})

        # A full collection would walk a million long-lived objects, in mid-step, with the GPU waiting.
        gc.freeze()
        torch.manual_seed(settings.seed + world.rank)
        started = time.perf_counter()
        for step, positions in enumerate(islice(_batches(job), job.total_steps), 1):
            batch = splits["train"][positions]
            metrics = engine.train_step(batch.pairs, batch.logps)
            seconds = time.perf_counter() - started
            metrics |= {
                "epoch": step / job.steps_per_epoch,
                "pairs_per_second": len(positions) / seconds,
                "tokens_per_second": int(batch.pairs.lengths.sum()) / seconds,
                "peak_memory_gib": world.peak_memory() / 2**30,
            }
            metrics |= tracker.after_step(step)
            started = time.perf_counter()
            records.log_step(step, metrics)
        card = records.model_card(job.policy.base_name, is_adapter=hasattr(engine.model, "peft_config"))
        engine.save(records.final, job.tokenizer, card)
        engine.close()
        records.conclude()


def _lowest_ches(split: ScoredPairs, share: float) -> np.ndarray:
    order = np.argsort(split.ches[:, 1].numpy(), kind="stable")
    return np.sort(order[: max(1, round(share * len(order)))])


def _describe(job: Job, records: RunRecords) -> None:
    settings = job.settings
    names = {"train": settings.dataset_train_split, "validation": settings.validation_split or "held out"}
    for role, data in job.data.items():
        records.add_data(role, settings.dataset_name, names[role], data)
    records.add_facts(
        {"reference_fingerprint": job.reference.fingerprint, "reference_is_initial_model": job.reference == job.policy}
    )


def _batches(job: Job) -> Iterator[np.ndarray]:
    settings = job.settings
    for epoch in count():
        yield from epoch_batches(
            job.splits["train"], settings.global_batch_size, settings.seed, epoch, settings.group_by_prompt
        )
