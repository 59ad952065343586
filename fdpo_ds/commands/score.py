"""`fdpo score`: the reference pass alone."""

import logging

from fdpo_ds.commands.settings import ScoreSettings
from fdpo_ds.common.stopping import StopSignal
from fdpo_ds.common.storage import atomically

log = logging.getLogger(__name__)


def score(settings: ScoreSettings) -> None:
    StopSignal.listen()
    # Only now, so that a signal during these slow imports stops the job cleanly.
    import pyarrow as pa
    import pyarrow.parquet as pq

    from fdpo_ds.data.prepare import load_usable_pairs
    from fdpo_ds.engine.checks import check_deepspeed_file
    from fdpo_ds.engine.ds_config import DeepSpeedFile
    from fdpo_ds.engine.settings import EngineSettings
    from fdpo_ds.engine.world import World
    from fdpo_ds.model.files import find_model
    from fdpo_ds.training.reference import ScoringPass

    world = World.join()
    file = DeepSpeedFile.read(settings.deepspeed)
    settings = file.reconcile(settings, world.size)
    file = file.for_scoring(offload=False)
    check_deepspeed_file(file)
    files = find_model(settings.model_name_or_path or "", settings)
    data = load_usable_pairs(settings, settings.dataset_train_split, files.load_tokenizer())
    log.info("Data: %s.", data.counts.describe())
    scoring = ScoringPass(files, {"all": data.pairs}, file, settings.only(EngineSettings), settings.cache_dir)
    scored = scoring.run()["all"]
    if world.rank == 0:
        with atomically(settings.output) as staged:
            pq.write_table(pa.table(scored.columns(), metadata={"fdpo_ds.format": "scores/1"}), staged)
    log.info("Wrote %s.", settings.output)
