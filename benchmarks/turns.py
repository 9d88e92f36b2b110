"""Time training commands side by side on a machine whose speed varies. Linux only.

They all start together, but only one runs at a time, for a fifth of a second: whichever is furthest behind.
So each meets the same slow and fast moments. Its clock runs only during its own turns.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

WARM_UP = 2  # updates that are not timed
TURN = 0.2  # seconds
# A child starts with its parent's peak memory on record, so a small process launches it.
LAUNCHER = """
import os, signal, sys
signal.raise_signal(signal.SIGSTOP)
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{usage.ru_maxrss}")
sys.exit(status != 0)
"""


class Runner:
    """A command that logs its speed to TensorBoard once an update."""

    def __init__(self, command: list[str], cores: int, folder: Path, cache: str | None) -> None:
        self.command, self.folder = command, folder
        pinned = sorted(os.sched_getaffinity(0))[:cores]
        settings = {"OMP_NUM_THREADS": str(cores), "GLOO_SOCKET_IFNAME": "lo"}
        settings |= {"TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
        with open(folder / "output", "w") as output:
            self.process = psutil.Popen(
                [sys.executable, "-S", "-c", LAUNCHER, *command],
                cwd=folder,
                env=os.environ | settings,
                stdout=output,
                stderr=output,
                preexec_fn=lambda: os.sched_setaffinity(0, pinned),
            )
        os.waitpid(self.process.pid, os.WUNTRACED)
        self.events: EventAccumulator | None = None
        self.ticks: list[tuple[int, float]] = []  # each update's step and wall time
        self.clock = [(time.time(), 0.0)]  # wall time and own time, as each turn begins and ends

    def to_all(self, method: str) -> None:
        # By descent, since torchrun's workers leave its process group.
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, method)()

    def take_turn(self) -> None:
        self.to_all("resume")
        start, own_time = time.time(), self.clock[-1][1]
        time.sleep(TURN)
        self.to_all("suspend")
        end = time.time()
        self.clock += [(start, own_time), (end, own_time + end - start)]
        if self.process.poll():
            lines = (self.folder / "output").read_text().splitlines()
            sys.exit(f"error: {subprocess.list2cmdline(self.command)} failed:\n" + "\n".join(lines[-6:-1]))
        if not self.events and (file := next(self.folder.rglob("events.*"), None)):
            self.events = EventAccumulator(str(file.parent), purge_orphaned_data=False)
        if self.events:
            for tag in {"charts/SPS", "time/fps"} & set(self.events.Reload().Tags()["scalars"]):
                self.ticks = [(event.step, event.wall_time) for event in self.events.Scalars(tag)]

    def results(self, rounds: int) -> list[dict[str, float]]:
        """For each round: steps per second, the seconds lost before full speed, and peak memory in MB."""
        steps, wall_times = np.array(self.ticks[WARM_UP - 1 :]).T
        seconds = np.interp(wall_times, *np.array(self.clock).T)
        ends = np.linspace(0, len(steps) - 1, rounds + 1).astype(int)
        speeds = [
            (steps[end] - steps[start]) / (seconds[end] - seconds[start]) for start, end in pairwise(ends)
        ]
        startup = seconds[0] - steps[0] / np.median(speeds)
        memory = int((self.folder / "output").read_text().splitlines()[-1]) * 1024 / 1e6
        return [{"sps": float(speed), "startup": float(startup), "memory": memory} for speed in speeds]

    def close(self) -> None:
        self.to_all("kill")
        self.process.wait()


def side_by_side(
    commands: dict[str, list[str]], cores: int, rounds: int, cache: str | None = None
) -> dict[str, list[dict[str, float]]]:
    """`cache` is a folder for all that torch compiles."""
    with ExitStack() as stack:
        runners = {}
        for name, command in commands.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            runners[name] = stack.enter_context(closing(Runner(command, cores, folder, cache)))
        while racing := [runner for runner in runners.values() if runner.process.poll() is None]:
            min(racing, key=lambda runner: (len(runner.ticks), runner.clock[-1][0])).take_turn()
        return {name: runner.results(rounds) for name, runner in runners.items()}
