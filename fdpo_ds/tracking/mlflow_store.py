"""Reaching MLflow, and making, grouping and fetching its runs."""

import logging
import os
import re
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fdpo_ds.errors import UserError
from fdpo_ds.tracking.runs import RECORDS, read_record

log = logging.getLogger(__name__)

_PARENT_TAG = "mlflow.parentRunId"


def _uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


def database() -> Path | None:
    found = re.fullmatch(r"sqlite:///([^?]+)", _uri())
    return Path(found[1]) if found else None


def failure(action: str, error: Exception, way_out: str) -> str:
    # An error's text can hold the server's address with a password, so only its kind is shown.
    return f"MLflow cannot {action} ({type(error).__name__}). {way_out}"


def connect() -> Any:
    # Two processes that create one database at once both crash.
    with FileLock(f"{database()}.lock") if database() else nullcontext():
        return MlflowClient(_uri())


def short_name(name: str, *others: str) -> str:
    """The last part of a path or hub name, or two where the last says nothing."""
    path = Path(name)
    short = f"{path.parent.name}/{path.name}".lstrip("/") if path.stem in ("final", "train", "test") else path.name
    return (short or name) + (f" and {len(others)} more" if others else "")


def ensure_run(record: dict[str, Any], folder: Path) -> str:
    settings = record["settings"]
    tags = {"divergence": settings["divergence"], "model": short_name(settings["model_name_or_path"])}
    tags |= {"data": short_name(*settings["dataset_name"]), "output_dir": str(folder.resolve())}
    tags |= {_PARENT_TAG: parent} if (parent := settings.get("mlflow_parent_run")) else {}
    name = "{divergence} β={beta:g} lr={learning_rate:g} seed={seed} {0}".format(tags["model"], **settings)
    return _ensure(record["mlflow_run_id"], settings["run_name"] or name, tags)


def ensure_parent(run_id: str | None, folder: Path) -> str:
    """The run that a study's runs are nested under."""
    return _ensure(run_id, f"study {folder.resolve().name}", {"output_dir": str(folder.resolve())})


def _ensure(run_id: str | None, name: str, tags: dict[str, str]) -> str:
    """This run's id, or a new run's if there is none or this store does not know it."""
    if run_id:
        try:
            return connect().get_run(run_id).info.run_id
        except Exception as error:
            # A server that is away must not keep a requeued job from training.
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                return run_id
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fdpo"
    try:
        client = connect()
        if client.get_experiment_by_name(experiment_name) is None:
            # Another job may be creating it too.
            with suppress(MlflowException):
                client.create_experiment(experiment_name, tags={"mlflow.experimentKind": "custom_model_development"})
        experiment = client.get_experiment_by_name(experiment_name)
        return client.create_run(experiment.experiment_id, tags=tags, run_name=name).info.run_id
    except Exception as error:
        way_out = "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or set report_to to none."
        raise UserError(failure(f"start a run in the experiment {experiment_name}", error, way_out)) from None


def finish_parent(parent: str, runs: list[Path], report: Path) -> None:
    try:
        client = connect()
        client.log_artifacts(parent, str(report), report.name)
        client.set_terminated(parent)
        # A run may have been started by hand, or have been synced since.
        for run_id in filter(None, (read_record(folder)["mlflow_run_id"] for folder in runs)):
            client.set_tag(run_id, _PARENT_TAG, parent)
    except Exception as error:
        log.warning(failure("take the study's report", error, "The same command tries again."))


def download_runs(name: str, destination: Path) -> dict[Path, str]:
    """The folder and name of the run with this id, or of each fdpo_ds run in the experiment with this name or id."""
    unknown = UserError(
        f"{name} is no folder, and no run id or experiment in MLflow. Check it, and MLFLOW_TRACKING_URI."
    )
    if (file := database()) and not file.exists():
        raise unknown
    try:
        client, folders = connect(), {}
        for run in _runs_named(client, name):
            stored = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
            if "run.json" in stored:
                folder = destination / run.info.run_id
                folder.mkdir(exist_ok=True)
                for record in stored.intersection(RECORDS):
                    client.download_artifacts(run.info.run_id, record, str(folder))
                folders[folder] = run.info.run_name
    except Exception as error:
        raise UserError(
            failure(f"give the runs of {name}", error, "Check the name, and MLFLOW_TRACKING_URI.")
        ) from None
    if not folders:
        raise unknown
    return folders


def _runs_named(client: Any, name: str) -> list[Any]:
    if re.fullmatch(r"[0-9a-f]{32}", name):
        run = client.get_run(name)
        return [run, *client.search_runs([run.info.experiment_id], f"tags.`{_PARENT_TAG}` = '{name}'")]
    experiment = client.get_experiment_by_name(name) or (client.get_experiment(name) if name.isdigit() else None)
    return (
        client.search_runs([experiment.experiment_id], max_results=50_000, order_by=["start_time"])
        if experiment
        else []
    )
