"""A policy as one graph of tensors, from raw observations to the actions that its env accepts."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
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
    if hasattr(policy, "needs_mask"):
        return general_graph_of(policy)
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


def general_graph_of(policy: Any) -> Graph:
    """ppo_general.py's policy may also take a state and a mask, and give several parts of an action."""
    translator, random = policy.translator, np.random.default_rng(0)
    mean, var = np.zeros((2, translator.obs_size))
    mean[translator.vector], var[translator.vector] = translator.moments.mean, translator.moments.var
    moments = SimpleNamespace(mean=mean, var=var) if translator.norm_obs else None
    examples = draw_observations(translator.space, moments)
    obs_names, action_space = list(examples), translator.to_env_actions.space
    if policy.agent.lstm:
        examples["state"] = torch.tensor(
            random.uniform(-1, 1, (EXAMPLES, 2 * policy.agent.lstm.hidden_size))
        ).float()
    if policy.needs_mask:  # each row allows the best-drawn option of every part, and some others
        draws = [torch.tensor(random.random((EXAMPLES, options))) for options in policy.agent.choices]
        examples["action_mask"] = torch.cat([draw >= draw.amax(1, keepdim=True) / 2 for draw in draws], 1)

    def reference(inputs: Inputs) -> dict[str, np.ndarray]:
        arrays = {name: part.numpy() for name, part in inputs.items()}
        policy.state = arrays.get("state")
        batch = assemble(translator.space, (arrays[name] for name in obs_names))
        actions = policy(batch, deterministic=True, action_mask=arrays.get("action_mask"))
        names = [name for name, _ in parts_of(action_space, "actions")]
        outputs = dict(zip(names, disassemble(action_space, actions), strict=True))
        return outputs | ({"next_state": policy.state} if policy.agent.lstm else {})

    return Graph(GeneralPolicy(policy), examples, reference)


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


def disassemble(space: Space, value: Any) -> list[np.ndarray]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [value]
    keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
    return [part for key in keys for part in disassemble(space[key], value[key])]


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


class Vector(nn.Module):
    """Parts of an observation, flattened, joined and normalized."""

    def __init__(self, parts: list[Space], translator: Any) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            OneHot(part) if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) else nn.Identity()
            for part in parts
        )
        self.precision = torch.float64 if translator.norm_obs else torch.float32
        self.normalizer = Normalizer(translator.moments) if translator.norm_obs else nn.Identity()

    def forward(self, *parts: Tensor) -> Tensor:
        columns = [
            encode(part.reshape(part.shape[0], -1)).to(self.precision)
            for encode, part in zip(self.encoders, parts, strict=True)
        ]
        return self.normalizer(torch.cat(columns, 1))


class FlatPolicy(nn.Module):
    """The policy of a script that flattens its observations."""

    def __init__(self, agent: Any, translator: Any) -> None:
        super().__init__()
        self.vector = Vector([part for _, part in parts_of(translator.space)], translator)
        self.agent, self.to_env_actions = agent, EnvActions(translator.to_env_actions)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.to_env_actions(self.agent.act(self.vector(*parts), torch.zeros(1)))


class GeneralPolicy(nn.Module):
    """Takes the observation's parts, then the state and the mask if the policy has them."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        translator, parts = policy.translator, [part for _, part in parts_of(policy.translator.space)]
        starts = np.cumsum([0, *map(spaces.flatdim, parts)]).tolist()
        self.images = {starts.index(image.columns.start): name for name, image in translator.images.items()}
        self.in_vector = [i for i in range(len(parts)) if i not in self.images]
        self.vector = Vector([parts[i] for i in self.in_vector], translator)
        self.extras = ["state"] * bool(policy.agent.lstm) + ["mask"] * policy.needs_mask
        self.agent, self.columns = policy.agent, translator.to_env_actions.columns
        self.to_env_actions = nn.ModuleList(map(EnvActions, translator.to_env_actions.maps))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        nothing = torch.zeros(inputs[0].shape[0], 0)
        obs = {"vector": self.vector(*(inputs[i] for i in self.in_vector)) if self.in_vector else nothing}
        obs |= {"state": nothing} | dict(
            zip(self.extras, inputs[len(inputs) - len(self.extras) :], strict=True)
        )
        for i, name in self.images.items():
            image = self.agent.images[name]
            pixels = inputs[i].float()
            obs[name] = (pixels.movedim(-1, -3) if image.channels_last else pixels).reshape(-1, *image.shape)
        actions, state = self.agent.act(obs, torch.zeros(1))
        parts = [
            to_env(actions[:, own]) for to_env, own in zip(self.to_env_actions, self.columns, strict=True)
        ]
        return (*parts, state) if self.agent.lstm else tuple(parts)


class AtariPolicy(nn.Module):
    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, frames: Tensor) -> Tensor:
        return self.agent.act(frames, torch.zeros(1))[0]
