"""What ppo_general.py needs beyond the other scripts. Its env may be batched, and may start only once."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces

from onefile_rl.console import notify
from onefile_rl.extras import inspection, making, sizes
from onefile_rl.games import pool
from onefile_rl.protocol import GeneralScript, Run, Script

REPEATABLE = ("gymnasium", "envpool", "onefile_rl")  # libraries whose batched envs can live side by side


def is_general(script: Script) -> TypeGuard[GeneralScript]:
    return hasattr(script, "open_env")


def first_env(script: Any, args: Any) -> tuple[Any, inspection.Findings]:
    """The env that will train, so it is looked at and never stepped."""
    if not args.eval:  # making so many envs could itself use up the memory
        sizes.check_memory(replace(args, num_envs=args.num_envs or 1, num_steps=args.num_steps or 1), 0)
    env = making.make_env(script, args)
    with ExitStack() as on_failure:
        on_failure.callback(script.close_env, env)
        findings = inspect_env(script, env, args)
        on_failure.pop_all()
    return env, findings


def inspect_env(script: GeneralScript, env: Any, args: Any) -> inspection.Findings:
    obs_space, action_space = script.spaces_of(env)
    inspection.check_fixed_size(obs_space)
    args, actions = script.decide(args, env), inspection.leaves(action_space)
    row_bytes = sum(bytes_in_buffer(part) for part in [*inspection.leaves(obs_space), *actions] if part.shape)
    findings = inspection.Findings(row_bytes + 18, script.time_limit(env, args))
    if not args.eval:
        sizes.check_memory(args, findings.bytes_per_step)
    if args.lstm_size != script.Args.lstm_size and not args.lstm:
        findings.notes.append("--lstm-size does nothing without --lstm")
    if args.action_masks is None and has_mask(script.spaces_of(getattr(env, "unwrapped", env))[0]):
        advice = 'remove it, or copy the mask to info["action_mask"], or illegal actions will be chosen'
        findings.notes += [f'a wrapper hides obs["action_mask"]: {advice}'] * (not has_mask(obs_space))
    if (scale := max(inspection.action_scale(part, args) for part in actions)) >= 1e6:
        advice = 'if its bounds mean "unbounded", add --no-rescale-actions'
        findings.notes.append(f"actions are scaled by {scale:g} to fill their space; {advice}")
    return findings


def bytes_in_buffer(part: spaces.Space) -> int:
    """It is stored twice, and passes through the network as floats."""
    return math.prod(part.shape or ()) * (6 if part.dtype == np.uint8 else 12)


def has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def on_the_images(run: Run) -> Iterator[str]:
    for name, image in getattr(run.policy, "images", {}).items():
        peak, advice = float(run.envs.obs[name].max()), "--pixel-max sets it"
        if 0 < peak < image.scale / 16:
            yield f"an image's values are tiny beside its bound of {image.scale:g}; {advice}"
        elif peak > image.scale * 100:
            yield f"an image reaches {peak:g} and has no bound to divide it by; {advice}"


@contextmanager
def env_to_evaluate(script: Any, args: Any) -> Iterator[tuple]:
    """For --eval: the decided settings, the env's spaces, and a `measure` that plays in that same env."""
    env, args = script.open_env(args)
    with ExitStack() as stack:
        stack.callback(script.close_env, env)
        sides = dict(zip(("observation", "action"), script.spaces_of(env), strict=True))
        if args.capture_video:  # which makes an env that draws
            stack.close()
        yield args, sides, partial(script.measure, env=None if args.capture_video else env)


class Interludes:
    """For --eval-every: a second env if there can be one. If not, the training env, which restarts."""

    def __init__(self, script: GeneralScript, run: Run) -> None:
        self.script, self.run, self.is_borrowing = script, run, False

    def measure(self, policy: Any, args: Any, step: int) -> dict[str, Any]:
        script, envs = self.script, self.run.envs
        if envs.lone is None:
            return script.measure(policy, args, step)
        if not self.is_borrowing and (second := self.second_env(args)) is not None:
            with ExitStack() as stack:
                stack.callback(script.close_env, second)
                return script.measure(policy, args, step, env=second)
        if not self.is_borrowing:
            notify("--eval-every plays in the training env, so each evaluation cuts the episodes under way")
        self.is_borrowing = True
        with pool.fixed_opponent(envs.lone):
            result = script.measure(policy, args, step, env=envs.lone)
        moments = self.run.policy.moments.state_dict()
        envs.start(self.run.policy, step)
        self.run.policy.moments.load_state_dict(moments)  # the policy stays as the snapshot has it
        return result

    def second_env(self, args: Any) -> Any:
        base = getattr(self.run.envs.lone, "unwrapped", self.run.envs.lone)
        libraries = {
            str(module).partition(".")[0] for module in (type(base).__module__, base.reset.__module__)
        }
        # A second start of a batched simulator may hang or crash the process, so it is not tried.
        if not args.batched or libraries.intersection(REPEATABLE):
            with suppress(Exception):  # one that starts only once may refuse with any error
                return self.script.make_env(args)
        return None
