"""Finding and importing a training script: one of ours by its name, or a user's by its file."""

import io
import sys
from contextlib import redirect_stderr
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, cast

from onefile_rl.console import CommandError, cause_in
from onefile_rl.protocol import Script

# What tune searches unless it is told otherwise, as --space takes it.
_RETURNS = ("gamma=0.9,0.95,0.98,0.99,0.995,0.999", "gae-lambda=0.8,0.9,0.95,0.98")
_PPO = (*_RETURNS, "learning-rate=1e-4..3e-3:log", "update-epochs=4,10,20")
_DISCRETE = (*_PPO, "clip-coef=0.1,0.2,0.3", "ent-coef=1e-4..0.05:log", "num-steps=32,64,128,256,512")
_CONTINUOUS = (*_PPO, "init-log-std=-2..0", "num-steps=512,1024,2048,4096")

# Our scripts, each with its search space. Every command reads this one list.
KNOWN = {
    "ppo": (*_DISCRETE, "num-minibatches=1,2,4,8"),
    "ppo_continuous": (*_CONTINUOUS, "clip-coef=0.1,0.2,0.3", "num-minibatches=4,8,16,32"),
    "ppo_general": (*_PPO, "clip-coef=0.1,0.2,0.3", "ent-coef=1e-4..0.05:log", "num-steps=32,64,128,256"),
    "dppo": (*_CONTINUOUS, "penalty-target=0.003..0.03:log", "num-minibatches=4,8,16,32"),
    "ppo_atari": (
        *("learning-rate=5e-5..1e-3:log", "update-epochs=2,3,4", "num-minibatches=4,8"),
        *("clip-coef=0.1,0.2", "ent-coef=1e-3..0.03:log"),
    ),
    "trpo": (
        *(*_RETURNS, "max-kl=0.002..0.05:log", "cg-damping=0.01..0.3:log"),
        *("learning-rate=1e-4..3e-3:log", "num-steps=64,128,256,512"),
    ),
    "reinforce": (
        *(_RETURNS[0], "learning-rate=3e-4..2e-2:log"),
        *("ent-coef=1e-4..0.05:log", "num-steps=250,500,1000,2000,4000"),
    ),
}


def ours(name: str) -> Path:
    """By place and not by import, which a file of that name in the working directory could take over."""
    home = Path(__file__).resolve().parent.parent
    beside = home / f"{name}.py"
    return beside if beside.is_file() else home / "variants" / beside.name  # as it lies in a clone


def find(script: Path) -> Path:
    if script.is_file():
        return script
    if (name := str(script).replace("-", "_")) in KNOWN:
        return ours(name)
    raise CommandError(f"no such script: {script}; give a file, or one of {', '.join(KNOWN)}")


def load(path: Path) -> Script:
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "onefile_rl_script"
    spec = spec_from_file_location(name, path.resolve())
    if not (spec and spec.loader):
        raise CommandError(f"{path} is not a Python file")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` does
    module = sys.modules[name] = module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))  # and no __pycache__
    except (ImportError, SyntaxError) as error:
        raise CommandError(f"cannot import {path}: {error}") from error
    if missing := [need for need in ("Args", "SCRIPT", "train", "load_policy") if not hasattr(module, need)]:
        raise CommandError(f"{path} is not a copy of one of our scripts: it has no {missing[0]}")
    if not hasattr(module, "extras"):
        raise CommandError(f"{path} is of an earlier release: make its edits in today's {module.SCRIPT}.py")
    return cast(Script, module)


def read_settings(script: Script, words: list[str]) -> dict[str, Any]:
    """What a run with these words would be set to, by the script's own parser and checks."""
    from onefile_rl.extras import settings  # only now, since it imports torch

    try:
        with redirect_stderr(io.StringIO()) as refusal:
            args = script.parse_args(words)
        args = settings.complete(script, args)
    except SystemExit as error:
        raise CommandError(cause_in(f"{error.code}\n{refusal.getvalue()}")) from error
    except script.RunError as error:
        raise CommandError(str(error)) from error
    return dict(script.plain(args))
