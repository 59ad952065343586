"""What a training step costs with each loss, against the sigmoid.

python benchmarks/losses.py small [--pairs_per_step 8] [--rounds 5] [--losses ipo aot]
python benchmarks/losses.py B --count

It times steps on this machine's device. With --count it counts them on the pretend GPU, as count.py does. Those times
are a model's, and have no noise.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import checkout  # noqa: F401

if "--count" in sys.argv:
    # It installs the pretend GPU, which must come before torch.
    import count

import numpy as np
import torch

from fdpo_ds import PairLogps, PreferenceEngine
from fdpo_ds.common import libraries
from fdpo_ds.doctor.workloads import WORKLOADS
from fdpo_ds.engine.world import World
from fdpo_ds.model.settings import LoraSettings
from fdpo_ds.objective.loss import Objective
from fdpo_ds.objective.pair_losses import BUILT_IN
from fdpo_ds.objective.settings import ObjectiveSettings


def own_loss(pairs: PairLogps) -> torch.Tensor:
    return torch.nn.functional.softplus(pairs.columns["margin"] - pairs.beta * pairs.link_gap)


CASES: dict[str, dict[str, Any]] = {name: {"loss_type": name} for name in BUILT_IN} | {
    "squaredpo": {"divergence": "squaredpo"},
    "own": {"loss_type": own_loss},
    "margin_column": {"loss_type": "sigmoid", "margin_column": "margin"},
    "ld_alpha": {"loss_type": "sigmoid", "ld_alpha": 0.5},
    "use_weighting": {"loss_type": "sigmoid", "use_weighting": True},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--losses", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pairs_per_step", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5, help="each loss's fastest step counts")
    parser.add_argument("--count", action="store_true")
    return parser.parse_args()


def steps_by_loss(arguments: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """One engine takes them all, on the same pairs, so that only the loss differs."""
    world, workload = World.join(), WORKLOADS[arguments.workload]
    pairs = workload.pairs(arguments.pairs_per_step)
    pairs = replace(pairs, columns={"margin": np.ones(len(pairs), np.float32)})
    # The budget is fitted to the case that needs the most memory.
    model = workload.model(world.device, world.dtype("auto"), LoraSettings.parse({}))
    engine = PreferenceEngine(model, **CASES["use_weighting"])
    reference = engine.score_with_shared(pairs)
    # The first steps make the optimizer's state, and DeepSpeed's.
    for _ in range(2):
        engine.train_step(pairs, *reference)

    def step(objective: Objective) -> None:
        engine.objective = objective
        engine.train_step(pairs, *reference)

    names = dict.fromkeys(["sigmoid", *arguments.losses])
    return {name: partial(step, Objective(ObjectiveSettings.parse(CASES[name]))) for name in names}


def measure(arguments: argparse.Namespace) -> None:
    steps = steps_by_loss(arguments)
    seconds = dict.fromkeys(steps, np.inf)
    # In turns, so that a slow spell of the machine falls on all losses alike.
    for _ in range(arguments.rounds):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    print(f"{'':14} {'measured ms':>12} {'to sigmoid':>11}")
    for name, own in seconds.items():
        print(f"{name:14} {1e3 * own:12.1f} {own / seconds['sigmoid'] - 1:+11.2%}")


def count_steps(arguments: argparse.Namespace) -> None:
    count.skip_checks()
    with count.GpuCounter() as counter:
        steps, seconds = steps_by_loss(arguments), {}
        print(f"{'':14} {'modelled ms':>12} {'to sigmoid':>11} {'launches':>9} {'host syncs':>11}")
        for name, step in steps.items():
            counter.reset()
            step()
            seconds[name], launches, syncs = counter.total.seconds, counter.total.launches, counter.syncs.total()
            change = seconds[name] / seconds["sigmoid"] - 1
            print(f"{name:14} {1e3 * seconds[name]:12.1f} {change:+11.2%} {launches:9,} {syncs:11}", flush=True)


if __name__ == "__main__":
    libraries.quieten()
    arguments = parse_arguments()
    count_steps(arguments) if arguments.count else measure(arguments)
    torch.distributed.destroy_process_group()
