"""A policy as one graph of tensors, from raw observations to the actions that its env accepts."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from onefile_rl.console import CommandError, notify

Inputs = dict[str, Tensor]
EXAMPLES = 256  # observations on which an export is checked


class Graph(NamedTuple):
    """The module takes the inputs, and gives the outputs, in their dicts' order. Axis 0 is the batch."""

    module: nn.Module
    examples: Inputs
    reference: Callable[[Inputs], dict[str, np.ndarray]]  # the policy's own answers


def graph_of(policy: Any) -> Graph:
    if hasattr(policy, "_graph"):  # it has inputs or outputs beyond observations and actions
        return Graph(*policy._graph())
    module: nn.Module
    if hasattr(policy, "translator"):
        space, module = policy.translator.space, FlatPolicy(policy.agent, policy.translator)
        examples = draw_observations(space, policy.translator.moments if policy.translator.norm_obs else None)
    else:
        space, module = spaces.Box(0, 255, (4, 84, 84), np.uint8), AtariPolicy(policy.agent)
        examples = draw_frames()
        if policy.agent.bf16:
            policy.agent.bf16 = False
            notify("the run used --bf16, and is exported and checked in float32, so close choices may differ")

    def reference(inputs: Inputs) -> dict[str, np.ndarray]:
        batch = assemble(space, (part.numpy() for part in inputs.values()))
        return {"actions": np.asarray(policy(batch, deterministic=True))}

    return Graph(module, examples, reference)


def parts_of(space: Space, name: str = "obs") -> Iterator[tuple[str, Any]]:
    """Each array in an observation, with its input's name, in the order that Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, f"{name}.{key}")
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield name, space
    else:
        raise CommandError(f"cannot export {type(space).__name__} observations, which are not fixed arrays")


def assemble(space: Space, parts: Iterator[np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, parts) for key, part in space.items()}
    return tuple(assemble(part, parts) for part in space) if isinstance(space, spaces.Tuple) else next(parts)


def draw_observations(space: Space, moments: Any) -> Inputs:
    """From all over the space and, where the normalizer knows it, from where training went."""
    random, examples, start = np.random.default_rng(0), {}, 0
    for name, part in parts_of(space):
        if name in examples:
            raise CommandError(f"two parts of the observation would both be the input {name}: rename a key")
        columns, shape = slice(start, start := start + spaces.flatdim(part)), (EXAMPLES, *part.shape)
        if isinstance(part, spaces.Box):
            # A huge bound stands for none, and values near it would test only float32's limits.
            low, high = part.low.astype(float), part.high.astype(float)
            is_bounded = high / 2 - low / 2 < 500
            rows = random.uniform(np.where(is_bounded, low, -3), np.where(is_bounded, high, 3), shape)
            if moments:  # or the normalizer's clip might hide every difference
                mean, var = (array[columns].reshape(part.shape) for array in (moments.mean, moments.var))
                rows[::2] = random.normal(mean, np.sqrt(var), shape)[::2]
            rows = (rows if part.dtype.kind == "f" else rows.round()).clip(low, high)
        else:
            part.seed(start)
            rows = np.array([part.sample() for _ in range(EXAMPLES)])
        examples[name] = torch.from_numpy(rows.astype(part.dtype))
    return examples


def draw_frames() -> Inputs:
    """A few blocks on black, since plain noise all looks alike to a CNN and gets one action."""
    random, shape = np.random.default_rng(0), (EXAMPLES, 4, 14, 14)
    blocks = random.integers(256, size=shape, dtype=np.uint8) * (random.random(shape) < 0.1)
    return {"obs": torch.from_numpy(blocks.repeat(6, 2).repeat(6, 3))}


class OneHot(nn.Module):
    """Gymnasium's flattening of a Discrete or a MultiDiscrete."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        values = [
            start + i
            for start, n in zip(np.ravel(space.start).tolist(), sizes, strict=True)
            for i in range(n)
        ]
        self.source = nn.Buffer(torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)))
        self.values = nn.Buffer(torch.tensor(values))

    def forward(self, rows: Tensor) -> Tensor:
        return rows.long().index_select(1, self.source) == self.values


class Normalizer(nn.Module):
    """In float64 like the scripts', since a large mean with a small spread needs the digits."""

    def __init__(self, moments: Any) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(moments.mean))
        self.spread = nn.Buffer(torch.tensor(np.sqrt(moments.var + 1e-8)))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.spread).float().clamp(-10, 10)


class EnvActions(nn.Module):
    """A script's ActionMap."""

    def __init__(self, action_map: Any) -> None:
        super().__init__()
        space, known = action_map.space, vars(action_map)
        self.shape, self.dtype = space.shape, torch.from_numpy(np.zeros(0, space.dtype)).dtype
        self.is_box = isinstance(space, spaces.Box)
        if self.is_box:  # the scripts that take both kinds of action use the second names
            self.offset = nn.Buffer(torch.tensor(known.get("centre", known.get("offset"))))
            self.scale = nn.Buffer(torch.tensor(known.get("radius", known.get("scale"))))
            self.low, self.high = (
                nn.Buffer(torch.tensor(end).to(self.scale)) for end in (space.low, space.high)
            )
        else:
            self.offset = nn.Buffer(torch.tensor(np.asarray(getattr(space, "start", 0), np.int64)))

    def forward(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(-1, *self.shape)
        if not self.is_box:
            return (actions + self.offset).to(self.dtype)
        actions = self.offset + self.scale * actions
        actions = actions if self.dtype.is_floating_point else actions.round()
        return actions.maximum(self.low).minimum(self.high).to(self.dtype)


class FlatPolicy(nn.Module):
    """The policy of a script that flattens its observations."""

    def __init__(self, agent: Any, translator: Any) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            OneHot(part) if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) else nn.Identity()
            for _, part in parts_of(translator.space)
        )
        self.precision = torch.float64 if translator.norm_obs else torch.float32
        self.normalizer = Normalizer(translator.moments) if translator.norm_obs else nn.Identity()
        self.agent, self.to_env_actions = agent, EnvActions(translator.to_env_actions)

    def forward(self, *parts: Tensor) -> Tensor:
        columns = [
            encode(part.reshape(part.shape[0], -1)).to(self.precision)
            for encode, part in zip(self.encoders, parts, strict=True)
        ]
        return self.to_env_actions(self.agent.act(self.normalizer(torch.cat(columns, 1)), torch.zeros(1)))


class AtariPolicy(nn.Module):
    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, frames: Tensor) -> Tensor:
        return self.agent.act(frames, torch.zeros(1))[0]
