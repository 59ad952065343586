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
from fdpo_ds.data.prepare import Prepared
from fdpo_ds.errors import UserError
from fdpo_ds.storage import atomically
from fdpo_ds.tracking.displacement import Snapshot, snapshot_folder
from fdpo_ds.tracking.model_card import model_card
from fdpo_ds.tracking.runs import RECORD_VERSION, RECORDS, Run
from fdpo_ds.tracking.settings import TrackingSettings

if TYPE_CHECKING:
    from fdpo_ds.tracking.mlflow_run import MlflowRun

log = logging.getLogger(__name__)

_PACKAGES = ("torch", "deepspeed", "transformers", "peft", "datasets")
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"
_DISPLACEMENT = (
    "Displacement: {share_below_0:.0%} of the training winners ended below the reference. "
    "Over all winners, the log-ratio has mean {mean:+.2f}, median {median:+.2f} and minimum {min:+.2f} nats."
)


def _short(name: str, *others: str) -> str:
    """The last part of a path or hub name, or two where the last says nothing."""
    path = Path(name)
    short = f"{path.parent.name}/{path.name}".lstrip("/") if path.stem in ("final", "train", "test") else path.name
    return (short or name) + (f" and {len(others)} more" if others else "")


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
        self._unsent: list[Path] = []
        self._displacement: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        if self._mlflow:
            self._mlflow.finish(
                "FINISHED" if error_type is None else "KILLED" if error_type is KeyboardInterrupt else "FAILED"
            )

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

    def start(self, settings: TrackingSettings) -> None:
        values = settings.model_dump(mode="json")
        versions = {"fdpo_ds": fdpo_ds.__version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in _PACKAGES}
        if settings.report_to == "mlflow":
            from fdpo_ds.tracking.mlflow_run import MlflowRun

            model, data = _short(values["model_name_or_path"]), _short(*values["dataset_name"])
            name = "{divergence} β={beta:g} lr={learning_rate:g} seed={seed} {0}".format(model, **values)
            tags = {"divergence": values["divergence"], "model": model, "data": data}
            self._mlflow = MlflowRun(settings.run_name or name, tags | {"output_dir": str(self.folder.resolve())})
            stated = {name: value for name, value in values.items() if value not in (None, "auto", [], {})}
            self._mlflow.log_params(stated | {f"version.{package}": number for package, number in versions.items()})
        self._set_aside_unfinished()
        (self.folder / "skipped.jsonl").write_text("")
        self._record = {"format": RECORD_VERSION, "settings": values, "versions": versions, "facts": {}}
        self._record["mlflow_run_id"] = self._mlflow.id if self._mlflow else None

    def add_data(self, role: str, names: list[str], split: str, data: Prepared) -> None:
        account, fingerprint = data.account, data.pairs.fingerprint()
        with (self.folder / "skipped.jsonl").open("a") as lines:
            lines.writelines(
                json.dumps({"split": role, "row": row, "reason": why}) + "\n" for row, why in account.skipped
            )
        facts: dict[str, Any] = {
            "pairs": account.kept,
            "cut": len(account.cut),
            "skipped": len(account.skipped),
            "fingerprint": fingerprint,
        }
        facts |= {"layout": account.layout, "prompt_format": account.prompt_format}
        self.add_facts({f"{role}_{fact}": value for fact, value in facts.items()})
        if self._mlflow:
            self._mlflow.log_data(
                role, f"{_short(*names)}: {_short(split)}", fingerprint, {"dataset": ", ".join(names), "split": split}
            )

    def start_training(self, total_steps: int, facts: dict[str, Any]) -> None:
        self.add_facts({"total_steps": total_steps} | facts)
        self._metrics = self._open.enter_context((self.folder / "metrics.jsonl").open("w", buffering=1))
        self._bar = self._open.enter_context(tqdm(desc="Training", total=total_steps, bar_format=_BAR_FORMAT))

    def write_snapshot(self, role: str, labels: list[str], snapshot: Snapshot) -> None:
        for label in labels:
            self._unsent.append(snapshot_folder(self.folder, role) / f"{label}.parquet")
            snapshot.write(self._unsent[-1])

    def write_most_displaced(self, pairs: list[dict[str, Any]]) -> None:
        with atomically(self.folder / "most_displaced.jsonl") as draft:
            draft.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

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
        if "displacement/train/mean" in metrics:
            self._displacement = {name.removeprefix("displacement/train/"): value for name, value in metrics.items()}
            self._upload()

    def model_card(self, base_model: str, is_adapter: bool) -> str | None:
        return model_card(self._record, base_model, is_adapter) if self._is_writer else None

    def conclude(self) -> None:
        """After the model is saved: the report, and the closing words."""
        if not self._is_writer:
            return
        from fdpo_ds.tracking.report import write_report

        self._bar.close()
        page = write_report([Run.read(self.folder)], self.folder / "report")
        self._unsent += sorted(page.parent.iterdir())
        self._upload()
        if self._displacement:
            log.info(_DISPLACEMENT.format_map(self._displacement))
        log.info("Report: %s\nModel:  %s", page, self.final)

    def _upload(self) -> None:
        if self._mlflow:
            small = [file for name in RECORDS if (file := self.folder / name).is_file()]
            self._unsent = self._mlflow.upload(self.folder, list(dict.fromkeys(self._unsent + small)))

    def add_facts(self, facts: dict[str, Any]) -> None:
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
            for name in RECORDS:
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(aside / name)
            log.info("Starting over. The records of the unfinished run are in %s.", aside)

    def _remove_if_unused(self) -> None:
        if [path.name for path in self.folder.iterdir()] == [".lock"]:
            (self.folder / ".lock").unlink()
            with suppress(OSError):
                self.folder.rmdir()
