"""Train each game's preset, then play the final policy in PettingZoo itself, without our adapters.

python benchmarks/games.py --output my-games.csv
"""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
import tyro

import ppo_general

GAMES = 1000
FIRST_SEED = 1_000_000  # of the games played here
SEEDS = {"tictactoe": (1, 2, 3), "connect-four": (4, 5, 6), "simple-spread": (1, 2, 3)}  # none tuned on
Player = Callable[[Any], Any]


def train(preset: str, seed: int, folder: str) -> float:
    """Returns the whole command's CPU seconds, its own evaluations included."""
    words = ["--config", preset, "--seed", str(seed), "--run-dir", folder, "--quiet"]
    before = os.times()
    subprocess.run([sys.executable, ppo_general.__file__, *words], check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def play_turns(game: Any, player: Player | None, number: int) -> float:
    """The player's reward against a random one. It takes each seat in every other game."""
    game.reset(seed=FIRST_SEED + number)
    seat, score, random = game.possible_agents[number % 2], 0.0, np.random.default_rng(FIRST_SEED + number)
    for agent in game.agent_iter():
        obs, reward, terminated, truncated, _ = game.last()
        score += reward * (agent == seat)
        if terminated or truncated:
            game.step(None)
        else:
            game.step(
                player(obs) if player and agent == seat else random.choice(obs["action_mask"].nonzero()[0])
            )
    return score


def play_together(game: Any, player: Player | None, number: int) -> float:
    """The mean of the agents' returns."""
    obs, score, random = (
        game.reset(seed=FIRST_SEED + number)[0],
        0.0,
        np.random.default_rng(FIRST_SEED + number),
    )
    while game.agents:
        if player:
            actions = player(np.array([obs[agent] for agent in game.agents]))
        else:
            actions = [random.integers(game.action_space(agent).n) for agent in game.agents]
        obs, rewards, *_ = game.step(dict(zip(game.agents, actions, strict=True)))
        score += sum(rewards.values()) / len(rewards)
    return score


def score(env_id: str, player: Player | None) -> dict[str, Any]:
    game = resolve_name(env_id)()
    takes_turns = hasattr(game, "agent_iter")
    returns = np.array(
        [(play_turns if takes_turns else play_together)(game, player, n) for n in range(GAMES)]
    )
    tally = {"won": np.sum(returns > 0), "lost": np.sum(returns < 0)} if takes_turns else {}
    return {"games": GAMES, "mean_return": round(returns.mean(), 3)} | tally


def main(output: Path, presets: tuple[str, ...] = tuple(SEEDS), seeds: tuple[int, ...] = ()) -> None:
    torch.set_num_threads(1)
    columns = ["preset", "seed", "steps", "cpu_seconds", "player", "games", "won", "lost", "mean_return"]
    with output.open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for preset in presets:
            for seed in seeds or SEEDS[preset]:
                with tempfile.TemporaryDirectory() as folder:
                    seconds = train(preset, seed, folder)
                    saved, policy = ppo_general.load_checkpoint(folder), ppo_general.load_policy(folder)
                run = {
                    "preset": preset,
                    "seed": seed,
                    "steps": saved["global_step"],
                    "cpu_seconds": round(seconds),
                }
                torch.manual_seed(seed)
                players: dict[str, Player] = {"likeliest": partial(policy, deterministic=True)}
                for name, player in (players | {"sampled": policy}).items():
                    writer.writerow(run | {"player": name} | score(saved["args"]["env_id"], player))
            writer.writerow({"preset": preset, "player": "random"} | score(saved["args"]["env_id"], None))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
