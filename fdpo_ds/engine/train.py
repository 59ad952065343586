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
from fdpo_ds.engine.reference import ScoredPairs
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.tracker import Tracker
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.model.devices import release_memory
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

        job, splits, engine = _start_on_one_path(job, records)
        _fit_and_restore(engine, job, checkpoint)
        progress.hardware = engine.facts()
        log.info(_SUMMARY.format(**progress.hardware))
        if world.device.type == "cuda":
            log.info("Kernels: %s.", progress.hardware["kernels"])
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


def _start_on_one_path(job: Job, records: RunRecords) -> tuple[Job, dict[str, ScoredPairs], PreferenceEngine]:
    """Scores the reference, filters the pairs, and loads the policy. A piece that fails for one is used by neither."""
    splits = job.score_reference()
    of_reference = splits["train"].kernels
    job = filtered = job.avoiding(of_reference.failed)
    if job.settings.drop_highest_ches:
        kept = World.join().on_first_rank(
            lambda: without_high_ches(splits["train"], job.pairs_after_ches_filter, records)
        )
        filtered, splits["train"] = job.keeping(kept, HIGH_CHES), splits["train"][kept]
        log.info("Train data after the CHES filter: %s.", filtered.data["train"].account.describe())
    settings = job.settings
    engine = start_engine(job.policy, job.file, settings, settings, settings.seed, filtered.total_steps)
    engine.check(filtered.splits["train"])
    if of_reference.avoids_what_failed_in(engine.kernels):
        return filtered, splits, engine
    log.info("The reference is scored again in the same way.")
    job = job.avoiding(engine.kernels.failed)
    engine.close()
    del engine
    release_memory()
    return _start_on_one_path(job, records)


def _fit_and_restore(engine: PreferenceEngine, job: Job, checkpoint: Checkpoint | None) -> None:
    plan = engine.fit_memory(job.splits["train"])
    if checkpoint:
        log.info("Continuing from %s.", checkpoint.folder)
        checkpoint.restore(engine.placement)
        before, now = checkpoint.progress.hardware, engine.facts()
        if all(before.get(fact) == now[fact] for fact in ("world_size", "device", "weight_placement")):
            engine.memory_plan = plan.preferring(before["max_tokens_per_pack"])


def _start_records(records: RunRecords, job: Job, facts: dict[str, Any], step: int) -> None:
    facts = facts | {"total_steps": job.total_steps, "steps_per_epoch": job.steps_per_epoch}
    facts |= {
        "reference_fingerprint": job.reference.fingerprint,
        "reference_is_initial_model": job.reference == job.policy,
    }
    records.start_training(job.data, facts, step)
