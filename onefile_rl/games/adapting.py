"""Telling what kind of game an env is, and whether it can be served."""

import math
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from onefile_rl.console import CommandError
from onefile_rl.games.parallel import SharedPolicy
from onefile_rl.games.turns import SelfPlay

LIBRARIES = ("pettingzoo", "mpe2")
CONSTRUCTORS = ("env", "parallel_env", "raw_env")  # what each of their games calls its own


def adapt(first: Any, make: Callable[[], Any], rows: int, limit: int | None) -> VectorEnv:
    """At least `rows` rows, from `first` and as many more games as that takes."""
    try:
        check_game(first)
    except CommandError:
        first.close()
        raise
    if is_turn_based(first):
        return SelfPlay([first, *(make() for _ in range(rows - 1))], limit)
    number = math.ceil(rows / len(first.possible_agents))
    return SharedPolicy([first, *(make() for _ in range(number - 1))], limit)


def is_turn_based(game: Any) -> bool:
    return hasattr(game, "agent_iter")


def check_game(game: Any) -> None:
    agents = list(getattr(game, "possible_agents", ()))
    if not agents:
        raise CommandError("the game lists no possible_agents, so its agents cannot each be given a row")
    for side in ("observation", "action"):
        first, *others = (getattr(game, f"{side}_space")(agent) for agent in agents)
        for agent, space in zip(agents[1:], others, strict=True):
            if space != first:
                unlike = f"{agents[0]} has {first}, and {agent} has {space}"
                raise CommandError(f"one policy plays every agent, but their {side} spaces differ: {unlike}")
    if is_turn_based(game) and len(agents) != 2:
        advice = "if they can act at once, name the game's parallel_env"
        raise CommandError(f"self-play is for two players, and this game has {len(agents)}; {advice}")


def is_game_class(found: Any) -> bool:
    bases = found.__mro__ if isinstance(found, type) else ()
    return any(base.__module__ == "pettingzoo.utils.env" for base in bases)


def makes_a_game(name: str, found: Any) -> bool:
    """Whether a file may name this: a game's class, or the constructor of one of PettingZoo's own games."""
    module, _, function = name.partition(":")
    homes = (module, str(getattr(found, "__module__", "")))
    is_theirs = all(home.partition(".")[0] in LIBRARIES for home in homes)
    return is_game_class(found) or (is_theirs and function in CONSTRUCTORS)
