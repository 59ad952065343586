"""Figures of evaluation results: the paper's Figures 2 and 5."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fdpo_ds.reports import plotting
from fdpo_ds.reports.result_tables import Series, by_protocol, estimate


def _legend(figure: Figure, lines: dict[str, Any]) -> None:
    figure.set_figheight(figure.get_figheight() + 0.25 * (1 + len(lines) // 2))
    figure.legend(lines.values(), map(plotting.title, lines), loc="outside lower center", ncols=2)


def head_to_head(series: list[Series], labels: Sequence[str]) -> Figure | None:
    """A panel for each opponent and judge."""
    matches = by_protocol(one for one in series if "against" in one.first.protocol and one.first.epoch)
    if not matches:
        return None
    figure, grid = plotting.panels(len(matches), sharey=True)
    lines = {}
    for axes, own in zip(grid, matches, strict=True):
        for one in own:
            epochs: Any = list(one.by_epoch)
            rates, margins = np.array([estimate(results, "win_rate") for results in one.by_epoch.values()], float).T
            # A win rate's interval ends at 0 and 100, however few the seeds.
            reach = np.minimum(margins, [rates, 100 - rates])
            look = plotting.pen(labels.index(one.label))
            lines[one.label] = axes.errorbar(epochs, rates, reach, marker="o", capsize=3, **look)
        axes.axhline(50, color="0.6", linewidth=0.8)
        protocol = own[0].first.protocol
        heading = plotting.title(f"Against {protocol['against']}") + "\n" + plotting.title(protocol["judge"])
        ticks = sorted({epoch for one in own for epoch in one.by_epoch if epoch})
        axes.set(title=heading, xlabel="Epoch", xticks=ticks[:: 1 + len(ticks) // 10])
    grid[0].set_ylabel("Win rate (%)")
    _legend(figure, lines)
    return figure


def radar(series: list[Series], labels: Sequence[str]) -> Figure | None:
    """A panel for each judge, with each set of runs at its last evaluated epoch."""
    judged = by_protocol(one for one in series if one.first.benchmark == "mt_bench" and "score" in one.first.metrics)
    if not judged:
        return None
    figure, grid = plotting.panels(len(judged), most_columns=2, subplot_kw={"projection": "polar"})
    figure.set_figheight(1.6 * figure.get_figheight())
    figure.set_figwidth(max(6, 5 * min(len(judged), 2)))
    lines = {}
    axes: Any
    for axes, own in zip(grid, judged, strict=True):
        names = list(dict.fromkeys(name for one in own for name in one.first.metrics if name.startswith("category/")))
        angles = np.linspace(0, 2 * np.pi, len(names) + 1)
        for one in own:
            epoch, results = list(one.by_epoch.items())[-1]
            ratings = [estimate(results, name)[0] for name in [*names, names[0]]]
            label = one.label + (f", epoch {epoch:.3g}" if epoch else "")
            (lines[label],) = axes.plot(angles, ratings, marker=".", **plotting.pen(labels.index(one.label)))
        axes.set_xticks(angles[:-1], [name.removeprefix("category/") for name in names])
        axes.tick_params(axis="x", pad=12)
        axes.set(ylim=(0, 10), title=plotting.title(f"MT-Bench, judged by {own[0].first.protocol['judge']}"))
    _legend(figure, lines)
    return figure


def draw_radar(series: list[Series], folder: Path) -> None:
    with plotting.style():
        if figure := radar(series, list(dict.fromkeys(one.label for one in series))):
            plotting.save(figure, folder / "figure5_categories")
