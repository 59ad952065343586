"""Figures of training runs: the curves, and the paper's Figures 3, 6 and 7."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter
from scipy.stats import spearmanr

from fdpo_ds.reports.comparison import Group, losses_differ, mean_and_margin
from fdpo_ds.reports.plotting import panels, pen, title
from fdpo_ds.runs.displacement import Snapshot

MOST_PANELS = 8
_MOST_POINTS = 300
_MOST_DOTS = 3000
_MOST_LINEAR = 100
_PLAIN_NUMBERS = "{x:g}"
CURVES = {
    "loss": "Loss",
    "rewards/accuracies": "Accuracy on log-ratios",
    "logratios/chosen": "Chosen log-ratio",
    "logratios/rejected": "Rejected log-ratio",
    "displacement/share": "Share of chosen log-ratios below 0",
    "beta/effective_chosen": "Effective β, chosen",
    "beta/clip_share": "Share of link values clipped",
    "grad_norm": "Gradient norm",
}


def _line(axes: Axes, x: Any, by_seed: Any, index: int, **options: Any) -> None:
    mean, margin = mean_and_margin(by_seed)
    look: dict[str, Any] = pen(index) | {"marker": "." if len(x) == 1 else None} | options
    axes.plot(x, mean, **look)
    if margin is not None:
        # The axis limits follow the means alone, because with two seeds an interval can be many times their range.
        band = np.column_stack([np.concatenate([x, x[::-1]]), np.concatenate([mean - margin, (mean + margin)[::-1]])])
        axes.add_collection(PolyCollection([band], color=look["color"], alpha=0.12, linewidth=0), autolim=False)


def _legend(figure: Figure, groups: list[Group]) -> None:
    labels = [title(group.label) + (f" ({len(group.runs)} seeds)" if len(group.runs) > 1 else "") for group in groups]
    handles = [Line2D([], [], **pen(index)) for index in range(len(groups))]
    columns = max(1, int(figure.get_figwidth() // 3))
    figure.set_figheight(figure.get_figheight() + 0.3 * (len(groups) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.yaxis.set_minor_formatter(NullFormatter())


def _signed_log_scale(axes: Axes, lowest: float, highest: float) -> None:
    """Linear within ±1. One run's loss can be 1e21 or negative, and would otherwise flatten all other lines."""
    decades = np.log10(max(highest, -lowest))
    axes.set_yscale("symlog", linthresh=1, linscale=decades / 3)
    powers = np.logspace(0, 3 * np.ceil(decades / 3), 4)
    axes.set_yticks([*-powers[::-1], 0, *powers])
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.set_ylim(2 * min(lowest, 0) - 0.05, 2 * max(highest, 0) + 0.05)


def _thinned(values: Sequence[float]) -> np.ndarray:
    """Means over windows of steps, so that the figure of a long run stays readable and small."""
    return np.array([part.mean() for part in np.array_split(np.array(values, float), min(len(values), _MOST_POINTS))])


def curves(groups: list[Group]) -> Figure:
    figure, grid = panels(len(CURVES))
    for axes, (name, heading) in zip(grid, CURVES.items(), strict=True):
        for index, group in enumerate(groups):
            steps = group.runs[0].steps
            by_seed = [_thinned([step.get(name, np.nan) for step in run.steps]) for run in group.runs]
            _line(axes, _thinned([step["step"] for step in steps]), by_seed, index, linewidth=1.2)
            if due := [i for i, step in enumerate(steps) if f"eval_{name}" in step]:
                means = np.array([[run.steps[i].get(f"eval_{name}") for i in due] for run in group.runs], float).mean(0)
                axes.plot([steps[i]["step"] for i in due], means, "o", color=pen(index)["color"], mfc="white")
        drawn = np.concatenate([line.get_ydata() for line in axes.lines])
        drawn = drawn[np.isfinite(drawn)]
        has_other_losses = name == "loss" and losses_differ(groups)
        if len(drawn) and 0 < (10 if has_other_losses else 100) * drawn.min() < drawn.max():
            _log_scale(axes)
        elif (
            len(drawn) and (name == "loss" or drawn.min() == 0) and drawn.min() <= 1 and abs(drawn).max() > _MOST_LINEAR
        ):
            _signed_log_scale(axes, drawn.min(), drawn.max())
        elif "share" in name or "accuracies" in name:
            axes.set_ylim(-0.03, 1.03)
        axes.set(title=heading + " (not comparable\nbetween objectives)" * has_other_losses, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, groups)
    return figure


