"""Compare each variation in a set of runs with a baseline, and say which differences may be noise.

python benchmarks/effects.py benchmarks/results/details.jsonl --baseline defaults --plot effects.png

Run folders work too. The baseline is a run's label, as `onefile-rl report` prints it.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from onefile_rl.summaries import Summary, group, load
from onefile_rl.tables import literal, markdown, number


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


def difference_interval(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The 99% bootstrap interval of first's mean minus second's. With five seeds each it covers about 95%."""
    generator = np.random.default_rng(0)
    means = [generator.choice(values, (4000, len(values))).mean(1) for values in (first, second)]
    return np.percentile(means[0] - means[1], [0.5, 99.5])


def measure(runs: list[Summary], baseline: str) -> list[Effect]:
    # The whole curve counts, since on an easy task nearly everything ends at the top.
    averages = {
        key: np.array([np.mean([score for _, score in run["curve"]]) for run in members])
        for key, members in group(runs).items()
    }
    effects = []
    for (env, label), own in averages.items():
        if (env, baseline) not in averages:
            labels = [other for same, other in averages if same == env]
            raise ValueError(f"{env} has no runs labelled {baseline!r}, only {labels}")
        if len(own) < 2:
            raise ValueError(f"{label!r} on {env} has one seed, which gives no interval")
        base = averages[env, baseline]
        effects.append(Effect(env, label, own, own.mean() - base.mean(), *difference_interval(own, base)))

    def order(effect: Effect) -> tuple:
        numbered = re.match(r"\d+", effect.label)
        return effect.env, effect.label != baseline, int(numbered[0]) if numbered else np.inf

    return sorted(effects, key=order)


def table(effects: list[Effect], baseline: str) -> str:
    rows = [["Env", "Run", "Change", "99% interval", "Told from noise", "Each seed's average"], ["---"] * 6]
    for effect in effects:
        spread = f"{number(effect.low)} to {number(effect.high)}"
        verdict = [number(effect.change), spread, "yes" if effect.is_clear else "no"]
        seeds = "; ".join(map(number, effect.averages))
        names = map(literal, (effect.env, effect.label))
        rows.append([*names, *([""] * 3 if effect.label == baseline else verdict), seeds])
    return markdown(rows)


def plot(effects: list[Effect], baseline: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    envs = sorted({effect.env for effect in effects})
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((5 * len(envs), 1.2 + 0.22 * len(effects) / len(envs)), layout="constrained")
        for env, panel in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
            shown = [effect for effect in effects if effect.env == env and effect.label != baseline]
            for row, effect in enumerate(shown):
                colour = "C0" if effect.is_clear else "0.65"
                panel.plot([effect.low, effect.high], [row, row], color=colour)
                panel.plot(effect.change, row, "o", color=colour, markersize=4)
            panel.axvline(0, color="black", linewidth=0.6)
            panel.set_yticks(range(len(shown)), [effect.label for effect in shown])
            panel.set(title=env, xlabel="change in average return (grey: may be noise)")
            panel.invert_yaxis()
        figure.savefig(path, dpi=100)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    try:
        effects = measure(load(args.path, last=100), args.baseline)
        print(table(effects, args.baseline))
        if args.plot:
            plot(effects, args.baseline, args.plot)
    except ImportError:
        sys.exit("error: --plot needs matplotlib: pip install matplotlib")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
