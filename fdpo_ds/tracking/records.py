"""What a run writes into its folder, and its progress bar. Only the first rank writes."""

import json
import logging
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TextIO

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from fdpo_ds.cluster import Stopped
from fdpo_ds.data.prepare import Prepared
from fdpo_ds.errors import UserError, first_line
from fdpo_ds.storage import atomically
from fdpo_ds.tracking import folder as output_folder
from fdpo_ds.tracking import health
from fdpo_ds.tracking.displacement import Snapshot, snapshot_folder
from fdpo_ds.tracking.model_card import model_card
from fdpo_ds.tracking.record_schema import StepLine
from fdpo_ds.tracking.runs import RECORD_VERSION, Run, read_lines, read_record, write_record
from fdpo_ds.tracking.settings import TrackingSettings
from fdpo_ds.tracking.step_logratios import StepLogratios
from fdpo_ds.version import __version__

log = logging.getLogger(__name__)

_PACKAGES = ("torch", "deepspeed", "transformers", "peft", "datasets")
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"
_DISPLACEMENT = (
    "Displacement: {share_below_0:.0%} of the training winners ended below the reference. "
    "Over {winners}, the log-ratio has mean {mean:+.2f}, median {median:+.2f} and minimum {min:+.2f} nats."
)
_STEPS_BETWEEN_WARNINGS = 100


