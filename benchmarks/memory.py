"""The dry run's memory estimate beside the measured peak of two steps, on this machine's device.

python benchmarks/memory.py small [--lora_r 0] [--pairs_per_step 4]
"""

import argparse
import tempfile
from pathlib import Path

import checkout  # noqa: F401
import psutil
import torch

from fdpo_ds.doctor import workloads
from fdpo_ds.engine.engine import start_engine
from fdpo_ds.engine.placement import Setup
from fdpo_ds.engine.plan import AssumedHardware
from fdpo_ds.engine.world import World
from fdpo_ds.training.estimate import estimate_memory
from fdpo_ds.training.job import prepare_job
from fdpo_ds.training.settings import TrainSettings


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--lora_r", type=int, default=16)
    parser.add_argument("--pairs_per_step", type=int, default=64)
    arguments = parser.parse_args()
    model, data = folder / "model", folder / "pairs.jsonl"
    workloads.write_model(arguments.workload, model)
    workloads.write_records(workloads.draw_records(arguments.workload, arguments.pairs_per_step), data)
    files = {"model_name_or_path": str(model), "dataset_name": str(data), "cache_dir": folder / "cache"}
    settings = TrainSettings.parse(files | {"lora_r": arguments.lora_r, "global_batch_size": arguments.pairs_per_step})
    world, job = World.join(), prepare_job(settings, ranks=1)
    pairs = job.splits["train"]
    estimate = estimate_memory(job, AssumedHardware(1, world.free_memory(), world.device.type))

    # On a CPU the peak is the whole process's, so what Python and the libraries take is left out.
    idle = psutil.Process().memory_info().rss if world.device.type == "cpu" else 0
    engine = start_engine(job.policy, Setup(world, job.file, settings, job.plan(world), total_steps=2), settings)
    reference = engine.score(pairs)
    for _ in range(2):
        engine.train_step(pairs, reference)
    print(f"Estimated {estimate.total / 2**30:.2f} GiB, measured {(world.peak_memory() - idle) / 2**30:.2f} GiB.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
