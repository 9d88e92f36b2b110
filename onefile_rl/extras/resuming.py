"""--resume and --init-from: putting a saved run's state into a new one."""

import time
from pathlib import Path
from typing import Any

import torch

from onefile_rl.console import CommandError, notify
from onefile_rl.extras import atari, formats, sameness, settings, teams
from onefile_rl.folders import code
from onefile_rl.protocol import Run, Script


def restore(script: Script, run: Run) -> None:
    args, folder = run.args, Path(run.args.resume or run.args.init_from)
    if args.resume:
        run.lock()  # before reading, or another process could train on past what was read
    saved = script.load_checkpoint(folder)
    formats.reopen(script, saved, folder, args)
    script.load_policy(folder)  # which refuses code that computes another policy
    if args.init_from and (kept := sameness.copy_with_other("make_env", script, saved, folder)):
        notify(f"make_env differs from that of {kept}, whose env these weights were trained on")
    check_shapes(saved["agent"], run.policy.agent.state_dict())
    check_spaces(script, saved, run.envs.spaces, args)

    run.policy.agent.load_state_dict(saved["agent"])
    for name, moments in normalizers(run).items():
        moments.load_state_dict(saved["normalizers"][name])
    if args.resume and (unmatched := ", ".join(sorted(saved["extra_state"].keys() ^ run.extra_state.keys()))):
        advice = "resume with the script that wrote it, or use --init-from"
        raise CommandError(f"cannot restore {unmatched}, which only one of run and script has: {advice}")
    for name, part in run.extra_state.items():
        if name in saved["extra_state"] and (args.resume or not isinstance(part, torch.optim.Optimizer)):
            part.load_state_dict(saved["extra_state"][name])
    if args.resume:
        continue_from(script, run, saved)


def normalizers(run: Run) -> dict[str, Any]:
    found = {"obs": getattr(run.policy, "moments", None), "return": getattr(run.envs, "return_moments", None)}
    return {name: moments for name, moments in found.items() if moments is not None}


def continue_from(script: Script, run: Run, saved: dict[str, Any]) -> None:
    step = run.first_step = saved["global_step"]
    run.budget = teams.resumed_budget(script, run)
    if run.args.total_timesteps < min(step, saved["args"]["total_timesteps"]):
        raise CommandError(f"--total-timesteps is less than the {step} steps already taken")
    if run.budget <= step:
        notify("the run has used its budget; a larger --total-timesteps extends it")
        # Starting the envs counts their first observations, which the final evaluation must not see.
        for name, moments in normalizers(run).items():
            run.resources.callback(moments.load_state_dict, saved["normalizers"][name])
    run.settings["init_from"] = saved["args"].get("init_from")  # where the run came from
    run.source = place_for_source(script, run, saved)
    run.optimizer.load_state_dict(saved["optimizer"])
    script.seed_everything(*script.hash_seeds([run.args.seed, step], 1, 4))  # so that no stream is replayed
    torch.set_rng_state(saved["rng"])
    while any(run.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(0.05)  # TensorBoard orders its files by the second in their names


def place_for_source(script: Script, run: Run, saved: dict[str, Any]) -> str:
    """Where the folder is to keep this script, beside any other that has trained the run."""
    place = f"source/from-step-{run.first_step}/{Path(script.FILE).name}"
    if latest := code.kept_source(run.folder, saved["source"]):
        if latest.read_bytes() == script.SOURCE.encode():
            return saved["source"]
        if code.file_digest(latest) != code.digest(script.SOURCE):
            notify(f"this code differs from {latest}, which trained the run so far; the folder keeps both")
    return place


def check_shapes(saved: dict[str, Any], needed: dict[str, Any]) -> None:
    had, has = ({name: tuple(tensor.shape) for name, tensor in state.items()} for state in (saved, needed))
    if misfits := [name for name in had | has if had.get(name) != has.get(name)][:3]:
        shapes = "; ".join(f"{n} is {had.get(n, 'absent')}, needs {has.get(n, 'none')}" for n in misfits)
        raise CommandError(f"the saved weights' shapes do not fit this env and network: {shapes}")


def check_spaces(script: Script, saved: dict[str, Any], spaces: dict[str, Any], args: Any) -> None:
    """Weights of the right shape are not enough: each input and output must still mean the same."""
    if atari.is_atari(script):
        return atari.check_actions(saved, spaces, args)
    for side, old in saved["spaces"].items():
        if old != (new := spaces[side]):
            then, now = script.build(**old), script.build(**new)
            change = f"the run's {side} space was {then}, and this env's is {now}"
            is_chosen = args.init_from or not settings.is_own_env(saved, args)
            if layout(old) != layout(new) or (side == "action" and not is_chosen):
                raise CommandError(change)
            notify(change)


def layout(space: dict[str, Any]) -> Any:
    """A described space, less its bounds and number types."""
    if "parts" in space:
        return space["kind"], [(key, layout(part)) for key, part in space["parts"]]
    shape = torch.tensor(space.get("low", 0), dtype=torch.float64).shape
    return shape, {name: value for name, value in space.items() if name not in ("low", "high", "dtype")}
