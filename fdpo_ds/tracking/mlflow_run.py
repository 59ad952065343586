"""Runs in MLflow. All that MLflow gets is copied from the run's folder, so it can always catch up."""

import json
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.data.code_dataset_source import CodeDatasetSource
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException

from fdpo_ds.errors import UserError
from fdpo_ds.tracking.results import Result, result_files
from fdpo_ds.tracking.runs import RECORDS, read_record, write_record
from fdpo_ds.tracking.settings import SyncSettings

log = logging.getLogger(__name__)

_NOT_PARAMS = {"dry_run", "gpu_memory_gb", "output_dir", "run_name", "cache_dir", "generator_argmin"}
"""They would crowd out the real differences when runs are compared."""
_PUSH_SECONDS = 5
_PATIENCE_SECONDS = 90
_LAST_TRIES = 3
"""At a run's end. A single one could fail by chance, such as on a connection that has gone idle."""
_STEPS_A_REQUEST = 12
"""A request takes 1,000 metrics and is stored whole or not at all, so no step is split between two."""


def _uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


def _database() -> Path | None:
    found = re.fullmatch(r"sqlite:///([^?]+)", _uri())
    return Path(found[1]) if found else None


def _failure(action: str, error: Exception, way_out: str) -> str:
    # An error's text can hold the server's address with a password, so only its kind is shown.
    return f"MLflow cannot {action} ({type(error).__name__}). {way_out}"


def _client() -> Any:
    # Two processes that create one database at once both crash.
    with FileLock(f"{_database()}.lock") if _database() else nullcontext():
        return MlflowClient(_uri())


def _short(name: str, *others: str) -> str:
    """The last part of a path or hub name, or two where the last says nothing."""
    path = Path(name)
    short = f"{path.parent.name}/{path.name}".lstrip("/") if path.stem in ("final", "train", "test") else path.name
    return (short or name) + (f" and {len(others)} more" if others else "")


def ensure_run(record: dict[str, Any], folder: Path) -> str:
    """The record's run id, or a new run's if it has none or this store does not know it."""
    if run_id := record["mlflow_run_id"]:
        try:
            return _client().get_run(run_id).info.run_id
        except Exception as error:
            # A server that is away must not keep a requeued job from training.
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                return run_id
    settings, experiment_name = record["settings"], os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fdpo"
    tags = {"divergence": settings["divergence"], "model": _short(settings["model_name_or_path"])}
    tags |= {"data": _short(*settings["dataset_name"]), "output_dir": str(folder.resolve())}
    name = "{divergence} β={beta:g} lr={learning_rate:g} seed={seed} {0}".format(tags["model"], **settings)
    try:
        client = _client()
        if client.get_experiment_by_name(experiment_name) is None:
            # Another job may be creating it too.
            with suppress(MlflowException):
                client.create_experiment(experiment_name, tags={"mlflow.experimentKind": "custom_model_development"})
        experiment = client.get_experiment_by_name(experiment_name)
        return client.create_run(experiment.experiment_id, tags=tags, run_name=settings["run_name"] or name).info.run_id
    except Exception as error:
        way_out = "Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, or pass --report_to none."
        raise UserError(_failure(f"start a run in the experiment {experiment_name}", error, way_out)) from None


