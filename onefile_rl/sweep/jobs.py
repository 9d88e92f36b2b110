"""Running many scripts, a few at a time, each from where it last stopped."""

import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from onefile_rl.console import CommandError, Progress, cause_in
from onefile_rl.folders import runs
from onefile_rl.sweep import flags


def usable_cores() -> int:
    """Under taskset, a scheduler or a container's CPU set, fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def as_word(path: Path) -> str:
    """A path that cannot be taken for a flag."""
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


class Job(NamedTuple):
    script: Path
    words: list[str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.with_name(self.folder.name + ".log")

    def next_step(self) -> str | None:
        """The flag that takes the run further: run-dir, resume or eval. None once it has finished."""
        if not (self.folder / "checkpoint.pt").exists():  # it may have been deleted to save room
            return None if (self.folder / "eval.json").exists() else "run-dir"
        step = "resume"  # also for a damaged run, of which the script will say what is wrong
        try:
            checkpoint = runs.read_checkpoint(self.folder)
            if not runs.is_trained(self.folder, checkpoint):
                return step
            step = "eval"
            if checkpoint["args"]["eval_episodes"]:
                runs.read_evaluation(self.folder, checkpoint["args"], checkpoint["global_step"])
        except (CommandError, KeyError):
            return step
        return None

    def words_for(self, step: str) -> list[str]:
        # A saved run gets its flags again, because it trusts a wrapper only from the command line.
        words = self.words if step == "run-dir" else flags.take("init_from", self.words)[1]
        return [*words, f"--{step}", as_word(self.folder)]

    def start(self) -> subprocess.Popen:
        command = [sys.executable, as_word(self.script), *self.words_for(self.next_step() or "resume")]
        with self.log.open("a") as log:
            environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
            return subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def output(self, start: int) -> str:
        """The end of the log, from no earlier than byte `start`."""
        with self.log.open("rb") as log:
            log.seek(max(start, log.seek(0, os.SEEK_END) - 20_000))
            return log.read().decode(errors="replace")


def run_all(jobs: list[Job], width: int, keep: Callable[[Job], None] = lambda _: None) -> list[Job]:
    """Calls `keep` on each job as soon as it is known to have finished. Returns the jobs that failed."""
    waiting: deque[Job] = deque()
    for job in jobs:
        if job.next_step():
            waiting.append(job)
        else:
            keep(job)
    running: dict[subprocess.Popen, tuple[Job, int]] = {}  # with where this attempt's output begins
    failed: list[Job] = []
    with closing(Progress(sys.stdout)) as progress:
        try:
            while True:
                for process in [process for process in running if process.poll() is not None]:
                    job, start = running.pop(process)
                    if status := process.returncode:
                        failed.append(job)
                        progress.clear()
                        print(f"error: {job.log}: {why(status, job.output(start))}", file=sys.stderr)
                    else:
                        keep(job)
                while waiting and len(running) < width:
                    job = waiting.popleft()
                    start = job.log.stat().st_size if job.log.exists() else 0
                    running[job.start()] = job, start
                done = len(jobs) - len(waiting) - len(running) - len(failed)
                shares = " ".join(share(job.output(start)) for job, start in running.values())
                progress.show(
                    f"{done} of {len(jobs)} done, {len(failed)} failed, running: {shares or 'none'}"
                )
                if not running:
                    return failed
                time.sleep(0.2)
        finally:
            for process in running:
                process.terminate()  # each saves before it leaves
            for process in running:
                process.wait()


def share(output: str) -> str:
    return (re.findall(r"^ *(\d+%)", output, re.MULTILINE) or ["0%"])[-1]


def why(status: int, output: str) -> str:
    """The cause of a process's failure, from its exit status and what it printed."""
    if status < 0 or 128 < status < 160:  # a script that catches signal n leaves with 128 + n
        return f"stopped by signal {abs(status) % 128}"
    return cause_in(output)
