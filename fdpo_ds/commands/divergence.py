"""`fdpo divergence`: what the theory says about a generator."""

import json
from typing import Any

from fdpo_ds.objective.analysis import VERDICTS, analyze_generator
from fdpo_ds.objective.divergences import built_in, generator_formula
from fdpo_ds.objective.settings import DivergenceSettings
from fdpo_ds.objective.theory import Generator

_COUNTER_EXAMPLES = ("(t - 1)**2", "t*log(t)**2/2")
_LINEAR_TERM_NOTE = "Resistance is about f as written: adding c·(t − 1) moves its minimum, not its loss."


def _describe(facts: dict[str, Any]) -> str:
    words = {True: "yes", False: "no", None: "undecided"}
    no_minimum = "none" if facts["displacement_resistant"] else "undecided"
    lines = {
        "Generator": f"f(t) = {facts['generator']}",
        "Link": f"s(r) = f′(e^r) = {facts['score']}",
        "argmin f": no_minimum if facts["argmin"] is None else f"{facts['argmin']:.5g}",
    }
    lines |= {title: f"{words[facts[name]]}. {facts['reasons'][name]}" for name, title in VERDICTS.items()}
    if twin := facts["same_loss_as"]:
        factor = twin["beta_factor"]
        lines["Same loss as"] = twin["name"] if factor == 1 else f"{twin['name']}, with β × {factor:g}"
    notes = list(filter(None, [facts["linear_term_note"] or _LINEAR_TERM_NOTE, facts["start_note"]]))
    if facts["f_at_1"]:
        notes.append(f"f(1) = {facts['f_at_1']:.6g}, and training needs 0.")
    return "\n".join([*(f"{title + ':':24}{text}" for title, text in lines.items()), "", *notes])


def divergence(settings: DivergenceSettings) -> None:
    from fdpo_ds.reports.generator_figures import draw_generators

    alpha = settings.f_alpha_divergence_coef
    facts = analyze_generator(settings.generator, alpha)
    own = settings.generator.lower() if settings.generator.lower() in built_in() else settings.generator
    names = dict.fromkeys([*built_in(), *_COUNTER_EXAMPLES, own])
    generators = {name: Generator(generator_formula(name, alpha)) for name in names}
    files = draw_generators(generators, own, settings.output_dir)
    if settings.as_json:
        print(json.dumps(facts | {"figures": list(map(str, files))}, indent=2, ensure_ascii=False))
    else:
        print(f"{_describe(facts)}\nDrew {files[0]} and {files[1]}, as PDF too.")
