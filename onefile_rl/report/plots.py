"""Summaries as learning curves, with a panel for each env."""

import math
from pathlib import Path

import numpy as np

from onefile_rl.report.summaries import Summary, group, interval

DASHES = ("-", "--", ":", "-.")  # for when the ten colours run out


def plot(runs: list[Summary], path: Path, ylabel: str = "training return") -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    groups = group(runs)
    envs = sorted({env for env, _ in groups})
    styles = {label: i for i, label in enumerate(sorted({label for _, label in groups}))}
    columns, rows = min(len(envs), 3), math.ceil(len(envs) / 3)
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((max(3.8 * columns, 6.4), max(2.8 * rows, 3.4)), layout="constrained")
        panels = {env: figure.add_subplot(rows, columns, i + 1, title=env) for i, env in enumerate(envs)}
        for (env, label), members in groups.items():
            curves = [np.array(run["curve"]).T for run in members]
            first, last = max(c[0, 0] for c in curves), min(c[0, -1] for c in curves)
            steps = np.linspace(min(first, last), last, 50)
            scores = np.array([np.interp(steps, *curve) for curve in curves])
            colour, dashes = f"C{styles[label]}", DASHES[styles[label] // 10 % len(DASHES)]
            name = f"{label} ({len(members)} seed{'s' * (len(members) > 1)})"
            panels[env].plot(steps, scores.mean(0), dashes if first < last else "o", color=colour, label=name)
            panels[env].fill_between(steps, *interval(scores), color=colour, alpha=0.2, linewidth=0)
        for panel in panels.values():
            panel.set(xlabel="env steps", ylabel=ylabel)
            panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            # Named afterwards, since a legend leaves out a label that starts with an underscore.
            legend = panel.legend(
                panel.lines, ["-"] * len(panel.lines), loc="best", frameon=False, fontsize=7
            )
            for text, line in zip(legend.get_texts(), panel.lines, strict=True):
                text.set_text(line.get_label())
        figure.savefig(path, dpi=100)