class RunRecords:
    def __init__(self, folder: Path, is_writer: bool) -> None:
        self.folder, self._is_writer = folder, is_writer
        self.last_step = 0
        self._open = ExitStack()
        self._record: dict[str, Any] = {}
        self._metrics: TextIO | None = None
        self._status = "FAILED"
        self._next_warning = 0
        self._verdict: str | None = None
        self.step_logratios = StepLogratios(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        statuses: dict[Any, str] = {None: "FINISHED", Stopped: "SCHEDULED", KeyboardInterrupt: "KILLED"}
        self._status = statuses.get(error_type, "FAILED")
        self._open.close()
        if error_type is None:
            log.info("Model:  %s", self.folder / "final")
            if self._verdict:
                log.warning("Warning: this run %s", self._verdict)

    def claim(self) -> None:
        """Takes the folder for this process, unless a run has finished in it or is using it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._open.enter_context(FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Choose another --output_dir.") from None
        except (OSError, NotImplementedError) as error:
            raise UserError(f"Cannot make and lock {self.folder}: {error}. Choose another --output_dir.") from None
        self._open.callback(self._remove_if_unused)
        output_folder.check_usable(self.folder)

    def start(self, settings: TrackingSettings, identity: dict[str, Any], data: dict[str, Any]) -> None:
        """Continues the folder's run if it has the same `identity`. `data` is what else run.json says of the data."""
        continues = (self.folder / "run.json").exists() and not output_folder.differences(self.folder, identity)
        if continues:
            earlier = read_record(self.folder)
        else:
            earlier = {"format": RECORD_VERSION, "identity": identity, "facts": {}, "mlflow_run_id": None}
            earlier["given"] = sorted(settings.given())
        versions = {"fdpo_ds": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in _PACKAGES}
        self._record = earlier | {"settings": settings.model_dump(mode="json"), "versions": versions}
        self._record |= data | {"working_dir": str(Path.cwd()), "failure": None}
        if settings.report_to == "mlflow":
            from fdpo_ds.tracking.mlflow_mirror import Mirror
            from fdpo_ds.tracking.mlflow_store import ensure_run

            self._record["mlflow_run_id"] = ensure_run(self._record, self.folder)
        # Only now, so that a refusal has changed nothing.
        output_folder.remove_drafts(self.folder)
        if not continues:
            output_folder.set_aside(self.folder)
        write_record(self.folder, self._record)
        if settings.report_to == "mlflow":
            mirror = Mirror(self.folder)
            mirror.follow()
            self._open.callback(lambda: mirror.finish(self._status))

    @property
    def facts(self) -> dict[str, Any]:
        """Until training starts, those of the run that is continued."""
        return self._record["facts"]

    def start_training(self, data: dict[str, Prepared], facts: dict[str, Any], step: int) -> None:
        """Facts are what the run found or chose. They include what became of settings left at auto."""
        skipped = []
        for role, prepared in data.items():
            account = prepared.account
            skipped += [{"split": role, "row": row, "reason": reason} for row, reason in account.skipped]
            own = {"pairs": account.kept, "cut": len(account.cut), "skipped": len(account.skipped)}
            kind = {
                "layout": account.layout,
                "prompt_format": account.prompt_format,
                "fingerprint": prepared.pairs.fingerprint(),
            }
            facts = facts | {f"{role}_{name}": value for name, value in (own | kind).items()}
        self.write_lines("skipped.jsonl", skipped)
        self._record["facts"] = facts
        write_record(self.folder, self._record)
        self.last_step = output_folder.rewind(self.folder, step, facts["steps_per_epoch"])
        self._metrics = self._open.enter_context((self.folder / "metrics.jsonl").open("a", buffering=1))
        bar = tqdm(
            desc="Training", total=facts["total_steps"], initial=max(self.last_step, step - 1), bar_format=_BAR_FORMAT
        )
        self._bar = self._open.enter_context(bar)

    @contextmanager
    def dispensable(self, what: str) -> Iterator[None]:
        """No side record is worth the model, so a failure in here is only a warning."""
        try:
            yield
        except Exception as error:
            self._bar.write(f"The run goes on without {what}: {first_line(error)}")

    def write_snapshot(self, role: str, labels: list[str], snapshot: Snapshot) -> None:
        for label in labels:
            snapshot.write(snapshot_folder(self.folder, role) / f"{label}.parquet")

    def chosen_by_epoch(self, role: str, latest: Snapshot) -> list[np.ndarray]:
        chosen = []
        for epoch in range(1, int(latest.epoch)):
            snapshot = Snapshot.read(file := snapshot_folder(self.folder, role) / f"epoch-{epoch}.parquet")
            if not np.array_equal(snapshot.columns["row"], latest.columns["row"]):
                raise UserError(f"{file} holds other rows.")
            chosen.append(snapshot.chosen)
        return [*chosen, latest.chosen]

    def write_lines(self, name: str, lines: list[dict[str, Any]]) -> None:
        with atomically(self.folder / name) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        if self._metrics is None:
            return
        # JSON has no NaN or infinity.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._metrics.write(json.dumps({"step": step} | line) + "\n")
        self.last_step = step
        shutil.rmtree(output_folder.scoring_folder(self.folder, step), ignore_errors=True)
        self._bar.set_postfix_str(
            f"{metrics['pairs_per_second']:.1f} pairs/s, loss {metrics['loss']:#.4g}", refresh=False
        )
        self._bar.update()
        if line["grad_norm"] is None:
            self._bar.write(f"Step {step}: the gradient is not finite, and was not applied.")
        elif step >= self._next_warning and (symptom := health.symptom(line)):
            self._bar.write(f"Step {step}: the run may be collapsing: {symptom}. {health.ADVICE}")
            self._next_warning = step + _STEPS_BETWEEN_WARNINGS
        if "eval_loss" in metrics:
            self._bar.write(
                f"Step {step}: validation loss {metrics['eval_loss']:#.4g}, accuracy "
                f"{metrics['eval_rewards/accuracies']:.0%}, winners displaced {metrics['eval_displacement/share']:.0%}."
            )

    def log_pairs(self, step: int, rows: np.ndarray, logratios: np.ndarray) -> None:
        if self._is_writer:
            self.step_logratios.add(step, math.ceil(step / self.facts["steps_per_epoch"]), rows, logratios)

    def flush(self) -> None:
        """Before a checkpoint, so that a node's crash cannot leave the records behind it."""
        if self._metrics is not None:
            os.fsync(self._metrics.fileno())
            with self.dispensable("the latest steps' log-ratios"):
                self.step_logratios.flush()

    def model_card(self, base_model: str, is_adapter: bool) -> str | None:
        return model_card(self._record, base_model, is_adapter, self._verdict) if self._is_writer else None

    def conclude(self, failure: str | None = None) -> None:
        """Sums the run up, and writes its report. `failure` is why it cannot go on."""
        from fdpo_ds.tracking.report import write_report

        self.flush()
        self._bar.close()
        if failure:
            write_record(self.folder, self._record | {"failure": failure})
        try:
            steps = read_lines(self.folder / "metrics.jsonl", StepLine)
            self._verdict = health.verdict(steps)
            self._describe_displacement(steps[-1])
            log.info("Report: %s", write_report([Run.read(self.folder)], self.folder / "report"))
        except Exception as error:  # A figure or a side record is no reason to lose the model, which is saved next.
            problem = first_line(error).rstrip(".")
            log.warning("The report failed: %s. `fdpo report %s` tries again.", problem, self.folder)

    def _describe_displacement(self, metrics: dict[str, float | None]) -> None:
        values = {
            name: metrics.get(f"displacement/train/{name}") for name in ("share_below_0", "mean", "median", "min")
        }
        if None not in values.values():
            sample = self._record["identity"]["track_pairs"]
            winners = f"the sample of {sample:,} that this is measured on" if sample else "all winners"
            log.info(_DISPLACEMENT.format(winners=winners, **values))

    def _remove_if_unused(self) -> None:
        if [path.name for path in self.folder.iterdir()] == [".lock"]:
            (self.folder / ".lock").unlink()
            with suppress(OSError):
                self.folder.rmdir()