class Mirror:
    """Sends MLflow whatever a run's folder has and it lacks. Training never waits for it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._id = folder, read_record(folder)["mlflow_run_id"]
        self._client: Any = None
        self._status, self._is_current = "RUNNING", False
        self._sent_status = ""
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._keep_pushing, daemon=True)

    def follow(self) -> None:
        self._thread.start()

    def finish(self, status: str) -> None:
        self._status = status
        self._finishing.set()
        self._thread.join(_PATIENCE_SECONDS)
        if not self._is_current:
            log.warning("MLflow is missing part of this run. `fdpo sync %s` sends it.", self._folder)

    def _keep_pushing(self) -> None:
        was_reachable, last_tries = True, _LAST_TRIES
        while last_tries and not self._is_current:
            is_last = self._finishing.is_set()
            try:
                self.push(self._status if is_last else "RUNNING")
                was_reachable, self._is_current = True, is_last
            except Exception as error:
                if was_reachable:
                    log.warning(_failure("be updated", error, "Training goes on, and it will catch up."))
                # What arrived before the failure is unknown, so the next push asks.
                was_reachable, self._client = False, None
            last_tries -= is_last
            self._finishing.wait(_PUSH_SECONDS)

    def push(self, status: str) -> None:
        if self._client is None:
            self._connect()
        self._push_metrics()
        if status != "RUNNING":
            _push_results(self._client, self._id, self._folder)
        changed = [file for file in self._artifacts() if self._uploaded.get(file) != file.stat().st_mtime_ns]
        if changed or status != "RUNNING":
            self._push_record(read_record(self._folder))
            # The metrics file changes all the time, so it only travels with the others.
            for file in [*changed, *self._folder.glob("metrics.jsonl")]:
                stamp, subfolder = file.stat().st_mtime_ns, file.parent.relative_to(self._folder)
                # A copy, because a file that grows while it is sent outruns the request's stated length.
                with tempfile.TemporaryDirectory() as scratch:
                    place = subfolder.as_posix() if subfolder.parts else None
                    self._client.log_artifact(self._id, str(shutil.copy(file, scratch)), place)
                self._uploaded[file] = stamp
        if status != self._sent_status:
            if status == "RUNNING":
                self._client.update_run(self._id, status)
            else:
                self._client.set_terminated(self._id, status)
            self._sent_status = status

    def _connect(self) -> None:
        client = _client()
        run = client.get_run(self._id)
        self._params, self._has_inputs = set(run.data.params), bool(run.inputs and run.inputs.dataset_inputs)
        self._sent_status = run.info.status
        # Steps that a resumed run takes again are there already.
        self._sent_step = max((metric.step for metric in client.get_metric_history(self._id, "epoch")), default=0)
        self._uploaded: dict[Path, int] = {}
        self._read_up_to = (0, 0)
        self._client = client

    def _artifacts(self) -> list[Path]:
        patterns = [name for name in RECORDS if name != "metrics.jsonl"] + ["logratios/**/*.parquet", "report/[!.]*"]
        return [file for pattern in patterns for file in self._folder.glob(pattern) if file.is_file()]

    def _new_steps(self) -> list[dict[str, Any]]:
        if not (file := self._folder / "metrics.jsonl").exists():
            return []
        with file.open("rb") as stream:
            # A resumed run replaces the file.
            inode = os.fstat(stream.fileno()).st_ino
            start = stream.seek(self._read_up_to[1] if inode == self._read_up_to[0] else 0)
            whole, newline, _ = stream.read().rpartition(b"\n")
        self._read_up_to = inode, start + len(whole + newline)
        return [step for step in map(json.loads, whole.splitlines()) if step["step"] > self._sent_step]

    def _push_metrics(self) -> None:
        steps, now = self._new_steps(), int(1000 * time.time())
        for first in range(0, len(steps), _STEPS_A_REQUEST):
            batch = steps[first : first + _STEPS_A_REQUEST]
            values = [(name, value, step["step"]) for step in batch for name, value in step.items() if name != "step"]
            self._client.log_batch(
                self._id, [Metric(name, value, now, step) for name, value, step in values if value is not None]
            )
            self._sent_step = batch[-1]["step"]

    def _push_record(self, record: dict[str, Any]) -> None:
        """A param cannot change, so each keeps its first value. run.json has the latest."""
        settings, facts = record["settings"], record["facts"]
        # As a setting, world_size is a dry run's. The fact of that name comes later.
        values = (
            settings
            | {"world_size": None}
            | {f"version.{package}": number for package, number in record["versions"].items()}
        )
        values = {name: value for name, value in values.items() if value not in (None, "auto", [], {})} | facts
        flat = {
            name: ",".join(map(str, value)) if isinstance(value, list) else str(value) for name, value in values.items()
        }
        self._client.log_batch(
            self._id, params=[Param(name, flat[name]) for name in flat.keys() - self._params - _NOT_PARAMS]
        )
        self._params |= flat.keys()
        if facts and not self._has_inputs:
            splits = {
                "train": settings["dataset_train_split"],
                "validation": settings["dataset_test_split"] or "validation",
            }
            inputs = [
                _input(role, settings["dataset_name"], split, facts)
                for role, split in splits.items()
                if f"{role}_pairs" in facts
            ]
            self._client.log_inputs(self._id, inputs)
            self._has_inputs = True


def _input(role: str, names: list[str], split: str, facts: dict[str, Any]) -> Any:
    source = CodeDatasetSource({"dataset": ", ".join(names), "split": split}).to_json()
    dataset = Dataset(f"{_short(*names)}: {_short(split)}", facts[f"{role}_fingerprint"][:8], "code", source)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", role)])


def _push_results(client: Any, run_id: str, folder: Path, steps: Collection[int | None] | None = None) -> None:
    for file in result_files(folder):
        result, written = Result.read(file), int(1000 * file.stat().st_mtime)
        if steps is None or result.step in steps:
            # With the file's time, sending a result again adds no second point.
            metrics = [Metric(name, value, written, result.step) for name, value in result.named_metrics().items()]
            client.log_batch(run_id, metrics)
            client.log_artifact(run_id, str(file), file.parent.relative_to(folder).as_posix())


def send_results(folder: Path, step: int | None) -> None:
    """One model's evaluations, to its training run. They are safe in the folder, so a failure is only a warning."""
    way_out = f"Set MLFLOW_TRACKING_URI as for the training, then `fdpo sync {folder}` sends it."
    if (database := _database()) and not database.exists():
        log.warning("There is no %s here to log this result to. %s", database, way_out)
        return
    try:
        _push_results(_client(), read_record(folder)["mlflow_run_id"], folder, [step])
    except Exception as error:
        log.warning(_failure("take this result", error, way_out))


def sync(settings: SyncSettings) -> None:
    for folder in settings.runs:
        record = read_record(folder)
        write_record(folder, record | {"mlflow_run_id": ensure_run(record, folder)})
        try:
            Mirror(folder).push("FINISHED" if (folder / "final").exists() else "KILLED")
        except Exception as error:
            raise UserError(_failure(f"take {folder}", error, "Check MLFLOW_TRACKING_URI.")) from None
        log.info("MLflow has all of %s.", folder)


def download_runs(name: str, destination: Path) -> dict[Path, str]:
    """The folder and name of the run with this id, or of each fdpo_ds run in the experiment with this name or id."""
    unknown = UserError(
        f"{name} is no folder, and no run id or experiment in MLflow. Check it, and MLFLOW_TRACKING_URI."
    )
    if (database := _database()) and not database.exists():
        raise unknown
    try:
        client, folders = _client(), {}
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
