"""The look that all figures share."""

import math
from contextlib import AbstractContextManager
from pathlib import Path
from textwrap import fill, shorten
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE: Any = {
    # Labels hold users' text, in which a dollar sign must not start a formula.
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "savefig.dpi": 130,
}


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def pen(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def title(text: str) -> str:
    return fill(shorten(text, 100, placeholder="…") if " " in text else text[:100], 40)


def panels(count: int, most_columns: int = 4, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    figure = Figure((max(3.2 * columns, 6), 2.8 * rows + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def save(figure: Figure, stem: Path) -> Path:
    """Saves it as PNG and PDF. Returns the PNG's path."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(stem.with_suffix(".png"))
    # Keep the PNG's layout for the PDF, since computing it takes half of the time.
    figure.set_layout_engine("none")
    figure.savefig(stem.with_suffix(".pdf"))
    return stem.with_suffix(".png")
