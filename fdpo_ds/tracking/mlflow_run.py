"""Runs in MLflow."""

import logging
import os
import re
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.data.code_dataset_source import CodeDatasetSource
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param

from fdpo_ds.errors import UserError

log = logging.getLogger(__name__)


def _uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


def _database() -> Path | None:
    found = re.fullmatch(r"sqlite:///([^?]+)", _uri())
    return Path(found[1]) if found else None


def _failure(action: str, error: Exception, way_out: str) -> str:
    # An error's text can hold the server's address with a password, so only its kind is shown.
    return f"MLflow cannot {action} ({type(error).__name__}). {way_out}"


class MlflowRun:
    def __init__(self, name: str, tags: dict[str, str]) -> None:
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fdpo"
        try:
            # Two processes that create one database at once both crash.
            with FileLock(f"{_database()}.lock") if _database() else nullcontext():
                self._client = MlflowClient(_uri())
                experiment = self._client.get_experiment_by_name(experiment_name)
                experiment_id = (
                    experiment.experiment_id if experiment else self._client.create_experiment(experiment_name)
                )
            self.id: str = self._client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        except Exception as error:
            way_out = "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or pass --report_to none."
            raise UserError(_failure(f"start a run in the experiment {experiment_name}", error, way_out)) from None

    def log_params(self, params: dict[str, Any]) -> None:
        flat = {
            name: ",".join(map(str, value)) if isinstance(value, list) else str(value) for name, value in params.items()
        }
        self._client.log_batch(self.id, params=[Param(name, value) for name, value in flat.items()])

    def log_data(self, role: str, name: str, digest: str, origin: dict[str, str]) -> None:
        source = CodeDatasetSource(origin)
        dataset = Dataset(name, digest[:8], "code", source.to_json())
        self._client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", role)])])

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [Metric(name, value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self.id, metrics=batch, synchronous=False)

    def upload(self, folder: Path, files: list[Path]) -> list[Path]:
        """Returns the files that did not arrive. They are safe in `folder`, so that is no reason to stop training."""
        for done, file in enumerate(files):
            try:
                subfolder = file.parent.relative_to(folder)
                self._client.log_artifact(self.id, str(file), subfolder.as_posix() if subfolder.parts else None)
            except Exception as error:
                log.warning(_failure(f"store {file.name}", error, f"It is in {folder}."))
                return files[done:]
        return []

    def finish(self, status: str) -> None:
        """Waits for the metrics that are still on their way."""
        self._client.set_terminated(self.id, status)


def download_runs(name: str, records: tuple[str, ...], destination: Path) -> dict[Path, str]:
    """The folder and name of the run with this id, or of each fdpo_ds run in the experiment with this name or id."""
    unknown = UserError(
        f"{name} is no folder, and no run id or experiment in MLflow. Check it, and MLFLOW_TRACKING_URI."
    )
    if (database := _database()) and not database.exists():
        raise unknown
    try:
        client, folders = MlflowClient(_uri()), {}
        for run in _runs_named(client, name):
            stored = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
            if "run.json" in stored:
                folder = destination / run.info.run_id
                folder.mkdir(exist_ok=True)
                for record in stored.intersection(records):
                    client.download_artifacts(run.info.run_id, record, str(folder))
                folders[folder] = run.info.run_name
    except Exception as error:
        raise UserError(
            _failure(f"give the runs of {name}", error, "Check the name, and MLFLOW_TRACKING_URI.")
        ) from None
    if not folders:
        raise unknown
    return folders


def _runs_named(client: Any, name: str) -> list[Any]:
    if re.fullmatch(r"[0-9a-f]{32}", name):
        return [client.get_run(name)]
    experiment = client.get_experiment_by_name(name) or (client.get_experiment(name) if name.isdigit() else None)
    return (
        client.search_runs([experiment.experiment_id], max_results=50_000, order_by=["start_time"])
        if experiment
        else []
    )
