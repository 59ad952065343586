"""The dry run's memory estimate beside the measured peak of two steps, on this machine's device.

python benchmarks/memory.py small [--lora_r 0] [--pairs_per_step 4]
"""

import argparse
import tempfile
from pathlib import Path

import checkout  # noqa: F401
import psutil
import torch

from fdpo_ds import tokenize_pairs
from fdpo_ds.doctor import workloads
from fdpo_ds.engine.ds_config import DeepSpeedFile
from fdpo_ds.engine.startup import start_engine
from fdpo_ds.engine.world import World
from fdpo_ds.model.files import find_model
from fdpo_ds.model.loading import meta_model
from fdpo_ds.training.estimate import Hardware, estimate_memory
from fdpo_ds.training.settings import TrainSettings


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--lora_r", type=int, default=16)
    parser.add_argument("--pairs_per_step", type=int, default=64)
    arguments = parser.parse_args()
    settings = TrainSettings(lora_r=arguments.lora_r, global_batch_size=arguments.pairs_per_step)
    workloads.write_model(arguments.workload, folder)
    world, files, file = World.join(), find_model(str(folder)), DeepSpeedFile.read(None)
    pairs = tokenize_pairs(workloads.draw_records(arguments.workload, arguments.pairs_per_step), files.load_tokenizer())
    hardware = Hardware(1, world.free_memory(), world.device.type)
    estimate = estimate_memory(meta_model(files, settings), pairs, settings, file, hardware)

    # On a CPU the peak is the whole process's, so what Python and the libraries take is left out.
    idle = psutil.Process().memory_info().rss if world.device.type == "cpu" else 0
    engine = start_engine(files, file, settings, settings, total_steps=2)
    reference = engine.score(pairs)
    for _ in range(2):
        engine.train_step(pairs, reference)
    print(f"Estimated {estimate.total / 2**30:.2f} GiB, measured {(world.peak_memory() - idle) / 2**30:.2f} GiB.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
