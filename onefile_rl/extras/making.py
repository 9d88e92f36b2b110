"""--wrappers, and one clear line when an env or a wrapper cannot be made."""

import ast
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, util
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import gymnasium as gym

from onefile_rl.console import CommandError
from onefile_rl.protocol import Script

LIBRARIES = (Path(gym.__file__).parents[1], Path(os.__file__).parent, Path(__file__).parents[1])
MAKERS = ("make_env", "call_factory")  # the scripts' own functions


def make_env(script: Script, args: Any) -> Any:
    """By the script's own function."""
    if not re.fullmatch(r"([^:.][^:]*:)?[^:]+", args.env_id):
        raise CommandError(f"--env-id {args.env_id!r} is neither Name-v0 nor module:Name-v0")
    with explained(args.env_id, script):
        factory = find_factory(args.env_id)
        if isinstance(factory, ModuleType):
            example = f"{factory.__name__}:{'env' if hasattr(factory, 'env') else 'callable'}"
            raise CommandError(
                f"--env-id {args.env_id} is a module: name what makes the env, as in {example}"
            )
        try:
            return script.make_env(args)
        except TypeError as error:
            if factory and "inherit from the gymnasium.Env" in str(error):
                name_the_right_script(factory, args)
            raise


def name_the_right_script(factory: Callable, args: Any) -> None:
    env = factory(**{key: value for key, value in args.env_kwargs.items() if key != "max_episode_steps"})
    for sign, kind in {"possible_agents": "a PettingZoo", "single_action_space": "a batched"}.items():
        if hasattr(env, sign):
            command = shlex.join(["python", "variants/ppo_general.py", "--env-id", args.env_id])
            raise CommandError(f"{args.env_id} is {kind} env, which this script cannot train: run {command}")


@contextmanager
def explained(name: str, script: Script | None = None) -> Iterator[None]:
    """A wrong name or argument gets one line. A bug in the user's own code keeps its traceback."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(error, (CommandError, script.RunError) if script else CommandError):
            raise
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.name not in MAKERS]
        files = [Path(frame.filename) for frame in frames if os.path.isfile(frame.filename)]
        is_own = any(not any(map(file.is_relative_to, LIBRARIES)) for file in files)
        if is_own and not isinstance(error, gym.error.Error | ModuleNotFoundError):
            raise
        if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound):
            hint = "Name your own env as module:Name-v0 or module:callable. Atari games need ppo_atari.py."
            hint = "Its module has no such id or callable." if ":" in name else hint
            raise CommandError(f"cannot make {name}: {error} ({hint})") from error
        reason = error if isinstance(error, gym.error.Error) else f"{type(cause).__name__}: {cause}"
        raise CommandError(f"cannot make {name}: {reason}") from error


def reach(module: str) -> None:
    """The working directory is not on the path of a script elsewhere, or of a console command."""
    if module and module not in sys.modules and not util.find_spec(module.split(".")[0]):
        sys.path.append(os.getcwd())


def find_factory(env_id: str) -> Callable | None:
    """What a module:callable id names. A registered id of the same name wins."""
    module_name, _, name = env_id.rpartition(":")
    if not module_name:
        return None
    reach(module_name)
    module = import_module(module_name)
    if any(name in (known, known.split("-v")[0]) for known in gym.registry):
        return None
    if not hasattr(module, name) and hasattr(module, "register_envs"):  # importing MinAtar is not enough
        module.register_envs()
    return getattr(module, name, None)


def wrap(env: Any, wrappers: tuple[str, ...]) -> Any:
    for text in wrappers:
        with explained(text):
            env = apply(env, text)
    return env


def apply(env: Any, text: str) -> Any:
    """module:callable or module:callable(arguments). The arguments are read, never run."""
    name, _, arguments = text.partition("(")
    try:
        call: Any = ast.parse(f"wrap({arguments or ')'}", mode="eval").body
        positional = [ast.literal_eval(node) for node in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError("write it as module:callable(4, mode='zero'), with Python literals") from None
    if ":" not in name:
        raise ValueError("name its module too, as in gymnasium.wrappers:FlattenObservation")
    reach(name.partition(":")[0].strip())
    wrapped = resolve_name(name.strip())(env, *positional, **named)
    if not isinstance(wrapped, gym.Env | gym.vector.VectorEnv):
        raise TypeError(f"a wrapper must return an env, not {type(wrapped).__name__}")
    return wrapped
