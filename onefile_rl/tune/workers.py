"""Runs in processes of their own, each of which tells its evaluations and asks whether to go on."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from onefile_rl import scripts
from onefile_rl.sweep.jobs import Job, share, why

Judge = Callable[[int, float], bool]  # given a step and its evaluation's return, says whether to stop


def train(job: Job, words: list[str], pipe: Connection) -> None:
    """The whole life of a worker."""
    with job.log.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method(None, force=True)  # so that --async-envs works as it does alone
    script = scripts.load(job.script)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops each in turn
    signal.signal(signal.SIGTERM, script.stop)

    def ask(step: int, metrics: dict[str, float], _policy: object) -> bool:
        if "eval/mean_return" not in metrics:
            return False
        pipe.send((step, metrics["eval/mean_return"]))
        return bool(pipe.recv())

    try:
        script.train(script.parse_args(words), callback=ask)
    except script.RunError as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))


class Worker:
    def __init__(self, job: Job, judge: Judge) -> None:
        context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        # Importing these anew would take longer than a short trial does.
        context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro"])
        job.log.parent.mkdir(parents=True, exist_ok=True)
        job.log.touch()
        self.job, self.judge, self.log_start, self.was_stopped = job, judge, job.log.stat().st_size, False
        self.pipe, other_end = context.Pipe()
        words = job.words_for("run-dir" if job.next_step() == "run-dir" else "resume")
        self.process = context.Process(target=train, args=(job, words, other_end))
        with other_end:
            self.process.start()

    def answer(self) -> None:
        try:
            step, score = self.pipe.recv()
        except (EOFError, OSError):  # it is leaving
            return self.process.join()
        self.was_stopped = self.judge(step, score)
        with suppress(OSError):
            self.pipe.send(self.was_stopped)

    @property
    def fault(self) -> str | None:
        status = self.process.exitcode
        return f"{self.job.log}: {why(status, self.job.output(self.log_start))}" if status else None


class Pool:
    def __init__(self) -> None:
        self.running: list[Worker] = []

    def start(self, job: Job, judge: Judge = lambda *_: False) -> Worker:
        self.running.append(Worker(job, judge))
        return self.running[-1]

    def attend(self) -> Iterator[Worker]:
        """Answer what has been asked, waiting up to a second for it. Gives the workers that have ended."""
        ready = wait([end for worker in self.running for end in (worker.pipe, worker.process.sentinel)], 1)
        for worker in list(self.running):
            if worker.pipe in ready:
                worker.answer()
            if not worker.process.is_alive():
                self.running.remove(worker)
                worker.pipe.close()
                yield worker

    def shares(self) -> str:
        return " ".join(share(worker.job.output(worker.log_start)) for worker in self.running) or "none"

    def close(self) -> None:
        for worker in self.running:
            worker.process.terminate()  # each saves before it leaves
        for worker in self.running:
            worker.process.join()
