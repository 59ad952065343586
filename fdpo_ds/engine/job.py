"""All that can be resolved and checked without loading weights, so that mistakes show before hours are spent."""

import logging
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fdpo_ds.data.holdout import TemplateDates, load_splits
from fdpo_ds.data.pairs import Pairs
from fdpo_ds.data.prepare import Prepared
from fdpo_ds.data.run_dates import run_dates
from fdpo_ds.engine.checks import check_deepspeed_file, check_lengths, check_quantization
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.recipe import deciding_settings, folder_key, with_run_defaults
from fdpo_ds.engine.reference import ScoredPairs, reference_pass
from fdpo_ds.engine.settings import EngineSettings, TrainSettings
from fdpo_ds.errors import UserError
from fdpo_ds.model.families import obstacle_to_packing
from fdpo_ds.model.files import ModelFiles, find_model
from fdpo_ds.model.loading import outline_model
from fdpo_ds.objective.lookup import get_divergence
from fdpo_ds.storage import hash_values
from fdpo_ds.tracking.folder import default_output_dir, has_checkpoint, is_finished
from fdpo_ds.tracking.runs import read_record, sample_size

log = logging.getLogger(__name__)

_NAMES_OF_CONTENT = {"dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"}
_NAMES_OF_CONTENT |= {"chat_template_path", "model_name_or_path", "ref_model_name_or_path"}


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    file: DeepSpeedFile
    policy: ModelFiles
    tokenizer: Any
    reference: ModelFiles
    reference_settings: EngineSettings
    data: dict[str, Prepared]
    """train, and validation if there is one."""
    dates: TemplateDates | None

    @property
    def splits(self) -> dict[str, Pairs]:
        return {role: data.pairs for role, data in self.data.items()}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.splits["train"]) / self.settings.global_batch_size)

    @property
    def total_steps(self) -> int:
        settings = self.settings
        return (
            settings.max_steps
            if settings.max_steps > 0
            else math.ceil(settings.num_train_epochs * self.steps_per_epoch)
        )

    @property
    def pairs_after_ches_filter(self) -> int:
        return max(1, round((1 - self.settings.drop_highest_ches) * len(self.splits["train"])))

    def score_reference(self) -> dict[str, ScoredPairs]:
        file = self.file.for_scoring(offload=self.reference != self.policy and not self.reference.load_in_4bit)
        return reference_pass(self.reference, self.splits, file, self.reference_settings, self.settings.cache_dir)

    def avoiding(self, pieces: Collection[str]) -> "Job":
        """Without these pieces of the fast path, in the policy and in the reference."""
        return replace(
            self, settings=self.settings.avoiding(pieces), reference_settings=self.reference_settings.avoiding(pieces)
        )

    def identity(self, dtype: str) -> dict[str, Any]:
        """All that decides the result. Data and models count by their content, so they can be moved."""
        contents: dict[str, Any] = {f"{role} data": pairs.fingerprint() for role, pairs in self.splits.items()}
        contents = {"validation data": None} | contents | {"starting model": self.policy.fingerprint}
        contents |= {"reference model": self.reference.fingerprint, "DeepSpeed scheduler": self.file.get("scheduler")}
        recipe = {
            name: value for name, value in deciding_settings(self.settings).items() if name not in _NAMES_OF_CONTENT
        }
        # Snapshots of other pairs could not be followed from epoch to epoch.
        tracked = sample_size(self.settings.track_pairs, self.pairs_after_ches_filter)
        return recipe | {"dtype": dtype.removeprefix("torch."), "track_pairs": tracked} | contents

    def row_hashes(self) -> dict[str, str]:
        """Records name pairs by their rows, which can shift while the tokens stay the same."""
        return {role: hash_values(pairs.rows.tolist()) for role, pairs in self.splits.items()}

    def keeping(self, positions: np.ndarray, reason: str) -> "Job":
        """With only these training pairs, and the others accounted for."""
        return replace(self, data=self.data | {"train": self.data["train"].keeping(positions, reason)})


