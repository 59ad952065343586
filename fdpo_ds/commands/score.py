"""`fdpo score`: the reference pass alone."""

import logging

import pyarrow as pa
import pyarrow.parquet as pq

from fdpo_ds.commands.settings import ScoreSettings
from fdpo_ds.common.cluster import StopSignal
from fdpo_ds.common.storage import atomically
from fdpo_ds.data.prepare import load_usable_pairs
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.settings import EngineSettings
from fdpo_ds.engine.world import World
from fdpo_ds.model.files import find_model
from fdpo_ds.training.reference import reference_pass

log = logging.getLogger(__name__)


def score(settings: ScoreSettings) -> None:
    StopSignal.listen()
    world = World.join()
    file = DeepSpeedFile.read(settings.deepspeed)
    settings = file.reconcile(settings, world.size)
    files = find_model(settings.model_name_or_path or "", settings)
    data = load_usable_pairs(settings, settings.dataset_train_split, files.load_tokenizer())
    log.info("Data: %s.", data.counts.describe())
    engine_settings = settings.only(EngineSettings)
    file = file.for_scoring(offload=False)
    scored = reference_pass(files, {"all": data.pairs}, file, engine_settings, settings.cache_dir)["all"]
    if world.rank == 0:
        with atomically(settings.output) as draft:
            pq.write_table(pa.table(scored.columns(), metadata={"fdpo_ds.format": "scores/1"}), draft)
    log.info("Wrote %s.", settings.output)
