"""A turn-based game for two, as one player meets it: a step is its move and the opponent's reply."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from onefile_rl.console import CommandError
from onefile_rl.games.batches import Games, stack, stack_masks

PATIENCE = 10_000  # moves or games in a row that may pass with no turn for the learner


class SelfPlay(Games):
    """Each row changes seats after every game. Without a pool, as in evaluation, the opponent is random."""

    def __init__(self, games: list[Any], limit: int | None) -> None:
        super().__init__(games, limit, len(games), AutoresetMode.SAME_STEP)
        self.pool: Any = None
        self.random_moves = deepcopy(self.single_action_space)
        self.seats = [0] * len(games)
        self.opponents: list[Any] = [None] * len(games)
        self.memories: dict[int, np.ndarray] = {}  # of the opponents that have an LSTM
        self.early_rewards = np.zeros(len(games))  # paid before the learner's first move

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        seeds = self.game_seeds(seed)
        self.random_moves.seed(int(self.np_random.integers(2**31)))
        self.seats = ((np.arange(self.num_envs) + self.np_random.integers(2)) % 2).tolist()
        self.deal(dict(enumerate(seeds)))
        return self.show()

    def deal(self, seeds: dict[int, int | None]) -> None:
        """Start these rows' games. One that ends before the learner has moved is dealt again."""
        for row in seeds:
            self.seats[row], self.lengths[row] = 1 - self.seats[row], 0
        for _ in range(PATIENCE):
            for row, seed in seeds.items():
                self.games[row].reset(seed=seed)
                self.opponents[row] = self.pool.draw(self.np_random) if self.pool else None
                self.memories.pop(row, None)
            rewards, terminated, truncated = self.await_turn(list(seeds))
            self.early_rewards[list(seeds)] = rewards
            seeds = {row: None for row, ended in zip(seeds, terminated | truncated, strict=True) if ended}
            if not seeds:
                return
        raise CommandError("the game keeps ending before one of its players has moved")

    def step(self, actions: Any) -> tuple:
        if self.pool:
            self.pool.keep_up()
        for row, action in enumerate(iterate(self.action_space, actions)):
            self.games[row].step(action)
            self.lengths[row] += 1
        rewards, terminated, truncated = self.await_turn(list(range(self.num_envs)))
        rewards, self.early_rewards = rewards + self.early_rewards, np.zeros(self.num_envs)
        truncated |= np.equal(self.lengths, self.limit or -1)
        endings = {}
        if ended := np.flatnonzero(terminated | truncated).tolist():
            final_obs = stack(self.single_observation_space, [obs for obs, _ in self.views])
            endings = {"final_obs": final_obs, "final_info": [dict(info) for _, info in self.views]}
            self.deal(dict.fromkeys(ended))
        obs, info = self.show()
        return obs, rewards, terminated, truncated, info | endings

    def await_turn(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Let the opponents move. Returns the learner's rewards since it last did, and its endings."""
        waiting = rows
        for _ in range(PATIENCE):
            waiting = [
                row for row in waiting if self.games[row].agent_selection != self.agents[self.seats[row]]
            ]
            if not waiting or not all(self.games[row].agents for row in waiting):
                break
            self.reply(waiting)
        if waiting:
            raise CommandError("the game must give each player a turn, and a last one once it is over")
        outcomes = [self.games[row].last() for row in rows]
        for row, (obs, *_, info) in zip(rows, outcomes, strict=True):
            self.views[row] = obs, info or {}
        _, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        return np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)

    def reply(self, rows: list[int]) -> None:
        by_opponent: dict[Any, dict[int, tuple]] = defaultdict(dict)
        for row in rows:
            obs, _, terminated, truncated, info = self.games[row].last()
            if terminated or truncated:
                self.games[row].step(None)
                continue
            in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
            by_opponent[self.opponents[row]][row] = obs, (info or {}).get("action_mask", in_obs)
        for opponent, views in by_opponent.items():
            moves = (
                self.ask(opponent, views) if opponent else [self.any_move(mask) for _, mask in views.values()]
            )
            for row, move in zip(views, moves, strict=True):
                self.games[row].step(move)

    def ask(self, policy: Any, views: dict[int, tuple]) -> list[Any]:
        observations, masks = map(list, zip(*views.values(), strict=True))
        policy.state = np.array([self.memories.get(row, policy.blank["state"][0]) for row in views])
        batch = stack(self.single_observation_space, observations)
        moves = policy(batch, action_mask=stack_masks(masks) if policy.needs_mask else None)
        self.memories |= zip(views, policy.state, strict=True)
        return list(iterate(self.action_space, moves))

    def any_move(self, mask: Any) -> Any:
        space = self.random_moves
        if mask is not None and not isinstance(mask, dict | tuple):
            mask = np.asarray(mask).astype(np.int8)
            if isinstance(space, spaces.MultiDiscrete):
                mask = tuple(np.split(mask, np.cumsum(space.nvec)[:-1]))
        try:
            return space.sample(mask=mask)
        except (AssertionError, TypeError, ValueError) as error:
            raise CommandError(f"the random opponent cannot use this action mask: {error}") from error
