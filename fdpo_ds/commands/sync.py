"""`fdpo sync`: send MLflow whatever it is missing from runs that have ended."""

import logging

from fdpo_ds.common.errors import UserError
from fdpo_ds.runs.folder import RunFolder
from fdpo_ds.runs.mlflow_mirror import Mirror
from fdpo_ds.runs.mlflow_store import failure
from fdpo_ds.runs.settings import SyncSettings

log = logging.getLogger(__name__)


def sync(settings: SyncSettings) -> None:
    for folder in map(RunFolder, settings.runs):
        record = folder.read_record()
        mirror = Mirror(folder, record)
        folder.write_record(record)
        try:
            mirror.push("FINISHED" if folder.is_finished else "FAILED" if record.failure else "KILLED")
        except Exception as error:
            raise UserError(failure(f"take {folder.path}", error, "Check MLFLOW_TRACKING_URI.")) from None
        log.info("MLflow has all of %s.", folder.path)
