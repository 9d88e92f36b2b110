"""Workers under torchrun. variants/dppo.py has the same functions, since it stands alone with its workers."""

import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from onefile_rl.console import CommandError


class WorkerError(CommandError):
    """Another worker failed, so the weights here are sound and worth saving."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def num_workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def exchange(collective: Callable, *tensors: object) -> None:
    try:
        collective(*tensors)
    except RuntimeError as error:
        cause = "another worker was killed, or stopped with the error in its own output"
        raise WorkerError(f"worker {rank()} lost contact: {cause}") from error


def average(tensor: Tensor) -> Tensor:
    if num_workers() > 1:
        exchange(dist.all_reduce, tensor)
    return tensor / num_workers()


def average_gradients(agent: nn.Module, approx_kl: Tensor) -> Tensor:
    """Give every worker the mean gradient. Returns the mean approx-KL, which rides in the same message."""
    if num_workers() == 1:
        return approx_kl
    gradients = [weight.grad for weight in agent.parameters() if weight.grad is not None]
    message = average(torch.cat([*(gradient.flatten() for gradient in gradients), approx_kl.view(1)]))
    *means, mean_kl = message.split_with_sizes([*(gradient.numel() for gradient in gradients), 1])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view_as(gradient))
    return mean_kl[0]


def gather_bytes(content: bytes) -> list[bytes]:
    """Every worker's, in order of rank."""
    sizes = [torch.tensor(0) for _ in range(num_workers())]
    exchange(dist.all_gather, sizes, torch.tensor(len(content)))
    mine = torch.tensor(np.frombuffer(content.ljust(max(map(int, sizes))), np.uint8))
    messages = [torch.empty_like(mine) for _ in sizes]
    exchange(dist.all_gather, messages, mine)
    return [message[:size].numpy().tobytes() for message, size in zip(messages, sizes, strict=True)]


def gather(value: Any) -> list[Any]:
    """Every worker's value. As JSON, since torch's own way unpickles whatever arrives."""
    if num_workers() == 1:
        return [value]
    text = json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)())
    return [json.loads(message) for message in gather_bytes(text.encode())]


@contextmanager
def join_workers() -> Iterator[None]:
    """Meet the others that torchrun started. Without torchrun there is one worker, and no network."""
    with ExitStack() as stack:
        if "WORLD_SIZE" in os.environ and not dist.is_initialized():
            stack.enter_context(own_cores())  # first, so that torch's threads inherit them
            if has_gpu := torch.cuda.is_available() and dist.is_nccl_available():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            own_rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
            dist.init_process_group(backend, store=meeting_place(), rank=own_rank, world_size=size)
            stack.callback(dist.destroy_process_group)
        yield


def meeting_place() -> dist.Store:
    """torch's connections have no authentication, so on one machine they stay off the network."""
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"] and sys.platform != "win32"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if is_local else ():
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    log = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # LAUNCH/attempt_N/RANK/error.json
    if is_local and log.name == "error.json":
        store: dist.Store = dist.FileStore(str(log.parents[1] / "store"), -1)
    else:
        store = next(dist.rendezvous("env://"))[0]
    # After a restart or an earlier call of `train`, the store still holds the old addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    meeting = store.add(f"meetings/{attempt}/{os.environ['RANK']}", 1)
    return dist.PrefixStore(f"{attempt}/{meeting}", store)


@contextmanager
def own_cores() -> Iterator[None]:
    """Keep Linux from delaying the workers' messages when no core is spare."""
    with ExitStack() as undo:
        if sys.platform == "linux" and not torch.cuda.is_available():
            cores, policy = sorted(os.sched_getaffinity(0)), os.sched_getscheduler(0)
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            with suppress(OSError):
                # Under this policy a thread that wakes does not displace the one whose lock it needs.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                if policy == os.SCHED_OTHER:
                    undo.callback(os.sched_setscheduler, 0, policy, os.sched_param(0))
                if 1 < neighbours <= len(cores):  # on its own cores, it never queues behind another worker
                    os.sched_setaffinity(0, cores[int(os.environ["RANK"]) % neighbours :: neighbours])
                    undo.callback(os.sched_setaffinity, 0, cores)
        yield


class Team:
    """One Atari run for all the workers. Only the first has the folder: it logs, saves and calls back."""

    def __init__(self, script: Any, run: Any) -> None:
        self.script, self.run, self.stopped, self.signals = script, run, False, list[int]()

    def __enter__(self) -> Self:
        with ExitStack() as self.resources:
            if rank() == 0:
                self.resources.enter_context(self.run)
            torch.save(self.run.snapshot if rank() == 0 else None, content := io.BytesIO())
            snapshot = gather_bytes(content.getvalue())[0]
            if rank() > 0:
                self.follow(torch.load(io.BytesIO(snapshot), map_location="cpu", weights_only=True))
            self.resources = self.resources.pop_all()
        self.holds_signals = signal.getsignal(signal.SIGTERM) is self.script.stop
        if self.holds_signals:  # until the update ends, since a worker that left would strand the others
            self.script.on_stop_signals(lambda number, _: self.signals.append(number))
        return self

    def __exit__(self, *error: Any) -> None:
        self.resources.__exit__(*error)
        if self.holds_signals and error[0] is None:
            self.script.on_stop_signals(self.script.stop)

    def follow(self, saved: dict[str, Any]) -> None:
        """Take up the first worker's state, with luck of its own."""
        run = self.run
        run.policy.agent.load_state_dict(saved["agent"])
        run.optimizer.load_state_dict(saved["optimizer"])
        for name, part in run.extra_state.items():
            part.load_state_dict(saved["extra_state"][name])
        self.script.extras().follow(run, self.resources)
        stream = np.random.SeedSequence([run.args.seed, saved["global_step"]], spawn_key=[2, rank()])
        self.script.seed_everything(stream.generate_state(1).item())
        run.envs.start(saved["global_step"])

    def record(self, diagnostics: dict[str, float]) -> None:
        """Pool one update's results for the first worker. If one is to stop, all do."""
        finished = self.run.envs.finished
        rows, played, signals = zip(*gather([diagnostics, finished, self.signals]), strict=True)
        finished.clear()
        if rank() == 0:
            finished += sorted(map(tuple, chain(*played)), key=itemgetter(0))
            self.run.record({name: fmean(row[name] for row in rows if name in row) for name in diagnostics})
        for number in chain(*signals):
            sys.exit(128 + number)
        self.stopped = any(gather(rank() == 0 and self.run.stopped))

    def finish(self) -> Any:
        return self.run.finish() if rank() == 0 else self.run.policy
