"""`fdpo train`."""

import logging
import os
from typing import Any

from fdpo_ds.common import cluster
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.reports.observer import ReportWriter
from fdpo_ds.runs.observer import Observer
from fdpo_ds.runs.settings import DryRunSettings
from fdpo_ds.training import trl_config
from fdpo_ds.training.demo import MODEL, as_demo
from fdpo_ds.training.settings import TrainSettings

log = logging.getLogger(__name__)


def _ranks(settings: DryRunSettings) -> int:
    return settings.world_size if settings.dry_run else int(os.environ.get("WORLD_SIZE", "1"))


def train(settings: TrainSettings) -> None:
    # Here as well as in the run, so that a contradiction shows at once, and the file wins over the demo's defaults.
    file = DeepSpeedFile.read(settings.deepspeed)
    file.check_clipping(settings)
    settings = file.reconcile(settings, _ranks(settings))
    if settings.needs_clipping and not settings.max_grad_norm:
        log.warning("Gradients are not clipped, so one pair far from the reference can destroy this run.")
    if settings.model_name_or_path is None and not settings.dataset_name:
        log.info("No model and no data were given, so this is the demo: %s on a small bundled set of pairs.", MODEL)
        settings = as_demo(settings)
    settings.require("model_name_or_path", "dataset_name")
    if settings.dry_run:
        from fdpo_ds.commands.dry_run import dry_run

        dry_run(settings)
        return
    if settings.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cluster.StopSignal.listen()
    # Only now, so that a mistake in the settings shows before torch has loaded.
    from fdpo_ds.training.train import run_training

    watchers: list[type[Observer]] = [ReportWriter]
    if settings.report_to == "mlflow" and not settings.reference_only and os.environ.get("RANK", "0") == "0":
        from fdpo_ds.runs.mlflow_mirror import Mirror

        watchers.append(Mirror)
    run_training(settings, watchers)


def read_as_trl(values: dict[str, Any], flagged: dict[str, Any], name: str) -> TrainSettings:
    planned = {key: value for key, value in (values | flagged).items() if key in DryRunSettings.model_fields}
    file = DeepSpeedFile.read((values | flagged).get("deepspeed"))
    own = trl_config.from_trl(values, _ranks(DryRunSettings.parse(planned)), file, name)
    settings = TrainSettings.parse(own | flagged, f"With {name}: ")
    if not settings.max_grad_norm and "max_grad_norm" not in flagged:
        settings.refuse_unclipped(f"{name}: max_grad_norm: 0")
    return settings
