"""What is evaluated: a model, and where it is a run's, which run and which epoch."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fdpo_ds.errors import UserError
from fdpo_ds.model.files import ModelFiles, find_model
from fdpo_ds.model.provenance import is_in_run
from fdpo_ds.model.settings import LoadingSettings, ScoringSettings
from fdpo_ds.tracking.runs import read_record, run_folders


@dataclass(frozen=True)
class Subject:
    name: str
    location: str
    """A folder or a hub name."""
    trust_remote_code: bool = False
    run: Path | None = None
    step: int | None = None
    record: dict[str, Any] = field(default_factory=dict, compare=False)
    like: "Subject | None" = field(default=None, compare=False)
    """For a reference, its policy: it reads that model's tokens, and is quantized if that is."""

    @property
    def epoch(self) -> float | None:
        return None if self.step is None else self.step / self.record["facts"]["steps_per_epoch"]

    @property
    def run_settings(self) -> dict[str, Any]:
        return self.record.get("settings", {})

    @property
    def scoring_settings(self) -> dict[str, Any]:
        """How its run had the model computed. The dtype follows the machine that evaluates."""
        names = ScoringSettings.model_fields.keys() - {"dtype"}
        return {name: value for name, value in (self.like or self).run_settings.items() if name in names}

    @property
    def has_own_template(self) -> bool:
        return bool((self.like or self).run_settings.get("chat_template_path"))

    @cached_property
    def files(self) -> ModelFiles:
        is_quantized = (self.like or self).run_settings.get("load_in_4bit", False)
        loading = LoadingSettings(trust_remote_code=self.trust_remote_code, load_in_4bit=is_quantized)
        return find_model(self.location, loading)

    @cached_property
    def tokenizer(self) -> Any:
        return self.like.tokenizer if self.like else self.files.load_tokenizer()

    def as_trained(self, name: str) -> str:
        """A path in the run's settings counts from the folder that the run was started in."""
        path = Path(self.record.get("working_dir", "."), name)
        return str(path) if path.exists() else name


def find_subjects(names: list[str], epochs: list[str], trust_remote_code: bool) -> list[Subject]:
    subjects = []
    for name in names:
        path = Path(name).expanduser()
        if runs := run_folders(path):
            subjects += [one for run in runs for one in _of_run(run, epochs, trust_remote_code)]
        elif is_in_run(path):
            subjects += _of_run(path.resolve().parent, [path.resolve().name.removeprefix("epoch-")], trust_remote_code)
        elif not (path / "report.html").exists():  # A pattern such as runs/* also matches a report.
            subjects.append(Subject(name, name, trust_remote_code))
    if not subjects:
        raise UserError(f"There is no model in {', '.join(names)}.")
    return list(dict.fromkeys(subjects))


def _of_run(run: Path, epochs: list[str], trust_remote_code: bool) -> list[Subject]:
    record = read_record(run)
    facts = record["facts"]
    saved = {
        int(found[1]): int(found[1]) * facts["steps_per_epoch"]
        for path in run.iterdir()
        if (found := re.fullmatch(r"epoch-(\d+)", path.name))
    }
    steps = {str(epoch): saved[epoch] for epoch in sorted(saved)}
    steps |= {"final": facts["total_steps"]} if (run / "final").exists() else {}
    wanted = [*steps, *(epoch for epoch in epochs if epoch != "all")] if "all" in epochs else epochs
    if missing := [epoch for epoch in wanted if epoch not in steps] or ["saved"] * (not steps):
        what = f"model for epoch {missing[0]}" if missing[0].isdecimal() else f"{missing[0]} model"
        way_out = f"--epochs can be {', '.join(steps)}." if steps else "Let it train for an epoch first."
        raise UserError(f"{run} has no {what}. {way_out}")
    # The final model is often the last epoch's too, and then has one name however it was asked for.
    folders = {step: epoch if epoch == "final" else f"epoch-{epoch}" for epoch, step in reversed(steps.items())}
    return [
        Subject(f"{run.name}/{folders[step]}", str(run / folders[step]), trust_remote_code, run, step, record)
        for step in sorted({steps[epoch] for epoch in wanted})
    ]
