from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from fdpo_ds.schema import POSITIONAL, Settings


def _all_if_null(value: object) -> object:
    """Stored settings and printed recipes say it so."""
    return "all" if value is None else value


class TrackingSettings(Settings):
    """Records"""

    output_dir: Path | None = None
    """The run's folder. An unfinished run there is continued. Default: under runs/."""
    run_name: str | None = None
    """The run's name in MLflow. Default: the divergence, β, learning rate, seed and model."""
    report_to: Literal["mlflow", "none"] = "mlflow"
    """MLflow logs to $MLFLOW_TRACKING_URI, else to ./mlflow.db. metrics.jsonl is always written."""
    mlflow_parent_run: str | None = None
    """The id of an MLflow run to nest this one under, as a study does."""


class DisplacementSettings(Settings):
    """Displacement"""

    track_pairs: Annotated[NonNegativeInt | Literal["all"], BeforeValidator(_all_if_null)] = 4096
    """Rescore a fixed sample of at most this many training pairs at each epoch's end, or all. 0 takes no snapshots."""
    track_steps: int | None = Field(None, gt=0)
    """Also rescore them every this many steps. Default: only at each epoch's end, and at the run's."""
    drop_highest_ches: float = Field(0.0, ge=0, lt=1)
    """Leave out this share of the training pairs: those with the highest length-normalised CHES."""


class ReportSettings(Settings):
    """Write a self-contained HTML page about one run or several, with its figures as PNG and PDF."""

    runs: Annotated[list[str], POSITIONAL]
    """Run folders, folders of runs, MLflow run ids or experiments, and output folders of `fdpo eval`."""
    output_dir: Path | None = None
    """Where to write. Default: report/ inside the folder, if one is given, else ./report."""


class SyncSettings(Settings):
    """Send MLflow what it lacks of runs that have ended, for example because the server was away."""

    runs: Annotated[list[Path], POSITIONAL]
    """Run folders."""
