"""`fdpo study`: train a grid of runs, evaluate them and write one report."""

from fdpo_ds.reports.comparison import Table
from fdpo_ds.study.plan import make_plan
from fdpo_ds.study.settings import StudySettings
from fdpo_ds.study.steps import check_study, run_study


def study(settings: StudySettings) -> None:
    plan = make_plan(settings)
    check_study(plan)
    if settings.dry_run:
        for task in plan.tasks:
            print(task.folder.name + (" (finished)" if task.run.is_finished else ""))
    else:
        run_study(plan, settings, _show)


def _show(table: Table) -> None:
    print(f"\n{table.caption}".rstrip(), table.as_text(), sep="\n")
