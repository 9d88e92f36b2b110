"""Summaries as Markdown tables."""

import re

import numpy as np

from onefile_rl.report.groups import group
from onefile_rl.report.intervals import difference_interval, interval
from onefile_rl.report.scores import score
from onefile_rl.report.summaries import Summary, length

# Only signs that could begin markup where they stand, so that ppo_atari and [64, 64] stay easy to read.
MARKUP = re.compile(r"[\\`*<~]|(?<!\w)_+|(?<![^\s(])\$|\](?=[(\[])|&(?=#?\w+;)")
ENTITIES = {"<": "&lt;", "&": "&amp;", "~": "&#126;", "$": "&#36;"}  # not every Markdown can escape these


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def span(bounds: np.ndarray) -> str:
    return " to ".join(map(number, bounds))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def literal(text: str) -> str:
    """A user's text, such that Markdown shows it as typed, on one line."""
    return MARKUP.sub(lambda signs: "".join(ENTITIES.get(s, "\\" + s) for s in signs[0]), printable(text))


def markdown(rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def lengths(runs: list[Summary]) -> str:
    """A range where seeds differ, as with --stop-at-return."""
    steps: list[float] = [length(run) for run in runs]
    if not all("steps" in run for run in runs):  # a last episode tells the length only roughly
        steps = [float(f"{step:.2g}") for step in steps]
    return " to ".join(f"{step:,.0f}" for step in sorted({min(steps), max(steps)}))


def seed_cell(run: Summary) -> str:
    test = run.get("test", {})
    cut = f" ({test['cut']} of {test.get('episodes')} episodes cut short)" if test.get("cut") else ""
    return number(score(run)) + cut


def difference(scores: np.ndarray, baseline: np.ndarray) -> str:
    change = scores.mean() - baseline.mean()
    spread = (
        f" ({span(difference_interval(scores, baseline))})" if min(len(scores), len(baseline)) > 1 else ""
    )
    return "+" * bool(change > 0) + number(change) + spread


def table(runs: list[Summary], baseline: str | None = None) -> str:
    """A row for each group. Where an env has several, the later ones are compared with its first."""
    rows = [["Env", "Run", "Steps", "Mean", "95% interval", "Each seed", "Difference from the first"]]
    firsts: dict[tuple, np.ndarray] = {}
    for (env, label), members in group(runs, baseline).items():
        scores = np.array([score(run) for run in members])
        first = firsts.setdefault((env, members[0].get("measure")), scores)
        figures = [lengths(members), number(scores.mean()), span(interval(scores)) if len(scores) > 1 else ""]
        change = "" if first is scores or members[0].get("unfinished") else difference(scores, first)
        rows.append([literal(env), literal(label), *figures, "; ".join(map(seed_cell, members)), change])
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    return markdown([rows[0], ["---"] * len(rows[0]), *rows[1:]])


def movement_table(runs: list[Summary], baseline: str | None = None) -> str:
    """For curves that studies.py saved: each log's median over updates and seeds, and its largest value."""
    names = sorted({name for run in runs for name in run["logs"]})
    rows = [["Env", "Run", *map(literal, names)], ["---"] * (2 + len(names))]
    for (env, label), members in group(runs, baseline).items():
        rows.append([literal(env), literal(label)])
        for name in names:
            logs = [run["logs"][name] for run in members if name in run["logs"]]
            medians, peaks = [log["median"] for log in logs], [log["max"] for log in logs]
            rows[-1].append(f"{np.median(medians):.2g} (at most {number(max(peaks))})" if logs else "")
    return markdown(rows)
