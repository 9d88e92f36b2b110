"""Turn run folders into a table and a plot, with bootstrap intervals over the seeds.

onefile-rl report runs --plot curves.png

onefile-rl report runs/sweep --evaluations --save results.jsonl

onefile-rl report results.jsonl --test-return
"""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from onefile_rl.console import CommandError, need, notify, plain_errors
from onefile_rl.folders.runs import write_atomically
from onefile_rl.report.plots import plot
from onefile_rl.report.summaries import Summary, distinct, group, load
from onefile_rl.report.tables import movement_table, table


@dataclass
class Args:
    paths: tyro.conf.Positional[tuple[Path, ...]]  # folders to search for runs, or files written by --save
    last: int = 100  # a folder's score is the mean return of this many last training episodes
    test_return: bool = False  # score by the evaluation after training instead
    envs: tuple[str, ...] = ()  # report only these env ids
    plot: Path | None = None  # draw the learning curves in this image; needs matplotlib
    save: Path | None = None  # keep the small curves, from which the same report can be made again
    evaluations: bool = False  # plot the evaluations of --eval-every, and score by the last one


def check_request(args: Args) -> None:
    if not args.paths or args.last < 1:
        raise CommandError("give at least one path, before any flags, and a positive --last")
    if args.save and args.save.resolve() in [path.resolve() for path in args.paths]:
        raise CommandError(f"--save would overwrite {args.save}, which the report reads")
    if args.plot:
        need("--plot", "report", "matplotlib")


def choose_envs(runs: list[Summary], envs: tuple[str, ...]) -> list[Summary]:
    present = {run["settings"]["env_id"] for run in runs}
    if absent := set(envs) - present:
        raise CommandError(f"no run is on {', '.join(sorted(absent))}, only on {', '.join(sorted(present))}")
    return [run for run in runs if run["settings"]["env_id"] in (envs or present)]


def check_groups(runs: list[Summary], args: Args) -> None:
    """Refuse a score that some run lacks, and point out a mean that may mislead."""
    for (env, label), members in group(runs).items():
        name = f"{label} on {env}"
        for run in members:
            if args.test_return and "test_fault" in run:
                raise CommandError(f"{run['test_fault']}; evaluate the run again with --eval")
            if args.test_return and "test_return" not in run:
                raise CommandError(f"--test-return needs an evaluation, and a run of {name} has none")
            if args.evaluations and "evaluations" not in run:
                raise CommandError(f"--evaluations needs those of --eval-every, and a run of {name} has none")
        if len({run["seed"] for run in members}) < len(members):
            notify(f"{name} has different runs with one seed; if their code differs, give each an --exp-name")
        if args.test_return and {True, False} <= {run.get("test_deterministic") for run in members}:
            notify(f"{name} mixes evaluations with and without --deterministic")


def main(words: list[str] | None = None, prog: str | None = None) -> None:
    args = tyro.cli(Args, args=words, prog=prog, description=__doc__)
    with plain_errors():
        check_request(args)
        runs = choose_envs(distinct([run for path in args.paths for run in load(path, args.last)]), args.envs)
        check_groups(runs, args)
        shown = [run | {"curve": run["evaluations"]} for run in runs] if args.evaluations else runs
        print(table(shown, args.test_return))
        if all("logs" in run for run in runs):
            print("\n" + movement_table(runs))
        if args.save:
            lines = [json.dumps(run, separators=(",", ":")) + "\n" for run in runs]
            write_atomically(args.save, "".join(lines).encode())
        if args.plot:
            try:
                plot(shown, args.plot, "evaluation return" if args.evaluations else "training return")
            except (OSError, ValueError) as error:
                raise CommandError(f"cannot write {args.plot}: {error}") from error
