"""One run in MLflow."""

import os
import re
import time
from contextlib import nullcontext
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from fdpo_ds.errors import UserError

DEFAULT_URI = "sqlite:///mlflow.db"


class MlflowRun:
    def __init__(self, name: str, tags: dict[str, str]) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fdpo"
        database = re.fullmatch(r"sqlite:///([^?]+)", uri)
        try:
            # Two processes that create one database at once both crash.
            with FileLock(f"{database[1]}.lock") if database else nullcontext():
                self._client = MlflowClient(uri)
                experiment = self._client.get_experiment_by_name(experiment_name)
                experiment_id = (
                    experiment.experiment_id if experiment else self._client.create_experiment(experiment_name)
                )
            self.id: str = self._client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        except Exception as error:  # Its text can hold the address with a password, so only its kind is shown.
            raise UserError(
                f"MLflow cannot start a run in the experiment {experiment_name} ({type(error).__name__}). "
                "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or pass --report_to none."
            ) from None

    def log_params(self, params: dict[str, Any]) -> None:
        self._client.log_batch(self.id, params=[Param(name, str(value)) for name, value in params.items()])

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [Metric(name, value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self.id, metrics=batch, synchronous=False)

    def finish(self, status: str) -> None:
        """Waits for the metrics that are still on their way."""
        self._client.set_terminated(self.id, status)
