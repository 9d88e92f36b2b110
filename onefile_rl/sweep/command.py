"""Run scripts x envs x seeds x flags over the cores. Run it again to finish what was interrupted.

onefile-rl sweep --scripts ppo trpo --envs CartPole-v1 --flags "total-timesteps=3e5"

onefile-rl sweep --scripts ppo my_ppo.py --envs Acrobot-v1 --flags "" "no-norm-adv gamma=0.9"

onefile-rl sweep --scripts ppo --envs Acrobot-v1 --grid gamma=0.9,0.99 norm-obs=true,false -- --eval-every 1e4

Every run gets the words after `--` as they are.
"""

import shlex
import sys
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import tyro

from onefile_rl.console import CommandError, plain_errors
from onefile_rl.folders.runs import check_output
from onefile_rl.sweep.flags import OWN_SETTINGS, choices, field_name, flag_words, named_in, split_command
from onefile_rl.sweep.jobs import Job, Script, make_job
from onefile_rl.sweep.pool import run_all, usable_cores


@dataclass
class Args:
    scripts: tuple[Path, ...]  # our scripts by name, such as ppo, or files to run
    envs: tuple[str, ...]  # env ids
    seeds: tuple[int, ...] = (1, 2, 3)
    flags: tuple[str, ...] = ("",)  # one quoted set for each variation, as name=value with no dashes in front
    output: Path = Path("runs/sweep")  # gets a folder and a log for each run
    jobs: int = field(default_factory=usable_cores)  # runs at a time
    grid: tuple[str, ...] = ()  # name=a,b,c for each flag to vary; every combination is run
    script_words: tyro.conf.Suppress[tuple[str, ...]] = ()


def variations(args: Args) -> list[str]:
    """Each set of --flags with each point of the grid, in the form of --flags."""
    axes = [choices(axis) for axis in args.grid]
    names = [field_name(name) for name, _ in axes]
    for flags in args.flags:
        own, common = named_in(flag_words(flags)), named_in(args.script_words)
        # The later flag would win, and runs that seem to differ would be the same.
        if twice := [n for n in [*names, *own] if names.count(n) + (n in own) + (n in common) > 1]:
            raise CommandError(f"{twice[0]} is set twice among --flags, --grid and the words after --")
        if taken := {*names, *own, *common} & OWN_SETTINGS:
            raise CommandError(f"a sweep sets {min(taken)} itself: use --seeds, --envs or --output")
    points = list(product(*([f"{name}={value}" for value in values] for name, values in axes)))
    return [f"{flags} {shlex.join(p)}".strip() if p else flags for flags in args.flags for p in points]


def plan(args: Args) -> list[Job]:
    jobs = [
        make_job(script, env, seed, flags, list(args.script_words), args.output)
        for script, env, flags, seed in product(
            map(Script.read, args.scripts), args.envs, variations(args), args.seeds
        )
    ]
    return list({job.folder: job for job in jobs}.values())


def main(words: list[str] | None = None, prog: str | None = None) -> None:
    words, script_words = split_command(words)
    args = replace(tyro.cli(Args, args=words, prog=prog, description=__doc__), script_words=script_words)
    with plain_errors("stopped; the same command continues the sweep"):
        if args.jobs < 1:
            raise CommandError("--jobs must be positive")
        check_output(args.output, "--output")
        if not (jobs := plan(args)):
            raise CommandError("--scripts, --envs, --seeds and --flags each need at least one value")
        if run_all(jobs, args.jobs):
            sys.exit(1)
