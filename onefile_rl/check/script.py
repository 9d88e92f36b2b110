"""Running someone's script on a probe, in a process and a folder of its own."""

import gc
import multiprocessing
import os
import re
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from onefile_rl.check.probe_env import Log, Plan
from onefile_rl.check.tasks import Task
from onefile_rl.console import cause_in

ENV_ID = "CheckProbe-v0"
PATIENCE = 300  # seconds for one run, which usually takes less than one
SLOW_IMPORTS = [
    *("torch", "torch._dynamo", "torch.utils.tensorboard", "tyro", "typeguard", "numpy.ma"),
    "onefile_rl.extras.door",
]
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # a GPU would take longer to start than a probe takes to run
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
    "COLUMNS": "200",  # so that --help breaks no flag's name
    "PYTHONDONTWRITEBYTECODE": "1",
}
# A script may split a setting of CleanRL's in two, as for actor and critic, or a schedule's start and end.
ALIASES = {
    "learning-rate": r"((actor|critic|policy|value|pi|vf)-)?(lr|learning-rate)(-(actor|critic))?",
    "ent-coef": r"((start|initial|end|final)-)?ent(ropy)?-coef(-(start|initial|end|final))?",
}


class Crash(Exception):
    """The script gave no answer, which says nothing about whether it is right."""

    def __init__(self, cause: str, started: bool = False, rollouts: int = 0) -> None:
        super().__init__(cause)
        self.started, self.rollouts = started, rollouts  # how far it got


@cache
def process_context() -> Any:
    """Pays once for the imports that every run would repeat, where the platform can fork."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    if sys.platform == "darwin":  # whose system libraries do not survive a fork once they have been used
        multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
        return multiprocessing.get_context("forkserver")
    for name in SLOW_IMPORTS:
        with suppress(Exception):  # if the script needs it, its own import will say what is wrong
            import_module(name)
    gc.freeze()  # or each run's collector would touch, and so copy, all of this memory
    return multiprocessing.get_context("fork")


def run_as_main(path: Path, words: list[str], folder: Path, plan: Plan | None) -> None:
    """What `python path words` would do, with the probe registered."""
    if hasattr(os, "setsid"):
        os.setsid()  # so that whatever it starts can be ended with it
    output = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    sys.dont_write_bytecode = True
    sys.path[:0] = [str(path.parent), os.getcwd()]
    sys.argv = [str(path), *words]
    (folder / "work").mkdir()
    os.chdir(folder / "work")
    tempfile.tempdir = os.getcwd()
    os.environ.update(ENVIRONMENT, TMPDIR=tempfile.tempdir)
    if torch := sys.modules.get("torch"):  # imported before OMP_NUM_THREADS was set
        torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    if plan:
        plan.register(ENV_ID)
    if plan and plan.is_enough and (charts := sys.modules.get("torch.utils.tensorboard")):
        # Charting a probe's thousands of tiny episodes would take a fifth of the time.
        charts.SummaryWriter.add_scalar = lambda *args, **kwargs: None
    try:
        runpy.run_path(str(path), run_name="__main__")
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" (line {frames[-1].lineno} of {path.name})" if frames else ""
        print(f"\nerror: {type(error).__name__}: {' '.join(str(error).split())[:300]}{place}", flush=True)
        os._exit(1)


class Script:
    """A script that takes CleanRL's flags, or some of them."""

    def __init__(self, path: Path, words: Sequence[str] = ()) -> None:
        self.path = path.resolve()
        # The runs work elsewhere, so a file named here needs its whole path.
        self.words = [os.path.abspath(word) if os.path.isfile(word) else word for word in words]
        with tempfile.TemporaryDirectory(prefix="onefile-rl-check-") as folder:
            self.help = re.sub(r"\x1b\[[\d;]*m", "", self.execute(["--help"], Path(folder), None))
        self.flags = {flag[2:].replace("_", "-"): flag for flag in re.findall(r"--\w[\w-]*", self.help)}
        for name in ("env-id", "total-timesteps", "num-steps", "gamma"):
            if not self.takes(name):
                raise Crash(f"its --help lists no --{name}, and a check needs CleanRL's flags")

    def takes(self, name: str) -> bool:
        return bool(self.spellings(name))

    def spellings(self, name: str) -> list[str]:
        return [flag for own, flag in self.flags.items() if re.fullmatch(ALIASES.get(name, name), own)]

    def words_for(self, settings: dict[str, Any]) -> list[str]:
        """The settings that this script has flags for, as it spells them."""
        words = []
        for name, value in settings.items():
            if value is False and self.takes(f"no-{name}"):
                words.append(self.flags[f"no-{name}"])
                continue
            for flag in self.spellings(name):
                if value is not False or re.search(rf"{flag} [\[{{A-Z]", self.help):  # else off already
                    words += [flag, str(value)]
        return words

    def execute(self, words: list[str], folder: Path, plan: Plan | None) -> str:
        """Returns what the script printed."""
        process = process_context().Process(target=run_as_main, args=(self.path, words, folder, plan))
        process.start()
        try:
            process.join(PATIENCE)
            status = process.exitcode
        finally:
            with suppress(AttributeError, OSError):  # Windows has no groups, and this one may be empty
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        output = (folder / "output.txt").read_text("utf-8", "replace")
        if status == 0 or (folder / "enough").exists():
            return output
        if status is None:
            raise Crash(f"it was still running after {PATIENCE} s")
        raise Crash(cause_in(output) if status > 0 else f"a signal ended it: {signal.strsignal(-status)}")

    def play(
        self,
        make_task: Callable[[], Task],
        continuous: bool,
        settings: dict[str, Any],
        rollouts: int,
        is_enough: Callable[[Log], bool] | None,
    ) -> Log:
        """Train on a task, with a budget of `rollouts`, of which at least half must be played."""
        envs, steps = settings["num-envs"], settings["num-steps"]
        if not self.takes("num-envs"):
            envs, steps = 1, envs * steps
        budget = rollouts * envs * steps
        sizes = {"env-id": ENV_ID, "num-steps": steps, "total-timesteps": budget}
        with tempfile.TemporaryDirectory(prefix="onefile-rl-check-") as name:
            folder = Path(name)
            plan = Plan(make_task, continuous, settings["seed"], envs, steps, is_enough, folder)
            try:
                self.execute([*self.words, *self.words_for(settings | sizes)], folder, plan)
            except Crash as crash:
                played = len(plan.read().states)
                started = played > 0 or (folder / "started").stat().st_size > 1  # one may be a trial env
                raise Crash(str(crash), started, played) from None
            log = plan.read()
            if 2 * len(log.states) < rollouts and not (folder / "enough").exists():
                asked = f"--env-id, --num-envs {envs}, --num-steps {steps} and --total-timesteps {budget}"
                raise Crash(f"it ended without following {asked}")
        return log
