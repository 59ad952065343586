from pathlib import Path
from typing import Annotated

from fdpo_ds.common.schema import POSITIONAL, Settings


class ReportSettings(Settings):
    """Write a self-contained HTML page about one run or several, with its figures as PNG and PDF."""

    runs: Annotated[list[str], POSITIONAL]
    """Run folders, folders of runs, MLflow run ids or experiments, and output folders of `fdpo eval`."""
    output_dir: Path | None = None
    """Where to write. Default: report/ inside the folder, if one is given, else ./report."""
