from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fdpo_ds.data.settings import DataSettings, HoldoutSettings, PreviewSettings
from fdpo_ds.model.settings import LoraSettings, ModelSettings, QuantizationSettings, ScoringSettings
from fdpo_ds.objective.settings import ObjectiveSettings
from fdpo_ds.schema import CacheSettings, Settings
from fdpo_ds.tracking.settings import DisplacementSettings, TrackingSettings


class OptimizerSettings(Settings):
    """Optimizer"""

    learning_rate: float = Field(5e-7, ge=0)
    """AdamW's peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: float = Field(0, ge=0)
    """Steps of linear warm-up. A value under 1 is a share of all steps."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay. Biases and norms have none."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay of the mean gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm. 0 does not clip, which SquaredPO does not survive."""


class MemorySettings(Settings):
    """Memory"""

    weight_placement: Literal["auto", "gathered", "sharded"] = "auto"
    """gathered keeps whole weights on each device; sharded has ZeRO partition them. auto gathers what fits."""
    max_tokens_per_pack: int | None = Field(None, gt=0)
    """The tokens in one forward pass. Default: fitted to the device's memory."""
    gradient_checkpointing: bool | None = None
    """true recomputes every layer in the backward pass, false none. Default: as few as each pack needs."""


class EngineSettings(MemorySettings, ScoringSettings, OptimizerSettings, ObjectiveSettings):
    """What `PreferenceEngine` takes."""


class LaunchSettings(Settings):
    """DeepSpeed"""

    deepspeed: Path | None = None
    """A DeepSpeed JSON file, or zero3, zero3_offload or zero2 for a shipped one. Default: ZeRO-3 without offload."""


class RunSettings(HoldoutSettings):
    """Run"""

    ref_model_name_or_path: str | None = None
    """The reference model. Default: the model as it is before training."""
    num_train_epochs: float = Field(1, gt=0)
    """Passes over the data."""
    max_steps: int = Field(-1, ge=-1)
    """If positive, the number of steps, whatever num_train_epochs says."""
    global_batch_size: int = Field(64, gt=0)
    """Pairs in one optimizer step, over all ranks."""
    group_by_prompt: bool = False
    """Shuffle prompts instead of pairs, so that a prompt's comparisons share a step and its computation."""
    eval_steps: int | None = Field(None, gt=0)
    """Validate every this many steps and at the end. Default: at each epoch's end."""
    seed: int = Field(42, ge=0, lt=2**32)
    """Decides the order of the pairs, the adapter's start and the dropout."""

    @property
    def validation_split(self) -> str | None:
        return self.dataset_test_split or ("test" if self.eval_steps and not self.validation_size else None)


class CheckpointSettings(Settings):
    """Checkpoints"""

    save_steps: int | None = Field(None, gt=0)
    """Also save every this many steps. Each epoch's end is always saved."""
    save_minutes: float = Field(30, gt=0)
    """Also save once this long has passed since the last checkpoint."""
    save_total_limit: int = Field(2, ge=0)
    """Keep this many checkpoints. 0 keeps all."""
    full_determinism: bool = False
    """Use a GPU's deterministic kernels, which are slower, so that repeating or resuming is exact to the bit."""


class DryRunSettings(Settings):
    """Before a run"""

    dry_run: bool = False
    """Check settings, data and models, print steps, tokens and memory, and stop. Needs no GPU."""
    world_size: int = Field(1, gt=0)
    """The number of GPUs that the dry run plans for."""
    gpu_memory_gb: float = Field(80, gt=0)
    """Each one's memory, in GiB."""
    reference_only: bool = False
    """Fill the reference cache for this run and stop, so that several runs can then start at once."""


class TrainSettings(
    DryRunSettings,
    CheckpointSettings,
    TrackingSettings,
    DisplacementSettings,
    LaunchSettings,
    EngineSettings,
    QuantizationSettings,
    LoraSettings,
    RunSettings,
    DataSettings,
    ModelSettings,
):
    """Train a model on preference pairs. With no model and no data, run the demo."""

    def recipe(self) -> dict[str, Any]:
        """The settings that bear on the result, as opposed to where and how fast it is computed."""
        groups = (DryRunSettings, CheckpointSettings, TrackingSettings, LaunchSettings, MemorySettings, CacheSettings)
        others = {name for group in groups for name in group.model_fields}
        others |= {"eval_steps", "track_pairs", "track_steps", "max_skipped_share", "kernels", "chat_template_date"}
        return self.model_dump(mode="json", exclude=others)


class OutputSettings(Settings):
    """Output"""

    output: Path
    """The Parquet file to write."""


class ScoreSettings(
    OutputSettings, LaunchSettings, MemorySettings, QuantizationSettings, ScoringSettings, DataSettings, ModelSettings
):
    """Write each pair's log-probs under a model to a Parquet file. This is the reference pass alone."""


class DataCommandSettings(PreviewSettings, DataSettings, ModelSettings):
    """Show what a run would train on: layout, lengths, cuts, skips and scored tokens. Loads no weights."""
