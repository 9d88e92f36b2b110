"""Completing a run's settings from a config and a saved run, under those that the user gave."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch

from onefile_rl.console import CommandError, notify
from onefile_rl.extras import configs, trust
from onefile_rl.extras.configs import SOURCES
from onefile_rl.extras.values import flag, to_args, to_plain
from onefile_rl.folders.runs import ENV_SETTINGS
from onefile_rl.protocol import Script

# These do not affect what is learnt, so a resumed run may change them.
FREE_SETTINGS = {
    *("total_timesteps", "checkpoint_every", "eval_episodes", "deterministic", "capture_video"),
    *("eval_every", "stop_at_return", "log_info", "quiet"),
    *("device", "num_threads", "torch_deterministic", "async_envs", "compile"),
    *("track", "wandb_project_name", "wandb_entity", "wandb_group"),
}
FITTED_SETTINGS = {"norm_obs", "activation"}  # the weights would load, and mean something else


def note_given(args: Any, words: list[str]) -> Any:
    flags = [re.split("[=.]", word)[0].replace("_", "-") for word in words]
    for name in ("--env-kwargs", "--wrappers", "--log-info"):
        if flags.count(name) > 1:  # tyro would keep only the last
            raise CommandError(f"give {name} once, followed by all its values")
    for value in vars(args).get("env_kwargs", {}).values():
        if isinstance(value, str) and value.startswith(("[", "{")):
            notify(f"{value} is not JSON, so the env gets it as text")
    named = {name for name in vars(args) if flag(name) in flags or flag(f"no_{name}") in flags}
    return with_given(args, named | differing(args))


def with_given(args: Any, names: set[str]) -> Any:
    object.__setattr__(args, "given", frozenset(names))
    return args


def differing(args: Any) -> set[str]:
    asked, defaults = to_plain(args), to_plain(type(args)())
    return {name for name in defaults if asked[name] != defaults[name]}


def complete(script: Script, args: Any) -> Any:
    dicts = {name: value for name, value in vars(args).items() if isinstance(value, dict)}
    given = set(args.given) & set(vars(args))
    settings = to_plain(args)
    if args.config is not None:
        settings, given = apply_config(script, args, given)
    settings |= {name: os.path.expanduser(settings[name]) for name in SOURCES if settings[name]}
    args = to_args(settings, type(args))
    if folder := saved_folder(args):
        args = apply_saved_run(script, args, given, folder)
    else:  # a dict reaches its user as it was given, though it is saved as JSON
        args = replace(args, **{name: getattr(args, name) | dicts[name] for name in dicts if not args.config})
    script.check_settings(args)
    check_optional(args)
    return replace(args, total_timesteps=args.total_timesteps and int(args.total_timesteps))


def apply_config(script: Script, args: Any, given: set[str]) -> tuple[dict[str, Any], set[str]]:
    path = configs.find(os.fspath(args.config), script.SCRIPT)
    written, known = configs.read(path), to_plain(args)
    for name in sorted(written.keys() - known.keys()):
        guesses = "".join(f"; did you mean {guess}?" for guess in get_close_matches(name, known, 1))
        raise CommandError(f"--config {path}: {script.SCRIPT}.py has no setting {name}{guesses}")
    try:
        to_args(written, type(args))
    except CommandError as error:
        raise CommandError(f"--config {path}: {error}") from error
    return override(written, known, given, path), given | written.keys()


def override(base: dict[str, Any], asked: dict[str, Any], given: set[str], origin: Path) -> dict[str, Any]:
    """`base`, which the file `origin` holds, with the given settings on top."""
    settings = asked | base | {name: asked[name] for name in given}
    if "env_kwargs" in settings:
        is_same_env = settings["env_id"] == base.get("env_id", settings["env_id"])
        settings["env_kwargs"] = (base.get("env_kwargs", {}) if is_same_env else {}) | asked["env_kwargs"]
        if not is_same_env:  # these were facts about the other env
            settings |= {name: asked[name] for name in asked.keys() & {"batched", "action_masks"}}
    trust.check_named_code({name: settings[name] for name in base.keys() - given}, origin)
    if settings["track"] and "track" not in given:
        notify(f"{origin} cannot switch on uploads to Weights & Biases; add --track if you want them")
        settings["track"] = False
    return settings


def saved_folder(args: Any) -> Path | None:
    folders = [folder for folder in (args.resume, args.init_from, args.eval) if folder is not None]
    if len(folders) > 1 or "" in folders:
        raise CommandError("give one folder to one of --resume, --init-from and --eval")
    written = args.resume or args.eval
    if written and args.run_dir and Path(args.run_dir).resolve() != Path(written).resolve():
        raise CommandError(
            "--run-dir is for a new run: --resume and --eval write into the saved run's folder"
        )
    if folders and not os.path.isfile(os.path.join(folders[0], "checkpoint.pt")):
        raise CommandError(f"{folders[0]} is not a run folder, which would hold a readable checkpoint.pt")
    return Path(folders[0]) if folders else None


def apply_saved_run(script: Script, args: Any, given: set[str], folder: Path) -> Any:
    saved, asked = script.load_checkpoint(folder), to_plain(args)
    if not isinstance(saved.get("args"), dict):
        raise CommandError(f"{folder / 'checkpoint.pt'} is damaged: it lacks args")
    if args.resume and "mean_return" in saved:
        advice = "use --init-from, or resume its run"
        raise CommandError(f"resuming {folder} would overwrite that best policy: {advice}")
    if args.resume and (foreign := ", ".join(map(flag, sorted(saved["args"].keys() - asked.keys())))):
        copy = folder / saved["source"] if saved.get("source") else "the copy that wrote it"
        raise CommandError(f"this script cannot restore {foreign}: resume {folder} with {copy}")
    if not args.init_from:
        trust.check_links(folder)

    old, given = to_plain(to_args(saved["args"], type(args))), given | SOURCES | differing(args)
    if not args.resume:
        given |= FREE_SETTINGS - {"total_timesteps"}
    elif not device_works(old["device"]):
        given.add("device")
    merged = to_args(override(old, asked, given & asked.keys(), folder / "checkpoint.pt"), type(args))

    new = to_plain(merged)
    changed = {name for name in old if old[name] != new[name]} - SOURCES - FREE_SETTINGS
    for name in sorted(changed & FITTED_SETTINGS) if args.init_from else []:
        raise CommandError(f"{flag(name)} cannot change: the weights in {folder} expect {old[name]}")
    refused = changed - ({"seed", *ENV_SETTINGS} if args.eval else set())
    if refused and not args.init_from:
        changes = ", ".join(f"{flag(name)} from {old[name]} to {new[name]}" for name in sorted(refused))
        raise CommandError(f"a saved run cannot change {changes}; use --init-from to start a new run from it")
    return merged


def is_own_env(saved: dict[str, Any], args: Any) -> bool:
    then, now = to_plain(to_args(saved["args"], type(args))), to_plain(args)
    return all(then.get(name) == now.get(name) for name in ENV_SETTINGS)


def check_optional(args: Any) -> None:
    if not 0 <= args.eval_every < 2**63:
        raise CommandError(f"--eval-every must be finite and 0 or more, not {args.eval_every}")
    for name, value in vars(args).items():
        if isinstance(value, float) and value != value:
            raise CommandError(f"{flag(name)} must be finite, not {value}")
    if args.eval_episodes == 0 and (args.eval or args.capture_video or args.eval_every):
        raise CommandError(
            "--eval-episodes 0 leaves nothing for --eval, --eval-every or --capture-video to do"
        )
    if args.stop_at_return is not None and not args.eval_every:
        raise CommandError("--stop-at-return needs --eval-every, whose evaluations it watches")


def device_works(device: str) -> bool:
    with suppress(RuntimeError, AssertionError, ImportError):
        return torch.zeros(1, device=device).item() == 0
    return False
