"""A study as Slurm jobs: the reference passes, an array of the runs, then the evaluations and the report."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from fdpo_ds.errors import UserError
from fdpo_ds.shipped import SLURM_SCRIPT

log = logging.getLogger(__name__)


def submit(references: list[Path], configs: list[Path], closing_config: Path, study: Path, options: str) -> None:
    """`configs` are named 0.yaml, 1.yaml and so on."""
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a login node, or leave out --slurm.")
    logs = closing_config.parents[2] / "logs"
    logs.mkdir(exist_ok=True)
    jobs: list[str] = []

    def sbatch(name: str, after: list[str], *words: object) -> str:
        dependency = [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"] * bool(after)
        own = [f"--job-name=fdpo-{name}", f"--output={str(logs).replace('%', '%%')}/{name}-%j.log", *dependency]
        # The jobs run the installation that submits them.
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = ["sbatch", "--parsable", *own, *shlex.split(options), *map(str, words)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            if jobs:
                subprocess.run(["scancel", *jobs])
            raise UserError(f"sbatch refused the {name} job: {' '.join(done.stderr.split())} Check --sbatch_options.")
        jobs.append(done.stdout.strip().partition(";")[0])
        log.info("Submitted the %s job as %s.", name, jobs[-1])
        return jobs[-1]

    after = [sbatch("reference", [], SLURM_SCRIPT, "--config", config, "--reference_only") for config in references]
    if configs:
        array = f"--array=0-{len(configs) - 1}"
        after = [sbatch("train", after, array, SLURM_SCRIPT, "--config", configs[0].with_name("%a.yaml"))]
    closing = shlex.join([sys.executable, "-m", "fdpo_ds", "study", str(study), "--config", str(closing_config)])
    sbatch("report", after, "--nodes=1", f"--wrap=exec {closing}")
    log.info("Their output goes to %s. If one ends early, the same command submits what is left.", logs)
