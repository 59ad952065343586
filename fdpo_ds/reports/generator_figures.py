"""The paper's Figures 1 and 4, which compare generators. The one named `own` is highlighted."""

import math
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fdpo_ds.objective.formula import numeric
from fdpo_ds.objective.theory import Generator
from fdpo_ds.reports import plotting


def _properties(generators: dict[str, Generator], own: str) -> Figure:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    cells: dict[tuple[bool | None, bool | None], list[str]] = {}
    for name, generator in generators.items():
        cells.setdefault((generator.dpo_inducing.value, generator.displacement_resistant.value), []).append(name)
    columns, rows = ([False, True] + [None] * any(cell[axis] is None for cell in cells) for axis in (0, 1))
    for (x, inducing), (y, resistant) in product(enumerate(columns), enumerate(rows)):
        colour = "#dff0df" if inducing and resistant else "0.95"
        axes.add_patch(Rectangle((x - 0.49, y - 0.48), 0.98, 0.96, color=colour))
        names = cells.get((inducing, resistant), [])
        for line, name in enumerate(names):
            height = y + 0.16 * ((len(names) - 1) / 2 - line)
            emphasis = {"weight": "bold", "color": "C3"} if name == own else {}
            axes.text(x, height, plotting.title(name), ha="center", va="center", size=10, **emphasis)  # type: ignore[arg-type]
    words = {False: "no", True: "yes", None: "undecided"}
    axes.set_xticks(range(len(columns)), [words[value] for value in columns])
    axes.set_yticks(range(len(rows)), [words[value] for value in rows])
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
    axes.set(xlabel="DPO-inducing", ylabel="Displacement-resistant", frame_on=False)
    return figure


def _curves(generators: dict[str, Generator], own: str) -> Figure:
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    reach = (own in generators and generators[own].argmin) or 0
    ratios = np.linspace(0.005, 1.5 * reach if 2 < reach < math.inf else 3, 500)
    lowest, lines = -0.6, []
    for index, (name, generator) in enumerate(generators.items()):
        f = numeric(generator.f, "numpy")
        look = {"color": "black", "linewidth": 2.5} if name == own else plotting.pen(index) | {"linewidth": 1.2}
        with np.errstate(all="ignore"):
            lines += axes.plot(ratios, f(ratios), **look)
        if generator.argmin and generator.argmin < math.inf:
            axes.plot(generator.argmin, f(generator.argmin), "o", color=look["color"])
            lowest = min(lowest, f(generator.argmin))
    axes.axvline(1, color="0.6", linewidth=0.8)
    axes.set(xlabel="t = π / π_ref", ylabel="f(t)", ylim=(1.3 * lowest, 1.5))
    axes.set_title("Generators, with a dot at each minimum")
    figure.legend(lines, list(map(plotting.title, generators)), loc="outside right center")
    return figure


def draw_generators(generators: dict[str, Generator], own: str, folder: Path) -> list[Path]:
    with plotting.style():
        return [
            plotting.save(_properties(generators, own), folder / "figure1_properties"),
            plotting.save(_curves(generators, own), folder / "figure4_generators"),
        ]
