"""From a job to a policy that is ready for its first step, and the reference's log-probs."""

import logging

from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.model.devices import release_memory
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.training.checkpoints import Checkpoint
from fdpo_ds.training.continuing import HIGH_CHES, without_high_ches
from fdpo_ds.training.job import Job
from fdpo_ds.training.reference import ScoredPairs

log = logging.getLogger(__name__)


def start_on_one_path(job: Job, folder: RunFolder) -> tuple[Job, dict[str, ScoredPairs], PreferenceEngine]:
    """Scores the reference, filters the pairs, and loads the policy. A piece that fails for one is used by neither."""
    splits = job.score_reference()
    of_reference = splits["train"].kernels
    job = filtered = job.avoiding(of_reference.failed)
    if job.settings.drop_highest_ches:
        kept = World.join().on_rank_0(lambda: without_high_ches(splits["train"], job.pairs_after_ches_filter, folder))
        filtered, splits["train"] = job.keeping(kept, HIGH_CHES), splits["train"][kept]
        log.info("Train data after the CHES filter: %s.", filtered.data["train"].counts.describe())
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
    return start_on_one_path(job, folder)


def fit_and_restore(engine: PreferenceEngine, job: Job, checkpoint: Checkpoint | None) -> None:
    plan = engine.fit_memory(job.splits["train"])
    if checkpoint:
        log.info("Continuing from %s.", checkpoint.folder)
        checkpoint.restore(engine.placement)
        before, now = checkpoint.progress.hardware, engine.facts()
        if all(before.get(fact) == now[fact] for fact in ("world_size", "device", "weight_placement")):
            engine.memory_plan = plan.preferring(before["max_tokens_per_pack"])
