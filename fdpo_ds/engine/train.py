"""`fdpo train`: data, reference pass, steps, export."""

import logging
import math
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.planning import epoch_batches
from fdpo_ds.data.prepare import load_pairs
from fdpo_ds.engine.checks import check_lengths
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.engine import PreferenceEngine
from fdpo_ds.engine.reference import reference_logps
from fdpo_ds.engine.settings import EngineSettings, TrainSettings
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.errors import UserError
from fdpo_ds.model.families import obstacle_to_packing
from fdpo_ds.model.files import ModelFiles, find_model
from fdpo_ds.model.loading import outline_model
from fdpo_ds.tracking.records import RunRecords, new_output_dir

log = logging.getLogger(__name__)

_SUMMARY = (
    "Training {trainable_parameters:,} parameters for {total_steps:,} steps on {world_size} × {device} in {dtype}: "
    "ZeRO-{zero_stage}, weights {weight_placement}, {scoring_path}, up to {max_tokens_per_pack:,} tokens a pack."
)


def train(settings: TrainSettings) -> None:
    world = World.join()
    file = DeepSpeedFile.read(settings.deepspeed)
    settings = file.reconcile(settings, world.size)
    folder = settings.output_dir or world.on_first_rank(lambda: new_output_dir(str(settings.divergence)))
    with RunRecords(folder, is_writer=world.rank == 0) as records:
        world.on_first_rank(records.claim)

        policy = find_model(settings.model_name_or_path or "")
        tokenizer = policy.load_tokenizer()
        names = {"train": settings.dataset_train_split, "validation": settings.validation_split}
        loaded = {role: load_pairs(settings, split, tokenizer) for role, split in names.items() if split}
        for role, (_, account) in loaded.items():
            log.info("%s data: %s.", role.capitalize(), account.describe())
        splits = [pairs for pairs, _ in loaded.values()]
        steps_per_epoch = math.ceil(len(splits[0]) / settings.global_batch_size)
        total_steps = (
            settings.max_steps if settings.max_steps > 0 else math.ceil(settings.num_train_epochs * steps_per_epoch)
        )
        file.scheduler(settings, total_steps)

        references = _reference_pass(settings, file, policy, tokenizer, splits)
        engine = start_engine(policy, file, settings, lora=settings, seed=settings.seed, total_steps=total_steps)
        engine.fit_memory(splits[0])
        facts = {"world_size": world.size, "total_steps": total_steps, "zero_stage": file.stage} | engine.facts()
        log.info(_SUMMARY.format(**facts))
        accounts = {role: account for role, (_, account) in loaded.items()}
        world.on_first_rank(lambda: records.start(settings, facts, accounts))

        torch.manual_seed(settings.seed + world.rank)
        for step, metrics in _steps(engine, settings, splits, references, steps_per_epoch, total_steps):
            records.log_step(step, metrics)
        engine.save(records.final, tokenizer)
        engine.close()


def _reference_pass(
    settings: TrainSettings, file: DeepSpeedFile, policy: ModelFiles, tokenizer: Any, splits: list[Pairs]
) -> list[Tensor]:
    # The policy's outline comes first, so that its mistakes show before a long pass and not after.
    outline = outline_model(policy, settings)
    for pairs in splits:
        check_lengths(outline, pairs)
    reference = find_model(settings.ref_model_name_or_path) if settings.ref_model_name_or_path else policy
    is_separate = reference != policy
    if is_separate and reference.has_tokenizer and reference.load_tokenizer().get_vocab() != tokenizer.get_vocab():
        raise UserError(
            f"--ref_model_name_or_path {settings.ref_model_name_or_path} has another vocabulary than the model, "
            "so their log-probs cannot be compared. Choose a reference with the same tokenizer."
        )
    options = settings.given_for(EngineSettings)
    if obstacle_to_packing(outline):
        options["scoring_path"] = "plain"
    return reference_logps(
        reference, splits, file.for_scoring(offload=is_separate), EngineSettings.parse(options), settings.cache_dir
    )


def _steps(
    engine: PreferenceEngine,
    settings: TrainSettings,
    splits: list[Pairs],
    references: list[Tensor],
    steps_per_epoch: int,
    total_steps: int,
) -> Iterator[tuple[int, dict[str, float]]]:
    for step, positions in enumerate(islice(_batches(settings, splits[0]), total_steps), 1):
        started = time.perf_counter()
        batch = splits[0][positions]
        metrics = engine.train_step(batch, references[0][positions])
        seconds = time.perf_counter() - started
        metrics |= {
            "epoch": step / steps_per_epoch,
            "pairs_per_second": len(batch) / seconds,
            "tokens_per_second": int(batch.lengths.sum()) / seconds,
        }
        if len(splits) > 1 and (step == total_steps or step % (settings.eval_steps or steps_per_epoch) == 0):
            started = time.perf_counter()
            validation = engine.evaluate(splits[1], references[1], "Validation")
            validation["pairs_per_second"] = len(splits[1]) / (time.perf_counter() - started)
            metrics |= {f"eval_{name}": value for name, value in validation.items()}
        yield step, metrics


def _batches(settings: TrainSettings, pairs: Pairs) -> Iterator[np.ndarray]:
    for epoch in count():
        yield from epoch_batches(pairs, settings.global_batch_size, settings.seed, epoch, settings.group_by_prompt)
