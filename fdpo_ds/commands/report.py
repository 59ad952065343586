"""`fdpo report`: one page about one run or several."""

import logging
import tempfile
from pathlib import Path

from fdpo_ds.common.errors import UserError
from fdpo_ds.reports import comparison
from fdpo_ds.reports.report import find_runs, write_report
from fdpo_ds.reports.settings import ReportSettings
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.results import RESULTS_FILE, results_in

log = logging.getLogger(__name__)


def report(settings: ReportSettings) -> None:
    evaluated = [name for name in settings.runs if Path(name, RESULTS_FILE).exists() and not RunFolder.find(Path(name))]
    others = [result for name in evaluated for result in results_in(Path(name))]
    if evaluated == settings.runs:
        raise UserError(f"{evaluated[0]} is an evaluation's output. Give at least one run's folder too.")
    with tempfile.TemporaryDirectory() as downloads:
        runs = find_runs([name for name in settings.runs if name not in evaluated], Path(downloads))
    is_one_folder = len(settings.runs) == 1 and Path(settings.runs[0]).is_dir()
    folder = settings.output_dir or Path(settings.runs[0] if is_one_folder else ".") / "report"
    for caution in comparison.cautions(runs):
        log.warning(caution)
    try:
        log.info("Wrote %s, with its figures beside it.", write_report(runs, folder, others))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from None
