"""Everything that the theory says about a generator, as a dictionary that can be written as JSON."""

import math
from dataclasses import asdict
from typing import Any

from fdpo_ds.objective.divergences import generator_formula
from fdpo_ds.objective.theory import Generator

VERDICTS = {
    "dpo_inducing": "DPO-inducing",
    "displacement_resistant": "Displacement-resistant",
    "convex": "Convex",
    "monotone_score": "Monotone link",
}
"""Each verdict's key in the JSON, and its title when printed."""


def analyze_generator(generator: str, alpha: float = 0.5) -> dict[str, Any]:
    """What `fdpo divergence --json` prints, for a built-in's name or a formula in t."""
    f = Generator(generator_formula(generator, alpha))
    verdicts = {name: getattr(f, name) for name in VERDICTS}
    return {
        "generator": str(f.f),
        "score": str(f.link),
        "f_at_1": f.at_one,
        "argmin": None if f.argmin == math.inf else f.argmin,
        **{name: verdict.value for name, verdict in verdicts.items()},
        "reasons": {name: verdict.reason for name, verdict in verdicts.items()},
        "same_loss_as": f.twin and asdict(f.twin),
        "linear_term_note": f.linear_term_note,
        "start_note": f.start_note,
    }
