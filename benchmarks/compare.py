"""fdpo_ds and tuned TRL side by side, on the same pairs in the same steps. The first step is warm-up.

python benchmarks/compare.py A [--memory_gb 40 --long_every 32] [-- FLAGS FOR launch/train.py]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads

from fdpo_ds import Pairs, tokenize_pairs
from fdpo_ds.data.planning import epoch_batches
from fdpo_ds.data.source import find_source
from fdpo_ds.engine.settings import TrainSettings
from fdpo_ds.model.files import find_model
from fdpo_ds.model.footprint import Footprint
from fdpo_ds.model.loading import outline_model

ROOT = Path(__file__).resolve().parent.parent
ON_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if ON_GPU else "float32"


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--model", help="a real model in place of the workload's random one")
    parser.add_argument("--data", help="a real file of plain pairs in place of the workload's random ones")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--pairs_per_step", type=int, default=64)
    parser.add_argument("--lora_r", type=int, default=16)
    parser.add_argument("--comparisons", type=int, default=1, help="pairs a prompt")
    parser.add_argument("--long_every", type=int, default=0, help="give every Nth pair 2,048-token sequences")
    parser.add_argument("--memory_gb", type=float, help="leave fdpo_ds only this much of the GPU; TRL gets all of it")
    batches = [4, 8, 16, 32] if ON_GPU else [1, 2, 4]
    parser.add_argument("--trl_batches", type=int, nargs="*", default=batches, help="TRL's batch sizes to try")
    parser.add_argument("--models_dir", type=Path, help="keep the random models here, for later runs")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]


def run(command: list[Any], folder: Path) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {
        "FDPO_CACHE": str(folder / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }
    environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)


def run_product(arguments: argparse.Namespace, extra: list[str], model: Path, folder: Path) -> dict[str, float]:
    held = int(torch.cuda.mem_get_info()[0] - arguments.memory_gb * 2**30) if arguments.memory_gb else 0
    ballast = torch.empty(held, dtype=torch.uint8, device="cuda" if ON_GPU else "cpu")
    command = [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        *([] if ON_GPU else ["--num_gpus", 1]),
        ROOT / "launch/train.py",
    ]
    command += ["--deepspeed", ROOT / "ds_configs/zero3.json", "--model_name_or_path", model]
    command += ["--dataset_name", "pairs.jsonl", "--output_dir", "ours", "--lora_r", arguments.lora_r]
    done = run([*command, "--global_batch_size", arguments.pairs_per_step, *extra], folder)
    del ballast
    torch.cuda.empty_cache()
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(re.findall(r"Training .* parameters .*", done.stdout)[0])
    steps = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
    return {
        "pairs_per_second": 1 / np.mean([1 / step["pairs_per_second"] for step in steps[1:]]),
        "reference_pairs_per_second": float(re.findall(r"Reference: scored .* at ([\d.]+)", done.stdout)[0]),
        "peak_memory_gib": steps[-1]["peak_memory_gib"],
        "first_chosen_logp": steps[0]["logps/chosen"],
    }


def run_trl(arguments: argparse.Namespace, batch: int, model: Path, folder: Path) -> dict[str, float] | None:
    job = {"model": str(model), "data": "in_order.jsonl", "folder": "trl", "result": "trl.json", "dtype": DTYPE}
    job |= {"batch": batch, "pairs_per_step": arguments.pairs_per_step, "lora_r": arguments.lora_r}
    done = run([sys.executable, ROOT / "benchmarks/peer_trl.py", json.dumps(job)], folder)
    if done.returncode and "OutOfMemoryError" not in done.stderr:
        sys.exit(done.stdout + done.stderr)
    return None if done.returncode else json.loads((folder / "trl.json").read_text())


def peak_flops() -> float:
    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device="cuda" if ON_GPU else "cpu", dtype=getattr(torch, DTYPE))
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def floor(size: Footprint, pairs: Pairs, trains_all: bool) -> float:
    """Pairs a second if the base matrix products were all there is, with each pair's prompt computed once."""
    tokens, scored = pairs.lengths.sum(1).mean(), pairs.lengths[:, 1:].sum(1).mean()
    products = size.decoder_weights * tokens + size.vocabulary * size.hidden * scored
    return peak_flops() / ((6 if trains_all else 4) * products)


def main(folder: Path) -> None:
    arguments, extra = parse_arguments()
    model = (arguments.models_dir or folder).resolve() / arguments.workload
    if not arguments.model and not (model / "tokenizer.json").exists():
        workloads.write_model(arguments.workload, model)
    files = find_model(arguments.model or str(model))
    count = arguments.steps * arguments.pairs_per_step
    if arguments.data:
        records = [record for *_, record in islice(find_source([arguments.data], "train").rows(), count)]
    else:
        records = workloads.draw_records(arguments.workload, count, arguments.comparisons, arguments.long_every)
    pairs = tokenize_pairs(records, files.load_tokenizer())
    batches = epoch_batches(pairs, arguments.pairs_per_step, TrainSettings().seed, 0, "--group_by_prompt" in extra)
    workloads.write_records(records, folder / "pairs.jsonl")
    workloads.write_records([records[row] for row in pairs.rows[np.concatenate(batches)]], folder / "in_order.jsonl")
    limit = floor(Footprint.of(outline_model(files)), pairs[np.concatenate(batches[1:])], arguments.lora_r == 0)
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU cores"
    print(f"{device}, {DTYPE}, {pairs.lengths.sum(1).mean():.0f} tokens a pair. Floor: {limit:.2f} pairs/s.")

    results = {"fdpo_ds": run_product(arguments, extra, files.base, folder)}
    for batch in arguments.trl_batches:
        if (result := run_trl(arguments, batch, files.base, folder)) is None:
            print(f"TRL runs out of memory at batch {batch}.")
            break
        results[f"TRL, batch {batch}"] = result

    print("\n| | pairs/s | share of floor | reference pairs/s | peak GiB | step 1 logps/chosen |\n" + "|---" * 6 + "|")
    for name, result in results.items():
        speed, reference, memory, logp = result.values()
        print(f"| {name} | {speed:.2f} | {speed / limit:.0%} | {reference:.2f} | {memory:.1f} | {logp:.3f} |")
    ours, *peers = results.values()
    for key in ("pairs_per_second", "reference_pairs_per_second") if peers else ():
        print(f"{key}: {ours[key] / max(peer[key] for peer in peers):.2f}× TRL's best")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
