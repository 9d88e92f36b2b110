"""Summaries as Markdown tables."""

import re

import numpy as np

from onefile_rl.report.summaries import Summary, group, interval

# Only signs that could begin markup where they stand, so that ppo_atari and [64, 64] stay easy to read.
MARKUP = re.compile(r"[\\`*<~]|(?<!\w)_+|(?<![^\s(])\$|\](?=[(\[])|&(?=#?\w+;)")


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def literal(text: str) -> str:
    """A user's text, such that Markdown shows it as typed, on one line."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return MARKUP.sub(lambda signs: "".join("\\" + sign for sign in signs[0]), text)


def markdown(rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def lengths(runs: list[Summary]) -> str:
    """Unfinished seeds show here, as a range."""
    steps = [run.get("steps", run["curve"][-1][0]) for run in runs]
    if not all("steps" in run for run in runs):  # a last episode tells the length only roughly
        steps = [float(f"{length:.2g}") for length in steps]
    return " to ".join(f"{length:,.0f}" for length in sorted({min(steps), max(steps)}))


def table(runs: list[Summary], test_return: bool = False) -> str:
    rows = [["Env", "Run", "Steps", "Mean", "95% interval", "Each seed"], ["---"] * 6]
    for names, members in group(runs).items():
        scores = np.array([run["test_return"] if test_return else run["curve"][-1][1] for run in members])
        spread = " to ".join(map(number, interval(scores))) if len(scores) > 1 else ""
        figures = [lengths(members), number(scores.mean()), spread, "; ".join(map(number, scores))]
        rows.append([*map(literal, names), *figures])
    return markdown(rows)


def movement_table(runs: list[Summary]) -> str:
    """For curves that studies.py saved: each log's median over updates and seeds, and its largest value."""
    names = sorted({name for run in runs for name in run["logs"]})
    rows = [["Env", "Run", *(f"`{name}`" for name in names)], ["---"] * (2 + len(names))]
    for (env, label), members in group(runs).items():
        rows.append([literal(env), literal(label)])
        for name in names:
            logs = [run["logs"][name] for run in members if name in run["logs"]]
            medians, peaks = [log["median"] for log in logs], [log["max"] for log in logs]
            rows[-1].append(f"{np.median(medians):.2g} (at most {number(max(peaks))})" if logs else "")
    return markdown(rows)
