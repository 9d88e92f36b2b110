"""Summaries as learning curves, with a panel for each env."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onefile_rl.report.figures import drawing, fit
from onefile_rl.report.groups import group
from onefile_rl.report.intervals import interval
from onefile_rl.report.summaries import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DASHES = ("-", "--", ":", "-.")  # for when the ten colours run out


def plot(runs: list[Summary], path: Path, ylabel: str, baseline: str | None = None) -> None:
    from matplotlib import ticker

    groups = group(runs, baseline)
    envs = sorted({env for env, _ in groups})
    styles = {label: i for i, label in enumerate(dict.fromkeys(label for _, label in groups))}
    columns, rows = min(len(envs), 3), math.ceil(len(envs) / 3)
    width = max(3.8, 6.4 / columns)
    with drawing(path, [ylabel, *envs, *styles]) as (figure, drawable):
        text_heights = np.zeros(rows)
        for i, env in enumerate(envs):
            panel = figure.add_subplot(rows, columns, i + 1, xlabel="env steps")
            panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            own = {label: members for (same, label), members in groups.items() if same == env}
            values = [draw_curve(panel, members, styles[label]) for label, members in own.items()]
            crop(panel, np.concatenate(values, axis=None))
            names = [f"{label} ({len(seeds)} seed{'s' * (len(seeds) > 1)})" for label, seeds in own.items()]
            height = add_legend(panel, [drawable(name) for name in names], width - 1.4)
            height += fit(panel.title, drawable(env), width - 1)
            fit(panel.set_ylabel("", rotation=0), drawable(ylabel), 2)
            panel.yaxis.label.set_rotation(90)
            text_heights[i // 3] = max(text_heights[i // 3], height)
        figure.set_size_inches(width * columns, max(2.6 * rows, 3.2) + text_heights.sum())


def draw_curve(panel: "Axes", members: list[Summary], style: int) -> np.ndarray:
    """The seeds' mean, with its interval. A seed that reached its goal early keeps its last value."""
    curves = [np.array(run["curve"]).T for run in members]
    first, last = max(curve[0, 0] for curve in curves), max(curve[0, -1] for curve in curves)
    steps = np.linspace(first, last, 50)
    values = np.array([np.interp(steps, *curve) for curve in curves])
    colour, dashes = f"C{style}", DASHES[style // 10 % len(DASHES)]
    panel.plot(steps, values.mean(0), dashes if first < last else "o", color=colour)
    if len(members) > 1 and first < last:
        panel.fill_between(steps, *interval(values), color=colour, alpha=0.15, linewidth=0)
    elif len(members) > 1:
        panel.vlines(last, *interval(values[:, 0]), color=colour, alpha=0.3)
    return values


def crop(panel: "Axes", values: np.ndarray) -> None:
    """The band of two or three seeds can be so wide as to flatten every curve. Let it run off the panel."""
    if margin := np.ptp(values) / 4:
        low, high = panel.get_ylim()
        panel.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))


def add_legend(panel: "Axes", names: list[str], inches: float) -> float:
    """Below the panel, where it covers no curve. Returns its height in inches."""
    from matplotlib.transforms import offset_copy

    below = offset_copy(panel.transAxes, panel.get_figure(root=True), y=-26, units="points")
    place: Any = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": below}
    # Named afterwards, since a legend leaves out a label that starts with an underscore.
    legend = panel.legend(panel.lines, ["-"] * len(names), frameon=False, fontsize=8, **place)
    return sum(fit(text, name, inches) + 0.06 for text, name in zip(legend.get_texts(), names, strict=True))
