"""Compare each variation in a set of runs with a baseline, and say which differences may be noise.

python benchmarks/effects.py benchmarks/results/details.jsonl --baseline defaults --plot effects.png

Run folders work too. The baseline is a run's label, as `onefile-rl report` prints it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from onefile_rl.console import CommandError, notify, plain_errors
from onefile_rl.report.copies import distinct
from onefile_rl.report.figures import check_plot, drawing, fit
from onefile_rl.report.groups import group
from onefile_rl.report.intervals import difference_interval
from onefile_rl.report.scores import with_curves
from onefile_rl.report.summaries import Summary, load, origin
from onefile_rl.report.tables import literal, markdown, number


@dataclass
class Args:
    path: tyro.conf.Positional[Path]  # a folder to search for runs, or a file of saved curves
    baseline: str  # the label to compare with, as `onefile-rl report` prints it
    plot: Path | None = None  # draw the effects in this image; needs matplotlib


class Effect(NamedTuple):
    env: str
    label: str
    averages: np.ndarray  # each seed's score, averaged over training
    change: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return not self.low <= 0 <= self.high


def measure(runs: list[Summary], baseline: str) -> list[Effect]:
    for run in runs:
        if run.get("unfinished"):
            notify(f"{origin(run)} is unfinished, and is left out")
    if not (runs := [run for run in runs if not run.get("unfinished")]):
        raise CommandError("no run has finished")
    # The whole curve counts, since on an easy task nearly everything ends at the top.
    averages = {
        key: np.array([np.mean([score for _, score in run["curve"]]) for run in members])
        for key, members in group(with_curves(runs)).items()
    }
    effects = []
    for (env, label), own in averages.items():
        if (env, baseline) not in averages:
            labels = [other for same, other in averages if same == env]
            raise CommandError(f"{env} has no runs labelled {baseline!r}, only {labels}")
        base = averages[env, baseline]
        if min(len(own), len(base)) < 2:
            raise CommandError(f"{label!r} and {baseline!r} on {env} each need two seeds for an interval")
        effects.append(Effect(env, label, own, own.mean() - base.mean(), *difference_interval(own, base)))

    def order(effect: Effect) -> tuple:
        numbered = re.match(r"\d+", effect.label)
        return effect.env, effect.label != baseline, int(numbered[0]) if numbered else np.inf, effect.label

    return sorted(effects, key=order)


def table(effects: list[Effect], baseline: str) -> str:
    rows = [["Env", "Run", "Change", "95% interval", "Told from noise", "Each seed's average"], ["---"] * 6]
    for effect in effects:
        spread = f"{number(effect.low)} to {number(effect.high)}"
        verdict = [number(effect.change), spread, "yes" if effect.is_clear else "no"]
        seeds = "; ".join(map(number, effect.averages))
        names = map(literal, (effect.env, effect.label))
        rows.append([*names, *([""] * 3 if effect.label == baseline else verdict), seeds])
    return markdown(rows)


def plot(effects: list[Effect], baseline: str, path: Path) -> None:
    envs = sorted({effect.env for effect in effects})
    with drawing(path, [*envs, *(effect.label for effect in effects)]) as (figure, drawable):
        heights = []
        for env, panel in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
            shown = [effect for effect in effects if effect.env == env and effect.label != baseline]
            for row, effect in enumerate(shown):
                colour = "C0" if effect.is_clear else "0.65"
                panel.plot([effect.low, effect.high], [row, row], color=colour)
                panel.plot(effect.change, row, "o", color=colour, markersize=4)
            panel.axvline(0, color="black", linewidth=0.6)
            ruler = panel.title  # a tick's own text is set anew at each drawing
            labels = [(fit(ruler, drawable(effect.label), 2.4), ruler.get_text()) for effect in shown]
            panel.set_yticks(range(len(shown)), [text for _, text in labels])
            rows = len(shown) * (max((height for height, _ in labels), default=0) + 0.06)
            heights.append(rows + fit(panel.title, drawable(env), 2.6))
            panel.set(xlabel="change in average return (grey: may be noise)")
            panel.invert_yaxis()
        figure.set_size_inches(5 * len(envs), 1 + max(heights))


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    with plain_errors():
        if args.plot:
            check_plot(args.plot)
        effects = measure(distinct(load(args.path)), args.baseline)
        print(table(effects, args.baseline))
        if args.plot:
            plot(effects, args.baseline, args.plot)


if __name__ == "__main__":
    main()
