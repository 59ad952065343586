"""A run's output folder, its progress bar and its MLflow run. Only the first rank writes."""

import json
import logging
import platform
import re
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout
from tqdm import tqdm

import fdpo_ds
from fdpo_ds.data.prepare import Account
from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically
from fdpo_ds.tracking.settings import TrackingSettings

if TYPE_CHECKING:
    from fdpo_ds.tracking.mlflow_run import MlflowRun

log = logging.getLogger(__name__)

RECORD_VERSION = 1
"""Covers every file in _RECORDS."""
_RECORDS = ("run.json", "metrics.jsonl", "skipped.jsonl")
_PACKAGES = ("torch", "deepspeed", "transformers", "peft", "datasets")
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"


def new_output_dir(label: str) -> Path:
    """Made here, so that two jobs which start in the same second get different folders."""
    stem = f"runs/{re.sub(r'[^A-Za-z0-9_]+', '-', label)[:40]}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder, numbers = Path(stem), count(2)
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = Path(f"{stem}-{next(numbers)}")
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Give an --output_dir.") from None


class RunRecords:
    def __init__(self, folder: Path, is_writer: bool) -> None:
        self.folder, self.final, self._is_writer = folder, folder / "final", is_writer
        self._open = ExitStack()
        self._mlflow: MlflowRun | None = None
        self._record: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        if self._mlflow:
            self._mlflow.finish(
                "FINISHED" if error_type is None else "KILLED" if error_type is KeyboardInterrupt else "FAILED"
            )
        if error_type is None:
            log.info("Done. The model is in %s, and the metrics in %s.", self.final, self.folder / "metrics.jsonl")

    def claim(self) -> None:
        """Takes the folder for this process, unless a run has finished in it or is using it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._open.enter_context(FileLock(self.folder / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Choose another --output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}. Choose another --output_dir.") from None
        self._open.callback(self._remove_if_unused)
        if self.final.exists():
            raise UserError(
                f"{self.folder} holds a finished run, which is never overwritten. Choose another --output_dir."
            )

    def start(self, settings: TrackingSettings, accounts: dict[str, Account]) -> None:
        values = settings.model_dump(mode="json")
        versions = {"fdpo_ds": fdpo_ds.__version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in _PACKAGES}
        if settings.report_to == "mlflow":
            from fdpo_ds.tracking.mlflow_run import MlflowRun

            self._mlflow = MlflowRun(settings.run_name or self.folder.resolve().name, tags={})
            stated = {name: value for name, value in values.items() if value not in (None, "auto")}
            self._mlflow.log_params(stated | {f"version.{package}": number for package, number in versions.items()})
        self._set_aside_unfinished()
        self._record = {"format": RECORD_VERSION, "settings": values, "versions": versions, "facts": {}}
        self._record["mlflow_run_id"] = self._mlflow.id if self._mlflow else None
        counts: dict[str, int] = {}
        with (self.folder / "skipped.jsonl").open("w") as lines:
            for role, account in accounts.items():
                lines.writelines(
                    json.dumps({"split": role, "row": row, "reason": why}) + "\n" for row, why in account.skipped
                )
                counts |= {
                    f"{role}_pairs": account.kept,
                    f"{role}_cut": account.cut,
                    f"{role}_skipped": len(account.skipped),
                }
        self._add_facts(counts)

    def start_training(self, total_steps: int, facts: dict[str, Any]) -> None:
        if self._is_writer:
            self._add_facts({"total_steps": total_steps} | facts)
            self._metrics = self._open.enter_context((self.folder / "metrics.jsonl").open("w", buffering=1))
            self._bar = self._open.enter_context(tqdm(desc="Training", total=total_steps, bar_format=_BAR_FORMAT))

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        if not self._is_writer:
            return
        self._metrics.write(json.dumps({"step": step} | metrics) + "\n")
        if self._mlflow:
            self._mlflow.log_metrics(step, metrics)
        self._bar.set_postfix_str(
            f"{metrics['pairs_per_second']:.1f} pairs/s, loss {metrics['loss']:.4f}", refresh=False
        )
        self._bar.update()
        if "eval_loss" in metrics:
            self._bar.write(
                f"Step {step}: validation loss {metrics['eval_loss']:.4f}, accuracy "
                f"{metrics['eval_rewards/accuracies']:.0%}, winners displaced {metrics['eval_displacement/share']:.0%}."
            )

    def _add_facts(self, facts: dict[str, Any]) -> None:
        """Facts are what the run found or chose. They include what became of settings left at auto."""
        self._record["facts"] |= facts
        with atomically(self.folder / "run.json") as draft:
            draft.write_text(json.dumps(self._record, indent=2) + "\n")
        if self._mlflow:
            self._mlflow.log_params(facts)

    def _set_aside_unfinished(self) -> None:
        if (self.folder / "metrics.jsonl").exists():
            aside = next(path for n in count(1) if not (path := self.folder / f"unfinished-{n}").exists())
            aside.mkdir()
            for name in _RECORDS:
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(aside / name)
            log.info("Starting over. The records of the unfinished run are in %s.", aside)

    def _remove_if_unused(self) -> None:
        if [path.name for path in self.folder.iterdir()] == [".lock"]:
            (self.folder / ".lock").unlink()
            with suppress(OSError):
                self.folder.rmdir()
