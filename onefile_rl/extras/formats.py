"""Checkpoints of formats 1 and 2, brought up to today's in memory. The files are left as they are."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.console import CommandError
from onefile_rl.extras import atari, making, trust
from onefile_rl.extras.values import to_args
from onefile_rl.protocol import Script

# What each format added.
CONTENTS = {
    1: {"args", "global_step", "agent", "optimizer", "normalizers", "rng"},
    2: {"spaces", "extra_state"},
    3: {"source", "samples"},
}


def reopen(script: Script, saved: dict[str, Any], folder: Path, vouched: Any) -> Any:
    """Returns the run's settings. `vouched` are settings whose env the user has named or may trust."""
    version = saved["format_version"]
    needed = {name for since, names in CONTENTS.items() if since <= version for name in names}
    if missing := ", ".join(sorted(needed - saved.keys())):
        raise CommandError(f"{folder / 'checkpoint.pt'} is damaged: it lacks {missing}")
    args = to_args(saved["args"], script.Args)
    if version < 3:
        saved.update(source=None, samples=None, extra_state=saved.get("extra_state", {}))
    if "kl_coef" in saved:  # DPPO's β, which had no floor
        coef = max(saved.pop("kl_coef"), min(2**-13, args.penalty_coef) * (args.objective != "clip"))
        saved["extra_state"]["penalty"] = {"coef": coef, "total_timesteps": args.total_timesteps}
    if atari.is_atari(script):
        saved["spaces"] = saved.get("spaces") or atari.spaces_of(script, args)
    elif version < 3:
        saved["spaces"] = {side: upgrade_space(space) for side, space in saved.get("spaces", {}).items()}
    if not saved["spaces"]:  # format 1 has none, so its env must say
        named = {name: getattr(args, name, ()) for name in ("env_id", "wrappers")}
        unchecked = {name: code for name, code in named.items() if code != getattr(vouched, name, None)}
        trust.check_named_code(unchecked, folder / "checkpoint.pt")
        with closing(making.make_env(script, args)) as env:
            sides = {"observation": env.observation_space, "action": env.action_space}
            saved["spaces"] = {side: script.describe(space) for side, space in sides.items()}
    return args


def upgrade_space(old: dict[str, Any]) -> dict[str, Any]:
    """Format 2 numbered no parts, and gave a Box a shape, and one bound where all were alike."""
    if "spaces" in old:
        parts = old["spaces"] if old["kind"] == "Dict" else enumerate(old["spaces"])
        return {"kind": old["kind"], "parts": [(key, upgrade_space(part)) for key, part in parts]}
    if old["kind"] != "Box":
        return old
    bounds = {end: np.full(old["shape"], old[end], old["dtype"]).tolist() for end in ("low", "high")}
    return {"kind": "Box", **bounds, "dtype": old["dtype"]}


def evaluation_seeds(saved: dict[str, Any], args: Any) -> list[int] | None:
    """Format 1 drew 32 bits, and its evaluations should repeat."""
    if saved["format_version"] > 1:
        return None
    return np.random.SeedSequence([args.seed], spawn_key=[1]).generate_state(args.eval_episodes).tolist()
