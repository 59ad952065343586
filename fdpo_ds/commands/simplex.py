"""`fdpo simplex`: the optimal policy over a few responses."""

import json

import numpy as np

from fdpo_ds.objective.divergences import generator_formula
from fdpo_ds.objective.settings import SimplexSettings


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
        label = f"{response} {'seen' if response in settings.in_sample else 'unseen'}"
        print(f"{label:12}" + "".join(f"{value:12.4g}" for value in values))
    before, after = (columns[name][sorted(set(settings.in_sample))].sum() for name in ("reference", "in_sample"))
    print(f"\nIn sample, the responses seen go from {before:.1%} of the probability to {after:.1%}.")
