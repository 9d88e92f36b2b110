"""Turn run folders into a table and a plot, with 95% intervals over the seeds.

onefile-rl report runs --plot curves.png

onefile-rl report runs --metric info/is_success --baseline ppo

onefile-rl report runs/sweep --evaluations --save results.jsonl

onefile-rl report results.jsonl --test-return
"""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from onefile_rl.console import CommandError, notify, plain_errors
from onefile_rl.folders.runs import check_output, write_atomically
from onefile_rl.report import scores
from onefile_rl.report.copies import distinct
from onefile_rl.report.figures import check_plot
from onefile_rl.report.groups import code_names, group
from onefile_rl.report.plots import plot
from onefile_rl.report.summaries import LAST, Summary, as_line, length, load, origin
from onefile_rl.report.tables import movement_table, table


@dataclass
class Args:
    paths: tyro.conf.Positional[tuple[Path, ...]]  # folders to search for runs, or files written by --save
    last: int | None = None  # score by the mean over this many last training episodes: 100, or as saved
    test_return: bool = False  # score by the evaluation after training instead
    actions: scores.Actions | None = None  # with --test-return, the kind of evaluation, where runs have both
    evaluations: bool = False  # plot the evaluations of --eval-every, and score by the last one
    metric: str | None = None  # plot and score by this chart, such as info/is_success
    envs: tuple[str, ...] = ()  # report only these env ids
    baseline: str | None = None  # the row to put first, and to compare the others with
    plot: Path | None = None  # draw the learning curves in this image; needs matplotlib
    save: Path | None = None  # keep the small curves, from which the same report can be made again


def check_request(args: Args) -> None:
    if not args.paths or (args.last is not None and args.last < 1):
        raise CommandError("give at least one path, before any flags, and a positive --last")
    if args.metric and (args.test_return or args.evaluations):
        raise CommandError("--metric is a score of its own: leave out --test-return and --evaluations")
    shows_episodes = args.save or not (args.evaluations or (args.test_return and not args.plot))
    if args.last and not shows_episodes:
        raise CommandError("--last counts training episodes, and this report shows only evaluations")
    if args.actions and not args.test_return:
        raise CommandError("--actions chooses among the evaluations of --test-return, so give that too")
    taken = {path.resolve(): "the report reads" for path in args.paths}
    for flag, path in (("--save", args.save), ("--plot", args.plot)):
        if path:
            if use := taken.get(path.resolve()):
                raise CommandError(f"{flag} would overwrite {path}, which {use}")
            taken[path.resolve()] = f"{flag} writes"
            check_output(path, flag)
    if args.plot:
        check_plot(args.plot)


def read_runs(args: Args) -> list[Summary]:
    saved = {path: load(path) for path in args.paths if path.is_file()}
    last = args.last or next((run["last"] for own in saved.values() for run in own if "last" in run), LAST)
    runs = distinct([run for path in args.paths for run in saved.get(path) or load(path, last, args.metric)])

    present = scores.by_env(runs).keys()
    if absent := set(args.envs) - present:
        raise CommandError(f"no run is on {', '.join(sorted(absent))}, only on {', '.join(sorted(present))}")
    runs = [run for run in runs if scores.env_of(run) in (args.envs or present)]
    for run in runs:
        if run.get("last", None if args.last else LAST) != last:
            own = f"--last {run['last']}" if "last" in run else "no record of its --last"
            raise CommandError(f"{origin(run)} was saved with {own}, so --last {last} needs the run's folder")
    return runs


def scored(runs: list[Summary], args: Args) -> list[Summary]:
    if args.metric:
        return scores.by_metric(runs, args.metric)
    if args.evaluations:
        runs = scores.by_evaluations(runs)
    return scores.by_test_return(runs, args.actions) if args.test_return else scores.with_curves(runs)


def point_out(runs: list[Summary]) -> None:
    """What the table's labels cannot say: where the odd runs are."""
    for run in runs:
        if run.get("unfinished"):
            progress = f"{length(run):,} of {run['settings']['total_timesteps']:,.0f} steps"
            notify(f"{origin(run)} is unfinished, at {progress}, and is not averaged with finished runs")
    examples = {digest: run for run in reversed(runs) for _, _, digest in run.get("code", [])}
    for digest, name in code_names(runs).items():
        if name.endswith(f"@{digest[:6]}"):
            notify(f"{name} is the code of {origin(examples[digest])}")


def check_groups(runs: list[Summary], baseline: str | None) -> None:
    groups = group(runs)
    labels = dict.fromkeys(label for (_, label), members in groups.items() if "unfinished" not in members[0])
    if baseline is not None and baseline not in labels:
        raise CommandError(f"--baseline {baseline} is no row of finished runs; those are {list(labels)}")
    for (env, label), members in groups.items():
        if len({run["seed"] for run in members}) < len(members):
            notify(f"{label} on {env} has different runs with one seed, which makes its interval too narrow")


def main(words: list[str] | None = None, prog: str | None = None) -> None:
    args = tyro.cli(Args, args=words, prog=prog, description=__doc__)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a redirected table would fail on a name
    with plain_errors():
        check_request(args)
        runs = read_runs(args)
        point_out(runs)
        shown = scored(runs, args)
        check_groups(shown, args.baseline)
        print(table(shown, args.baseline))
        if all("logs" in run for run in shown):
            print("\n" + movement_table(shown, args.baseline))
        if args.save:
            write_atomically(args.save, "".join(map(as_line, runs)).encode())
        if args.plot:
            ylabel = args.metric or ("evaluation return" if args.evaluations else "training return")
            plot(scores.with_curves(shown), args.plot, ylabel, args.baseline)
