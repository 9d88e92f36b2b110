"""All that the package may touch in a script. Keep these names in a copy, and every flag and command works.

A copy stays as it is while the package moves on, so a change here raises `extras.VERSION`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol


class Script(Protocol):
    SCRIPT: str  # which of our scripts this is, or began as
    FORMAT_VERSION: int
    FILE: str
    SOURCE: str
    Args: Any  # a dataclass, whose `given` names the settings that were passed or assigned
    RunError: type[Exception]

    parse_args: Callable[[list[str]], Any]
    check_settings: Callable[[Any], None]
    prepared: Callable[[Any], Any]
    plain: Callable[[Any], dict[str, Any]]
    train: Callable[..., Any]
    stop: Callable[[int, Any], None]

    make_env: Callable[[Any], Any]
    describe: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]
    seed_everything: Callable[[int], None]
    hash_seeds: Callable[..., list[int]]

    measure: Callable[..., dict[str, Any]]
    write_atomically: Callable[[Path, Any], None]
    load_checkpoint: Callable[[str | Path], dict[str, Any]]
    load_policy: Callable[..., Any]


class GeneralScript(Script, Protocol):
    """ppo_general.py also has these. Its `measure` takes an `env`, and its Envs has `lone` and `start`."""

    open_env: Callable[[Any], tuple[Any, Any]]
    close_env: Callable[[Any], None]
    decide: Callable[[Any, Any], Any]
    spaces_of: Callable[[Any], tuple[Any, Any]]
    time_limit: Callable[[Any, Any], int]


class Policy(Protocol):
    """What `export` traces and calls. Atari's has only the agent and the call."""

    agent: Any  # its draw_noise; Atari's act and bf16; the general variant's choices
    obs_space: Any
    action_space: Any
    norm_obs: bool
    moments: Any  # its mean and var
    choose: Callable[..., tuple]
    to_env_actions: Callable[[Any], Any]
    # The general variant's also has vector, needs_mask, blank and state.

    def __call__(self, obs: Any, deterministic: bool = False) -> Any: ...


class Run(Protocol):
    args: Any
    budget: int
    policy: Any  # its agent, moments, obs_space and action_space
    optimizer: Any
    envs: Any  # its steps, obs, spaces, return_moments and finished episodes
    extra_state: dict[str, Any]

    folder: Path
    first_step: int
    source: str
    settings: dict[str, Any]
    resources: ExitStack
    writer: Any
    snapshot: dict[str, Any]
    stopped: bool

    def lock(self) -> None: ...
    def save(self) -> None: ...
