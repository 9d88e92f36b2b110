"""Search for good settings with Optuna, write them as a --config file, and confirm them on fresh seeds.

onefile-rl tune --script ppo --env Acrobot-v1 --trials 40 -- --total-timesteps 1e5

onefile-rl tune --script trpo --env Hopper-v5 --space max-kl=0.003..0.03:log gamma=0.99,0.995

Every run gets the words after `--` as they are. Run it again to continue the study, or to join it.
"""

import sys
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from onefile_rl import scripts
from onefile_rl.console import CommandError, Progress, need, plain_errors
from onefile_rl.report.summaries import INCIDENTAL, summarize
from onefile_rl.report.tables import number, table
from onefile_rl.sweep import command as sweep
from onefile_rl.sweep.flags import config_in, field_name, named_in, split_command, take
from onefile_rl.sweep.jobs import Job, as_word, usable_cores
from onefile_rl.tune.workers import Pool

# These change no weight, but they do change a trial's score.
SCORING = {"eval_episodes", "deterministic", "eval_every"}
OWN_FLAGS = ("--seed", "--env-id", "--run-dir", "--resume", "--eval")


@dataclass
class Args:
    script: Path  # one of our scripts by name, such as ppo, or your edited copy of one
    env: str  # an env id
    trials: int = 40  # stop once the study has this many finished trials, pruned ones included
    space: tuple[str, ...] = ()  # name=a,b,c or name=low..high or name=low..high:log; replaces the default
    prune_after: int = 5  # once this many trials have run to the end, stop those below their median
    seeds: tuple[int, ...] = (101, 102, 103)  # confirm the best settings on these; give none to skip that
    output: Path = Path("runs/tune")  # gets best.toml, the study and the runs
    storage: str | None = None  # a database's URL, or a journal file; None is study.log in the output
    study: str = "onefile-rl"  # the study's name in the storage
    jobs: int = field(default_factory=usable_cores)  # runs at a time
    script_words: tyro.conf.Suppress[tuple[str, ...]] = ()


def make_job(args: Args, folder: str, seed: int, words: list[str]) -> Job:
    """Named as a sweep names it, by its words and its config, so a rerun finds it."""
    one_run = sweep.Args((args.script,), (args.env,), (seed,), output=args.output / folder)
    return sweep.plan(replace(one_run, script_words=tuple(words)))[0]


def best_settings(args: Args, script: ModuleType, run: dict[str, Any], tuned: list[str]) -> dict[str, Any]:
    """Of a run's settings: those that were tuned, then the others that a new run needs to learn alike."""
    defaults = script.plain(script.Args())
    config = config_in(args.script_words, script.SCRIPT)
    given = {"env_id", *named_in(args.script_words), *map(field_name, config)}
    changed = [name for name in defaults if name in given or run.get(name, defaults[name]) != defaults[name]]
    others = [name for name in changed if name not in INCIDENTAL | {"stop_at_return"}]
    return {name: run[name] for name in [*map(field_name, tuned), *others]}


def confirm(args: Args, config: Path) -> bool:
    """The best trial's own score is flattered by luck, so train again, beside the untuned settings."""
    arms = {
        "tuned": [*take("config", args.script_words)[1], "--config", as_word(config)],
        "untuned": list(args.script_words),
    }
    jobs = [
        make_job(args, "confirm", seed, [*words, "--exp-name", name])
        for name, words in arms.items()
        for seed in dict.fromkeys(args.seeds)
    ]
    waiting, failed = deque(job for job in jobs if job.next_step()), []
    with closing(Progress(sys.stdout)) as progress, closing(Pool()) as pool:
        while waiting or pool.running:
            while waiting and len(pool.running) < args.jobs:
                pool.start(waiting.popleft())
            done = len(jobs) - len(waiting) - len(pool.running)
            progress.show(f"{done} of {len(jobs)} confirming runs done, running: {pool.shares()}")
            for worker in pool.attend():
                if worker.fault:
                    failed.append(worker.job)
                    progress.clear()
                    print(f"error: {worker.fault}", file=sys.stderr)
        progress.clear()
    if summaries := [run for job in jobs if job not in failed and (run := summarize(job.folder, 100))]:
        print(f"\nEvaluation after training, on seeds that no trial used:\n\n{table(summaries, True)}")
    return not failed


def tune(args: Args) -> bool:
    need("tune", "tune", "optuna", "tomlkit", "filelock")
    from filelock import FileLock

    from onefile_rl.tune import study as studies
    from onefile_rl.tune.configs import write_config
    from onefile_rl.tune.search_space import read_space

    if min(args.trials, args.jobs, args.prune_after) < 1:
        raise CommandError("--trials, --jobs and --prune-after must be positive")
    if not all(0 <= seed < studies.FIRST_SEED for seed in args.seeds):
        raise CommandError(f"--seeds must be from 0 to {studies.FIRST_SEED - 1}, as trials use the others")
    if taken := named_in(args.script_words) & named_in(OWN_FLAGS):
        raise CommandError(f"tune sets {min(taken)} itself: use --seeds, --env or --output")
    script = scripts.load(scripts.find(args.script))
    fixed = scripts.read_settings(script, [*args.script_words, "--env-id", args.env])
    if not fixed["eval_episodes"]:
        raise CommandError("--eval-episodes 0 leaves nothing to score a trial by")
    eval_every = fixed["eval_every"] or fixed["total_timesteps"] / studies.EVALUATIONS
    words = [*args.script_words, "--eval-every", str(eval_every)]
    space = read_space(args.space, script, [*words, *OWN_FLAGS])

    study = studies.open_study(args.storage or str(args.output / "study.log"), args.study, args.prune_after)
    task = {name: value for name, value in fixed.items() if name not in INCIDENTAL - SCORING}
    studies.claim(study, {"script": script.SCRIPT, "space": space} | task)
    make_trial = partial(make_job, args, "trials")
    studies.search(
        study, space, lambda seed, own: make_trial(seed, [*words, *own]), eval_every, args.trials, args.jobs
    )

    config = args.output / "best.toml"
    args.output.mkdir(parents=True, exist_ok=True)
    with FileLock(args.output / "best.lock"):  # commands that share the folder take turns from here
        if not (best := studies.best_trial(study)):
            raise CommandError("no trial ran to its end: raise --trials")
        title = f"Trial {best.number} of {script.SCRIPT}.py, whose evaluation gave {number(best.values[0])}"
        # A trial that was resumed no longer says whose weights it began with.
        run = best.user_attrs["settings"] | {"init_from": fixed["init_from"]}
        write_config(config, best_settings(args, script, run, list(space)), title)
        print(f"Wrote {config}:\n\n{config.read_text('utf-8')}", flush=True)
        return confirm(args, config)


def main(words: list[str] | None = None, prog: str | None = None) -> None:
    words, script_words = split_command(words)
    args = replace(tyro.cli(Args, args=words, prog=prog, description=__doc__), script_words=script_words)
    with plain_errors("stopped; the same command continues the study"):
        if not tune(args):
            sys.exit(1)
