"""--async-envs: each env in a process of its own, behind a stand-in that the script steps as any env.

Gymnasium's AsyncVectorEnv would take the resets and the flattening away from the script, and with them a
user's edits. It also waits for ever on an env that hangs.
"""

import multiprocessing
import os
import pickle
import selectors
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from operator import methodcaller
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from onefile_rl.console import CommandError
from onefile_rl.protocol import Script

PATIENCE = 300  # seconds that an env may take to answer


class Processes(NamedTuple):
    envs: list["RemoteEnv"]
    map: Callable  # as the built-in, but for every env at once


def start(script: Script, args: Any) -> Processes:
    spec = gym.registry.get(args.env_id)  # a process that starts afresh has not seen it registered
    seeds = script.hash_seeds([args.seed], args.num_envs, 3)
    serve = partial(serve_env, partial(script.make_env, args), script.seed_everything, spec)
    envs = [RemoteEnv(number, partial(serve, seed)) for number, seed in enumerate(seeds)]
    try:
        for env in envs:
            env.observation_space, env.action_space = env.receive()
    except BaseException:
        for env in envs:
            env.close()
        raise
    threads = ThreadPoolExecutor(len(envs))  # each only waits for its process

    def map_at_once(function: Callable, *columns: Any) -> list[Any]:
        others = threads.map(function, *(column[1:] for column in columns))
        return [function(*(column[0] for column in columns)), *others]  # one handover fewer

    return Processes(envs, map_at_once)


class RemoteEnv:
    observation_space: gym.Space
    action_space: gym.Space

    def __init__(self, number: int, serve: Callable) -> None:
        self.number = number
        self.pipe, other_end = multiprocessing.Pipe()
        # Pickled by value, since a process that starts afresh cannot import a notebook's functions.
        by_value = gym.vector.utils.CloudpickleWrapper(serve)
        self.process = multiprocessing.Process(
            target=methodcaller("fn", other_end), args=[by_value], daemon=True
        )
        with other_end:
            self.process.start()
        self.has_answer: Callable[[float], object] = self.pipe.poll
        if sys.platform != "win32":  # `poll` builds a selector at every call
            selector = selectors.PollSelector()
            selector.register(self.pipe, selectors.EVENT_READ)
            self.has_answer = selector.select

    def reset(self, **options: Any) -> Any:
        return self.ask("reset", options)

    def step(self, action: Any) -> Any:
        return self.ask("step", action)

    def ask(self, method: str, argument: Any) -> Any:
        with suppress(OSError):  # its last words say more
            self.pipe.send_bytes(pickle.dumps((method, argument)))  # `send` builds a pickler each time
        return self.receive()

    def receive(self) -> Any:
        try:
            answer = self.pipe.recv() if self.has_answer(PATIENCE) else f"hung for {PATIENCE} s"
        except (EOFError, OSError):
            self.process.join(2)
            answer = f"died with exit status {self.process.exitcode}"
        if isinstance(answer, str):
            raise CommandError(f"the --async-envs worker of env {self.number} {answer}")
        return answer

    def close(self) -> None:
        with suppress(OSError):
            self.pipe.send(None)
        self.process.join(1)
        self.process.kill()
        self.process.join()


def serve_env(make: Callable, seed_all: Callable, spec: Any, seed: int, pipe: Connection) -> None:
    detach_from_learner()
    seed_all(seed)  # or every process would draw the same numbers from the global generators
    gym.registry.update({spec.id: spec} if spec else {})
    try:
        with closing(make()) as env:
            pipe.send((env.observation_space, env.action_space))
            for method, argument in iter(pipe.recv, None):
                if method == "reset" and argument.get("seed") is not None:
                    seed_all(argument["seed"])
                *outcome, info = env.reset(**argument) if method == "reset" else env.step(argument)
                if env.has_wrapper_attr("action_masks") and not any(outcome[2:]):  # a method cannot be sent
                    info = {"action_mask": env.get_wrapper_attr("action_masks")()} | (info or {})
                pipe.send((*outcome, sendable(info or {})))
    except Exception as error:
        with suppress(OSError):  # the learner has left, and needs no reason
            pipe.send(f"raised {error!r}")
            traceback.print_exc()


def sendable(info: dict[str, Any]) -> dict[str, Any]:
    """An info may hold anything, such as a lock or the simulator itself. Numbers and arrays get through."""
    parts = {key: sendable(value) for key, value in info.items() if isinstance(value, dict)}
    return parts | {key: value for key, value in info.items() if is_data(value)}


def is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    return isinstance(value, int | float | str | None) or hasattr(value, "dtype")


def detach_from_learner() -> None:
    """Leave it to the learner to save and stop, and never outlive it."""

    def die_with_learner() -> None:
        learner.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    learner: Any = multiprocessing.parent_process()
    threading.Thread(target=die_with_learner, daemon=True).start()
    multiprocessing.current_process().daemon = False  # so that the env may start processes of its own
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
