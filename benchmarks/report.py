"""Time and size of `fdpo report` on made-up runs of the paper's size: python benchmarks/report.py [--runs 30]"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import numpy as np

from fdpo_ds.reports.figures import CURVES
from fdpo_ds.runs.displacement import Snapshot
from fdpo_ds.runs.folder import RunFolder


def write_run(folder: Path, number: int, pairs: int) -> None:
    rng, steps = np.random.default_rng(number), pairs // 64
    ches, chosen = rng.normal(size=pairs), np.zeros(pairs)
    for epoch in range(1, 5):
        chosen = chosen - (1 + number % 3) * rng.gamma(1, 1, pairs) + 1 - ches / 4
        columns = {"row": np.arange(pairs), "chosen_logratio": chosen.astype(np.float32), "ches_normalized": ches}
        columns |= {f"other{index}": rng.random(pairs, np.float32) for index in range(7)}
        Snapshot(epoch * steps, epoch, columns).write(RunFolder(folder).snapshots("train") / f"epoch-{epoch}.parquet")
    record = json.loads((Path(__file__).parent.parent / "tests/released/v1/finished/run.json").read_text())
    own = {"divergence": ("squaredpo", "chipo", "dpo")[number % 3], "seed": number // 3}
    record["settings"] |= own
    record["identity"] |= own
    record["facts"] |= {"total_steps": 4 * steps, "steps_per_epoch": steps, "train_pairs": pairs}
    (folder / "run.json").write_text(json.dumps(record))
    names = [*CURVES, *(f"other{index}" for index in range(14))]
    lines = [{"step": step} | dict(zip(names, rng.random(len(names)), strict=True)) for step in range(1, 4 * steps + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=93_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--output_dir", type=Path, default=folder / "report")
    arguments = parser.parse_args()
    for number in range(arguments.runs):
        write_run(folder / f"run{number}", number, arguments.pairs)
    started = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("fdpo"), "report", folder, "--output_dir", arguments.output_dir], check=True
    )
    print(
        f"{time.perf_counter() - started:.1f} s, {(arguments.output_dir / 'report.html').stat().st_size / 1e6:.2f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
