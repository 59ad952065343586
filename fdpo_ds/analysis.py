"""`fdpo divergence` and `fdpo simplex`: the theory, on the command line."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from fdpo_ds.objective.divergences import built_in, generator_formula
from fdpo_ds.objective.settings import DivergenceSettings, SimplexSettings
from fdpo_ds.objective.theory import Generator

_COUNTER_EXAMPLES = ("(t - 1)**2", "t*log(t)**2/2")
_VERDICTS = {
    "dpo_inducing": "DPO-inducing",
    "displacement_resistant": "Displacement-resistant",
    "convex": "Convex",
    "monotone_score": "Monotone score",
}


def analyze_generator(generator: str, alpha: float = 0.5) -> dict[str, Any]:
    """What `fdpo divergence --json` prints, for a built-in's name or a formula in t."""
    f = Generator(generator_formula(generator, alpha))
    verdicts = {name: getattr(f, name) for name in _VERDICTS}
    return {
        "generator": str(f.f),
        "score": str(f.score),
        "f_at_1": f.at_one,
        "argmin": None if f.argmin == math.inf else f.argmin,
        **{name: verdict.value for name, verdict in verdicts.items()},
        "reasons": {name: verdict.reason for name, verdict in verdicts.items()},
        "same_loss_as": f.twin and asdict(f.twin),
        "linear_term_note": f.linear_term_note,
        "start_note": f.start_note,
    }


def _describe(facts: dict[str, Any]) -> str:
    words = {True: "yes", False: "no", None: "undecided"}
    no_minimum = "none" if facts["displacement_resistant"] else "undecided"
    lines = {
        "Generator": f"f(t) = {facts['generator']}",
        "Score": f"s(r) = f′(e^r) = {facts['score']}",
        "argmin f": no_minimum if facts["argmin"] is None else f"{facts['argmin']:.5g}",
    }
    lines |= {title: f"{words[facts[name]]}. {facts['reasons'][name]}" for name, title in _VERDICTS.items()}
    if twin := facts["same_loss_as"]:
        lines["Same loss as"] = twin["name"] + (
            f", with β × {twin['beta_factor']:g}" if twin["beta_factor"] != 1 else ""
        )
    notes = [
        facts["linear_term_note"]
        or "Resistance is about f as written: adding c·(t − 1) moves its minimum, not its loss."
    ]
    notes += filter(None, [facts["start_note"]])
    if facts["f_at_1"]:
        notes.append(f"f(1) = {facts['f_at_1']:.6g}, and training needs 0.")
    return "\n".join([*(f"{title + ':':24}{text}" for title, text in lines.items()), "", *notes])


def divergence(settings: DivergenceSettings) -> None:
    from fdpo_ds.tracking.generator_figures import draw_generators

    alpha = settings.f_alpha_divergence_coef
    facts = analyze_generator(settings.generator, alpha)
    own = settings.generator.lower() if settings.generator.lower() in built_in() else settings.generator
    names = dict.fromkeys([*built_in(), *_COUNTER_EXAMPLES, own])
    files = draw_generators(
        {name: Generator(generator_formula(name, alpha)) for name in names}, own, settings.output_dir
    )
    if settings.as_json:
        print(json.dumps(facts | {"figures": list(map(str, files))}, indent=2, ensure_ascii=False))
    else:
        print(f"{_describe(facts)}\nDrew {files[0]} and {files[1]}, as PDF too.")


def simplex(settings: SimplexSettings) -> None:
    from fdpo_ds.objective.simplex import SimplexProblem

    formula = generator_formula(settings.generator, settings.f_alpha_divergence_coef)
    problem = SimplexProblem(formula, settings.reference, settings.rewards, settings.beta)
    columns = {"reference": problem.reference, "reward": problem.rewards, "full": problem.solve()}
    columns["in_sample"] = problem.solve(settings.in_sample)
    if problem.generator.convex.value:
        columns["lemma_5"] = problem.closed_form(settings.in_sample)
    if settings.as_json:
        print(json.dumps({name: values.tolist() for name, values in columns.items()}, indent=2))
        return
    with np.errstate(divide="ignore"):
        columns["log_ratio"] = np.log(columns["in_sample"] / problem.reference)
    print(f"The optimal policy for f(t) = {problem.generator.f} and β = {settings.beta:g}.\n")
    print(f"{'response':12}" + "".join(f"{name:>12}" for name in columns))
    for response, values in enumerate(zip(*columns.values(), strict=True)):
        print(
            f"{f'{response} seen' if response in settings.in_sample else f'{response} unseen':12}"
            + "".join(f"{value:12.4g}" for value in values)
        )
    before, after = (columns[name][sorted(set(settings.in_sample))].sum() for name in ("reference", "in_sample"))
    print(f"\nIn sample, the responses seen go from {before:.1%} of the probability to {after:.1%}.")
