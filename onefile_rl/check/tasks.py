"""The rules of the probes: tiny tasks whose best behaviour is known."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

STATES = 24
# A quiz asks question q in states 2q and 2q + 1, with the actions swapped, so that no bias can answer it.
# The other states count down from the end.
OVER, GOOD, BAD, BEFORE_GOOD, BEFORE_BAD, FOG, MIST, LEAD_IN = range(STATES - 1, STATES - 9, -1)


class Move(NamedTuple):
    """What one step gives."""

    reward: float
    state: int
    terminated: bool = False
    truncated: bool = False
    restart: int | None = None  # where the next episode begins, if this step ends one


class Task:
    """Every env plays a copy of its own, and keeps the fields below up to date."""

    options = 2  # discrete actions
    low: Sequence[float] = (-1.0,)  # bounds of continuous actions
    high: Sequence[float] = (1.0,)

    rng: random.Random
    rollout_steps: int  # of one env
    steps = 0
    state = 0

    @property
    def updates(self) -> int:
        """How many the script has made so far."""
        return self.steps // self.rollout_steps

    def start(self) -> int:
        """The first state of an episode."""
        raise NotImplementedError

    def step(self, action: list[float]) -> Move:
        """A discrete action comes as [index]. Either way `action[0] > 0` is a choice between two."""
        raise NotImplementedError

    def is_right(self, action: list[float], warm_up: int = 0) -> bool:
        """In a warm-up, while the critic learns, chance decides, so that the policy picks up no habit."""
        return self.rng.random() < 0.5 if self.updates < warm_up else (action[0] > 0) == self.state % 2


class Bandit(Task):
    """An action changes nothing but its own reward, `pay(task, action)`. Meant for γ = 0."""

    def __init__(
        self,
        pay: Callable[["Bandit", list[float]], float],
        states: int = 2,
        options: int = 2,
        low: Sequence[float] = (-1.0,),
        high: Sequence[float] = (1.0,),
        episode_steps: int | None = 32,
    ) -> None:
        self.pay, self.states, self.episode_steps = pay, states, episode_steps
        self.options, self.low, self.high = options, low, high
        self.credit: dict[tuple[int, bool], float] = {}

    def start(self) -> int:
        return self.rng.randrange(self.states)

    def step(self, action: list[float]) -> Move:
        move = Move(self.pay(self, action), self.start())
        if self.episode_steps is None or (self.steps + 1) % self.episode_steps:
            return move
        is_cut = self.steps // self.episode_steps % 2 == 1
        return move._replace(terminated=not is_cut, truncated=is_cut)

    def wins(self, choice: bool, rate: float) -> bool:
        """True for this share of each choice's tries, spread evenly, so that luck adds no noise."""
        key = self.state, choice
        self.credit[key] = self.credit.get(key, self.rng.random()) % 1 + rate
        return self.credit[key] >= 1


class Question(NamedTuple):
    """A choice between two routes, of which sound learning prefers the first."""

    right: Sequence[Move]
    wrong: Sequence[Move]


class Quiz(Task):
    """Asks one question after another. An action matters only in the step that answers one."""

    def __init__(self, questions: Sequence[Question], warm_up: int = 0, lead_in: float | None = None) -> None:
        self.questions, self.warm_up = questions, warm_up
        self.lead_in = lead_in  # the reward of a step before the question, if there is to be one

    def start(self) -> int:
        self.route: Iterator[Move] | None = None
        return self.rng.randrange(2 * len(self.questions)) if self.lead_in is None else LEAD_IN

    def step(self, action: list[float]) -> Move:
        if self.state == LEAD_IN:
            return Move(self.lead_in or 0, self.rng.randrange(2 * len(self.questions)))
        if self.route is None:
            question = self.questions[self.state // 2]
            self.route = iter(question.right if self.is_right(action, self.warm_up) else question.wrong)
        return next(self.route)


class Loop(Task):
    """An endless episode of choices between GOOD and BAD. Question 1 falls on a rollout's last step."""

    def __init__(self, prize: float, lure: float, warm_up: int) -> None:
        self.prize, self.lure, self.warm_up = prize, lure, warm_up

    def start(self) -> int:
        return self.rng.choice((GOOD, BAD))

    def step(self, action: list[float]) -> Move:
        if self.state not in (GOOD, BAD):
            return Move(0, GOOD) if self.is_right(action, self.warm_up) else Move(self.lure, BAD)
        comes_last = (self.steps + 2) % self.rollout_steps == 0
        return Move(self.prize if self.state == GOOD else -self.prize, 2 * comes_last + self.rng.randrange(2))
