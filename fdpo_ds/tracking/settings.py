from pathlib import Path
from typing import Literal

from fdpo_ds.schema import Settings


class TrackingSettings(Settings):
    """Records"""

    output_dir: Path | None = None
    """Where the metrics and the trained model go. Default: a new folder under runs/."""
    run_name: str | None = None
    """The run's name in MLflow. Default: the output folder's name."""
    report_to: Literal["mlflow", "none"] = "mlflow"
    """MLflow logs to $MLFLOW_TRACKING_URI, else to ./mlflow.db. metrics.jsonl is always written."""
