from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from fdpo_ds.common.schema import POSITIONAL, Effect, Settings


def _all_if_null(value: object) -> object:
    """Earlier releases stored and printed null for all pairs."""
    return "all" if value is None else value


class TrackingSettings(Settings):
    """Records"""

    output_dir: Annotated[Path | None, Effect.BOOKKEEPING] = None
    """The run's folder. An unfinished run there is continued. Default: under runs/."""
    run_name: Annotated[str | None, Effect.BOOKKEEPING] = None
    """The run's name in MLflow. Default: the objective, β, learning rate, seed and model."""
    report_to: Annotated[Literal["mlflow", "none"], Effect.BOOKKEEPING] = "mlflow"
    """MLflow logs to $MLFLOW_TRACKING_URI, else to ./mlflow.db. metrics.jsonl is always written."""
    mlflow_parent_run: Annotated[str | None, Effect.BOOKKEEPING] = None
    """The id of an MLflow run to nest this one under, as a study does."""


class DisplacementSettings(Settings):
    """Displacement"""

    track_pairs: Annotated[NonNegativeInt | Literal["all"], BeforeValidator(_all_if_null), Effect.EXECUTION] = 4096
    """Rescore a fixed sample of at most this many training pairs at each epoch's end, or all. 0 takes no snapshots."""
    track_steps: Annotated[int | None, Effect.EXECUTION] = Field(None, gt=0)
    """Also rescore them every this many steps. Default: only at each epoch's end, and at the run's."""
    drop_highest_ches: float = Field(0.0, ge=0, lt=1)
    """Leave out this share of the training pairs: those with the highest length-normalised CHES."""


class SyncSettings(Settings):
    """Send MLflow what it lacks of runs that have ended, for example because the server was away."""

    runs: Annotated[list[Path], POSITIONAL]
    """Run folders."""


class DryRunSettings(Settings):
    """Before a run"""

    dry_run: Annotated[bool, Effect.BOOKKEEPING] = False
    """Check settings, data and models, print steps, tokens and memory, and stop. Needs no GPU."""
    world_size: Annotated[int, Effect.EXECUTION] = Field(1, gt=0)
    """The number of GPUs that the dry run plans for."""
    gpu_memory_gb: Annotated[float, Effect.EXECUTION] = Field(80, gt=0)
    """Each one's memory, in GiB."""
    reference_only: Annotated[bool, Effect.BOOKKEEPING] = False
    """Fill the reference cache for this run and stop, so that several runs can then start at once."""
