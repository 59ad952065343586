"""`fdpo study`: the reference pass, the runs, the evaluations, the report. What is done is not done again."""

import json
import logging
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from tqdm import tqdm

from fdpo_ds.commands.evaluate import evaluate
from fdpo_ds.common.errors import UserError
from fdpo_ds.common.storage import atomically, hash_values, read_stored
from fdpo_ds.evaluation.evaluate import check_ahead
from fdpo_ds.reports import comparison
from fdpo_ds.reports.report import write_report
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.run import Run
from fdpo_ds.study import slurm
from fdpo_ds.study.plan import Plan, Task, make_plan
from fdpo_ds.study.settings import StudySettings

log = logging.getLogger(__name__)

STUDY_VERSION = 1


class _Record(BaseModel):
    mlflow_run_id: str | None


def study(settings: StudySettings) -> None:
    plan = make_plan(settings)
    if RunFolder(plan.folder).exists:
        raise UserError(f"{plan.folder} is a single run's folder. Choose another --output_dir.")
    _check_unchanged(plan)
    tasks = [task for task in plan.tasks if not task.run.is_finished]
    log.info("%d runs in %s, of which %d are still to train.", len(plan.tasks), plan.folder, len(tasks))
    for evaluation in plan.evaluations:
        check_ahead(evaluation, max(task.settings.num_train_epochs for task in plan.tasks))
    if settings.dry_run:
        print("\n".join(f"{task.folder.name}{' (finished)' * task.run.is_finished}" for task in plan.tasks))
        return

    parent = _mlflow_parent(plan)
    own = [task.settings.model_dump(mode="json", exclude_unset=True) | {"mlflow_parent_run": parent} for task in tasks]
    closing = settings.model_dump(mode="json", exclude_unset=True, exclude={"study", "slurm", "sbatch_options"})
    closing["output_dir"] = str(plan.folder)
    # By content, so that jobs in the queue keep their settings if the study is changed and submitted again.
    folder = plan.folder / "configs" / hash_values(own, closing, plan.whole_file)[:8]
    configs = [_write_config(folder / f"{number}.yaml", values) for number, values in enumerate(own)]
    by_reference = {task.reference_key: config for task, config in zip(tasks, configs, strict=True)}
    scored = {task.reference_key for task in plan.tasks if task.run.has_begun}
    references = [config for key, config in by_reference.items() if key not in scored]
    if settings.slurm:
        last = [_write_config(folder / "study.yaml", plan.whole_file), _write_config(folder / "flags.yaml", closing)]
        slurm.submit(references, configs, [last[0], "--config", last[1]], plan.folder / "logs", settings)
        return

    if tasks:
        _train(tasks, references, configs, settings.parallel)
        # A file may have been edited between one run's start and the next one's.
        _check_unchanged(plan)
    try:
        for evaluation in plan.evaluations:
            evaluate(evaluation)
    except UserError:
        # The days of training are worth a report, whatever the judge did.
        _report(plan, parent)
        raise
    _report(plan, parent)


def _check_unchanged(plan: Plan) -> None:
    # Or each run would announce its objective and its data.
    logging.disable(logging.INFO)
    try:
        for task in tqdm(plan.tasks, desc="Checking the runs' data and models", unit=" runs", leave=False):
            task.check_unchanged()
    finally:
        logging.disable(logging.NOTSET)


def _train(tasks: list[Task], references: list[Path], configs: list[Path], parallel: int) -> None:
    from fdpo_ds.study import local

    for config in references:
        local.score_reference(config)
    if failures := local.train_all(tasks, configs, parallel):
        name, reason = next(iter(failures.items()))
        raise UserError(
            f"{len(failures)} of {len(tasks)} runs failed, such as {name}: {reason} The same command tries them "
            f"again. `fdpo report {tasks[0].folder.parent}` shows what there is."
        )


def _write_config(file: Path, values: dict[str, Any]) -> Path:
    with atomically(file) as draft:
        draft.write_text(yaml.safe_dump(values))
    return file


def _mlflow_parent(plan: Plan) -> str | None:
    if all(task.settings.report_to == "none" for task in plan.tasks):
        return None
    from fdpo_ds.runs.mlflow_store import ensure_parent

    file = plan.folder / "study.json"
    way_out = "Restore it, or delete it: the runs are kept, and get a new parent in MLflow."
    earlier = read_stored(file, _Record, way_out, STUDY_VERSION).mlflow_run_id if file.exists() else None
    parent = ensure_parent(earlier, plan.folder)
    with atomically(file) as draft:
        draft.write_text(json.dumps({"format": STUDY_VERSION, "mlflow_run_id": parent}) + "\n")
    return parent


def _report(plan: Plan, parent: str | None) -> None:
    runs = [Run.read(task.folder) for task in plan.tasks]
    groups = comparison.group_runs(runs)
    for table in (comparison.displacement_table(groups), comparison.monotone_table(groups)):
        print(f"\n{table.as_text()}" * bool(table.rows))
    for caution in comparison.cautions(runs):
        log.warning(caution)
    page = write_report(runs, plan.folder / "report")
    if parent:
        from fdpo_ds.runs.mlflow_store import finish_parent

        finish_parent(parent, [task.run for task in plan.tasks], page.parent)
    log.info("\nReport: %s", page)