def output_dir(settings: TrainSettings) -> Path:
    recipe = folder_key(settings)
    if DeepSpeedFile.read(settings.deepspeed).get("gradient_accumulation_steps"):
        # The batch then follows the ranks. On other hardware the run must be found and refused, not begun again.
        del recipe["global_batch_size"]
    return settings.output_dir or default_output_dir(recipe)


def prepare_job(
    settings: TrainSettings, ranks: int, folder: Path | None = None, on_first_rank: Callable[..., Any] = operator.call
) -> Job:
    """A run that has begun in `folder` keeps its defaults and its dates, which the first rank finds for all."""
    has_begun = folder and on_first_rank(lambda: has_checkpoint(folder) or is_finished(folder))
    record = on_first_rank(lambda: read_record(folder)) if folder and has_begun else {}
    file = DeepSpeedFile.read(settings.deepspeed)
    settings = with_run_defaults(file.reconcile(settings, ranks), record)
    check_deepspeed_file(file)
    get_divergence(settings.divergence)
    policy = find_model(settings.model_name_or_path or "", settings)
    tokenizer, outline = policy.load_tokenizer(), outline_model(policy, settings)
    if policy.adapter:
        # So that the records say what is trained.
        adapter = outline.active_peft_config
        settings = settings.with_defaults(lora_r=adapter.r, lora_alpha=adapter.lora_alpha)
    log.info(_describe(settings, is_adapter=policy.adapter is not None))
    check_quantization(outline, settings, file)
    if getattr(outline.config.get_text_config(), "router_aux_loss_coef", 0):
        log.info("The router's load-balancing loss, which TRL adds for this model, is not part of the objective.")
    reference = find_model(settings.ref_model_name_or_path, settings) if settings.ref_model_name_or_path else policy
    if (
        reference != policy
        and reference.has_tokenizer
        and reference.load_tokenizer().get_vocab() != tokenizer.get_vocab()
    ):
        raise UserError(
            f"--ref_model_name_or_path {settings.ref_model_name_or_path} has another vocabulary than the model, "
            "so their log-probs cannot be compared. Choose a reference with the same tokenizer."
        )

    source = settings, settings.validation_size, settings.validation_split, tokenizer
    if dates := on_first_rank(lambda: run_dates(*source, record, folder or Path())):
        log.info("The chat template prints a date. For this run it is %s (--chat_template_date).", dates.train)
    data = load_splits(*source, dates)
    for role, prepared in data.items():
        log.info("%s data: %s.", role.capitalize(), prepared.account.describe())
        check_lengths(outline, prepared.pairs)

    # The reference takes the policy's path, or their rounding errors would not cancel.
    path = {"scoring_path": "plain"} if obstacle_to_packing(outline) else {}
    reference_settings = EngineSettings.parse(settings.given_for(EngineSettings) | path)
    job = Job(settings, file, policy, tokenizer, reference, reference_settings, data, dates)
    if not settings.drop_highest_ches:
        file.check_total_steps(job.total_steps)
    return job


def _describe(settings: TrainSettings, is_adapter: bool) -> str:
    terms = [
        f"{settings.divergence}" + f" with α = {settings.f_alpha_divergence_coef:g}" * (settings.divergence == "alpha")
    ]
    terms += [f"β = {settings.beta:g}"]
    terms += [f"{name} {value:g}" for name in ("label_smoothing", "nll_weight") if (value := getattr(settings, name))]
    terms += [f"learning rate {settings.learning_rate:g} ({settings.lr_scheduler_type})"]
    model = f"{settings.model_name_or_path}" + " in 4 bits" * settings.load_in_4bit
    if is_adapter:
        trained = f"the LoRA adapter {model}, of rank {settings.lora_r}"
    elif settings.lora_r:
        layers = ", ".join(
            [*settings.lora_target_modules, *(f"all of {name}" for name in settings.lora_modules_to_save)]
        )
        trained = f"a new LoRA adapter of rank {settings.lora_r} ({layers}) on {model}"
    else:
        trained = f"all weights of {model}"
    return f"Objective: {', '.join(terms)}. Trained: {trained}."
