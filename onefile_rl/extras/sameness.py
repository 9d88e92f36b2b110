"""Differences from a run's own code that its saved answers cannot show, found in the source that it keeps."""

from pathlib import Path
from typing import Any

import torch

from onefile_rl.console import CommandError
from onefile_rl.folders import code
from onefile_rl.protocol import Script


def copy_with_other(name: str, script: Script, saved: dict[str, Any], folder: Path) -> Path | None:
    """The run's kept script, if its function of this name differs from the running script's."""
    kept = code.kept_source(folder, saved.get("source"))
    return kept if kept and code.function_differs(name, kept, script.SOURCE) else None


def check_noise(script: Script, policy: Any, saved: dict[str, Any], folder: Path) -> None:
    """A redraw alone would not do, since another machine's torch may draw other numbers from one state."""
    if saved["samples"] and (kept := copy_with_other("draw_noise", script, saved, folder)):
        obs, noise, _ = saved["samples"]
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(saved["rng"])
            redrawn = policy.agent.draw_noise(len(obs))
        if redrawn.shape != noise.shape or not torch.allclose(redrawn, noise, 1e-4, 1e-5):
            raise CommandError(f"this code samples otherwise than the policy saved in {folder}: use {kept}")