def histograms(groups: list[Group]) -> Figure:
    pooled: dict[float, dict[int, np.ndarray]] = {}
    for index, group in enumerate(groups):
        for snapshots in group.snapshots:
            if snapshots[0].ends_epoch or snapshots[0] is group.runs[0].snapshots[-1]:
                pooled.setdefault(snapshots[0].epoch, {})[index] = np.concatenate([one.chosen for one in snapshots])
    epochs = sorted(pooled)
    epochs = [epochs[i] for i in np.linspace(0, len(epochs) - 1, min(len(epochs), MOST_PANELS)).round().astype(int)]
    figure, grid = panels(len(epochs), sharey=True)
    for axes, epoch in zip(grid, epochs, strict=True):
        everything = np.concatenate([[0], *pooled[epoch].values()])
        bins = int(np.clip(len(everything) ** 0.5, 10, 60))
        edges = np.histogram_bin_edges(everything[np.isfinite(everything)], bins)
        for index, values in pooled[epoch].items():
            axes.stairs(np.histogram(values, edges)[0] / len(values), edges, linewidth=1.3, **pen(index))
        axes.axvline(0, color="0.6", linewidth=0.8)
        axes.set(title=f"Epoch {epoch:.3g}", xlabel="Chosen log-ratio")
    _log_scale(grid[0])
    grid[0].set_ylabel("Share of chosen responses")
    _legend(figure, groups)
    return figure


def _epochs(snapshots: list[Snapshot]) -> list[float]:
    return [0, *(one.epoch for one in snapshots)]


def mean_and_median(groups: list[Group]) -> Figure:
    figure, grid = panels(2, sharey=True)
    statistics: dict[str, Any] = {"Mean": np.mean, "Median": np.median}
    for axes, (heading, statistic) in zip(grid, statistics.items(), strict=True):
        for index, group in enumerate(groups):
            by_seed = [[0, *(statistic(one.chosen) for one in run.snapshots)] for run in group.runs]
            start = _first_point(group)
            _line(axes, _epochs(group.runs[0].snapshots)[start:], [row[start:] for row in by_seed], index, marker="o")
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.set(title=heading, xlabel="Epoch")
    grid[0].set_ylabel("Chosen log-ratio")
    _legend(figure, groups)
    return figure


def _first_point(group: Group) -> int:
    """Log-ratios are known to be 0 before training only if the reference is the initial model."""
    return 0 if group.runs[0].record.measured.reference_is_initial_model else 1


def trajectories(groups: list[Group]) -> Figure:
    runs = [group.runs[0] for group in groups[:MOST_PANELS]]
    shared = reduce(np.intersect1d, [run.snapshots[0].columns["row"] for run in runs])
    figure, grid = panels(len(runs), sharey=True)
    for axes, group, run in zip(grid, groups, runs, strict=False):
        rows = run.snapshots[0].columns["row"]
        positions = np.searchsorted(rows, np.random.default_rng(0).permutation(shared if len(shared) else rows)[:10])
        paths = np.array([np.zeros(len(positions)), *(one.chosen[positions] for one in run.snapshots)])
        start = _first_point(group)
        axes.plot(_epochs(run.snapshots)[start:], paths[start:], marker=".", linewidth=1)
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.set(title=title(group.label), xlabel="Epoch")
    grid[0].set_ylabel("Chosen log-ratio")
    return figure


def ches(groups: list[Group]) -> Figure:
    figure, grid = panels(min(len(groups), MOST_PANELS), sharey=True)
    for index, (axes, group) in enumerate(zip(grid, groups, strict=False)):
        last = group.snapshots[-1]
        x, y = last[0].columns["ches_normalized"], np.mean([one.chosen for one in last], 0)
        dots = np.random.default_rng(0).permutation(len(x))[:_MOST_DOTS]
        axes.scatter(x[dots], y[dots], s=7, alpha=0.4, linewidths=0, color=pen(index)["color"], rasterized=True)
        tenths = np.array_split(np.argsort(x), int(np.clip(len(x) // 10, 1, 10)))
        axes.plot([np.median(x[part]) for part in tenths], [np.median(y[part]) for part in tenths], "k.-")
        heading = title(group.label)
        if np.ptp(x) > 0 and np.ptp(y) > 0:
            heading += f"\nSpearman's ρ = {spearmanr(x, y).statistic:+.2f}"
        axes.set(title=heading, xlabel="Length-normalised CHES")
    grid[0].set_ylabel("Last chosen log-ratio")
    return figure
