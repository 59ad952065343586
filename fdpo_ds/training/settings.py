from pathlib import Path
from typing import Annotated

from pydantic import Field

from fdpo_ds.common.schema import Effect, Settings
from fdpo_ds.data.settings import DataSettings, HoldoutSettings
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.model.settings import LoraSettings, ModelSettings, QuantizationSettings
from fdpo_ds.runs.settings import DisplacementSettings, DryRunSettings, TrackingSettings


class LaunchSettings(Settings):
    """DeepSpeed"""

    deepspeed: Annotated[Path | None, Effect.EXECUTION] = None
    """A DeepSpeed JSON file, or zero3, zero3_offload or zero2 for a shipped one. Default: ZeRO-3 without offload."""


class RunSettings(HoldoutSettings):
    """Run"""

    ref_model_name_or_path: Annotated[str | None, Effect.CONTENT] = None
    """The reference model. Default: the model as it is before training."""
    num_train_epochs: float = Field(1, gt=0)
    """Passes over the data."""
    max_steps: int = Field(-1, ge=-1)
    """If positive, the number of steps, whatever num_train_epochs says."""
    global_batch_size: int = Field(64, gt=0)
    """Pairs in one optimizer step, over all ranks."""
    group_by_prompt: bool = False
    """Shuffle prompts instead of pairs, so that a prompt's comparisons share a step and its computation."""
    eval_steps: Annotated[int | None, Effect.EXECUTION] = Field(None, gt=0)
    """Validate every this many steps and at the end. Default: at each epoch's end."""
    seed: Annotated[int, Effect.SEED] = Field(42, ge=0, lt=2**32)
    """Decides the order of the pairs, the adapter's start and the dropout."""

    @property
    def validation_split(self) -> str | None:
        return self.dataset_test_split or ("test" if self.eval_steps and not self.validation_size else None)


class CheckpointSettings(Settings):
    """Checkpoints"""

    save_steps: Annotated[int | None, Effect.EXECUTION] = Field(None, gt=0)
    """Also save every this many steps. Each epoch's end is always saved."""
    save_minutes: Annotated[float, Effect.EXECUTION] = Field(30, gt=0)
    """Also save once this long has passed since the last checkpoint."""
    save_total_limit: Annotated[int, Effect.EXECUTION] = Field(2, ge=0)
    """Keep this many checkpoints. 0 keeps all."""
    full_determinism: Annotated[bool, Effect.EXECUTION] = False
    """Use a GPU's deterministic kernels, which are slower, so that repeating or resuming is exact to the bit."""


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
