"""`fdpo train`: data, reference pass, steps, export. It continues the run in its folder, if there is one."""

import logging
from functools import partial
from typing import Any

import torch

from fdpo_ds.cluster import Stopped
from fdpo_ds.data.run_dates import RECORD_KEY
from fdpo_ds.engine.checkpoints import Checkpoint, Checkpoints, Progress
from fdpo_ds.engine.continuing import HIGH_CHES, check_continuable, without_high_ches
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.job import Job, output_dir, prepare_job
from fdpo_ds.engine.loop import Loop
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.tracker import Tracker
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.tracking.health import Diverged
from fdpo_ds.tracking.records import RunRecords

log = logging.getLogger(__name__)

_SUMMARY = (
    "Training {trainable_parameters:,} parameters on {world_size} × {device} in {dtype}: ZeRO-{zero_stage}, "
    "weights {weight_placement}, {scoring_path} path, up to {max_tokens_per_pack:,} tokens a pack."
)


def train(settings: TrainSettings) -> None:
    world = World.join()
    if settings.reference_only:
        prepare_job(settings, world.size).score_reference()
        return
    if settings.full_determinism:
        torch.use_deterministic_algorithms(True)
    folder = world.on_first_rank(lambda: output_dir(settings))
    with RunRecords(folder, is_writer=world.rank == 0) as records:
        world.on_first_rank(records.claim)
        world.check_shared(folder)
        job = prepare_job(settings, world.size, folder, world.on_first_rank)
        settings = job.settings
        if len(set(world.gather(tuple(pairs.fingerprint() for pairs in job.splits.values())))) > 1:
            raise UserError("The nodes read different data or tokenizers. Put both on a shared filesystem.")
        identity = world.on_first_rank(lambda: job.identity(str(world.dtype(settings.dtype))))
        world.on_first_rank(lambda: check_continuable(folder, job, identity["dtype"]))
        checkpoints = Checkpoints(folder, world, settings.save_total_limit)
        checkpoint = checkpoints.newest_whole()
        progress = checkpoint.progress if checkpoint else Progress()
        data = {"rows": job.row_hashes(), RECORD_KEY: job.dates and job.dates.model_dump(mode="json")}
        world.on_first_rank(lambda: records.start(settings, identity, data))
        checkpoints.set_aside_newer(checkpoint)

        splits = job.score_reference()
        if settings.drop_highest_ches:
            kept = world.on_first_rank(lambda: without_high_ches(splits["train"], job.pairs_after_ches_filter, records))
            job, splits["train"] = job.keeping(kept, HIGH_CHES), splits["train"][kept]
            log.info("Train data after the CHES filter: %s.", job.data["train"].account.describe())

        engine = _start_policy(job, checkpoint)
        progress.hardware = engine.facts()
        log.info(_SUMMARY.format(**progress.hardware))
        tracker = Tracker(engine, job, splits, records)
        facts = progress.hardware | {"generator_argmin": tracker.argmin}
        world.on_first_rank(lambda: _start_records(records, job, facts, progress.step))
        loop = Loop(job, engine, splits["train"], tracker, records, checkpoints, progress)
        try:
            loop.run()
        except Stopped:
            # Or gloo's threads would outlive Python, and the exit could abort.
            engine.close()
            raise
        except Diverged as error:
            world.on_first_rank(partial(records.conclude, str(error)))
            raise
        # Before the model, whose folder marks the run as finished.
        world.on_first_rank(records.conclude)
        loop.export("final")
        engine.close()


def _start_policy(job: Job, checkpoint: Checkpoint | None) -> PreferenceEngine:
    settings = job.settings
    engine = start_engine(job.policy, job.file, settings, settings, settings.seed, job.total_steps)
    plan = engine.fit_memory(job.splits["train"])
    if checkpoint:
        log.info("Continuing from %s.", checkpoint.folder)
        checkpoint.restore(engine.placement)
        before, now = checkpoint.progress.hardware, engine.facts()
        if all(before.get(fact) == now[fact] for fact in ("world_size", "device", "weight_placement")):
            engine.memory_plan = plan.preferring(before["max_tokens_per_pack"])
    return engine


def _start_records(records: RunRecords, job: Job, facts: dict[str, Any], step: int) -> None:
    facts = facts | {"total_steps": job.total_steps, "steps_per_epoch": job.steps_per_epoch}
    facts |= {
        "reference_fingerprint": job.reference.fingerprint,
        "reference_is_initial_model": job.reference == job.policy,
    }
    records.start_training(job.data, facts, step)
