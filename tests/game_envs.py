"""PettingZoo games small enough that the right answer is known. Use them as `game_envs:Name`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Shifts(ParallelEnv):
    """Each agent is paid 1 for each step of its shift, which it is shown, and 1 more for action 1.

    "early" is terminated after 2 steps, "gone" vanishes after 3, "late" joins after 1, and time is up at 5.
    """

    metadata, possible_agents = {"name": "shifts"}, ["early", "gone", "late", "all"]
    SHIFTS = {"early": range(2), "gone": range(3), "late": range(1, 5), "all": range(5)}

    def __init__(self, odd_one=None, masked=False):
        self.odd_one, self.masked = odd_one, masked

    def observation_space(self, agent):
        return spaces.Box(0, 5, (1 + (self.odd_one == "observation" and agent == "late"),))

    def action_space(self, agent):
        return spaces.Discrete(2 + (self.odd_one == "action" and agent == "late"))

    def show(self, agents):
        obs = {agent: np.float32([self.SHIFTS[agent].stop - self.t]) for agent in agents}
        mask = {"action_mask": np.int8([1, 0])} if self.masked else {}
        return obs, {agent: {"shift": len(self.SHIFTS[agent])} | mask for agent in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "gone", "all"]
        return self.show(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents), actions
        self.t += 1
        self.agents = [agent for agent, shift in self.SHIFTS.items() if self.t in shift]
        named = {*self.agents, *actions} - ({"gone"} if self.t == 3 else set())
        obs, infos = self.show(named)
        rewards = {agent: 1.0 + action for agent, action in actions.items()}
        terminated = {agent: agent == "early" and self.t == 2 for agent in named}
        return obs, rewards, terminated, dict.fromkeys(named, self.t == 5), infos


class Nim(AECEnv):
    """Take 1 or 2 from a pile of 4 or 5. Whoever takes the last wins, as the first player always can."""

    metadata, moves = {"name": "nim"}, []  # of every game: the seat, the pile and the number taken

    def __init__(self, players=2):
        self.possible_agents = list(range(players))

    def observation_space(self, agent):
        return spaces.Discrete(6)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return self.pile

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.agent_selection, self.pile = self.possible_agents[:], 0, self.random.integers(4, 6)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"action_mask": np.int8([1, 1]), "seat": agent} for agent in self.agents}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            return self._was_dead_step(action)
        assert 1 <= action <= self.pile
        self.moves.append((player, self.pile, action))
        self.pile -= action
        self.infos = {
            agent: {"action_mask": np.int8([1, self.pile > 1]), "seat": agent} for agent in self.agents
        }
        if self.pile == 0:
            self.rewards, self.terminations = {player: 1, 1 - player: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = 1 - player
