"""The wheel is built, installed in a venv of its own, and trained from, away from the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import gymnasium as gym
import torch

import ppo_atari
from helpers import ALL, ROOT, checkpoint, each, flags

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Runs each command line, and imports torch only once.
IN_ONE_PROCESS = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code, end.code
print(sys.modules["ppo"].__file__)
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build_wheel():
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd(), cwd=ROOT)
    (wheel,) = Path.cwd().glob("onefile_rl-*.whl")
    return wheel


def install(requirement, name="venv"):
    """Into a new venv. Returns its folders of commands and of packages."""
    venv.create(name, symlinks=True)
    commands, (packages,) = Path.cwd() / name / "bin", Path.cwd().glob(f"{name}/lib/*/site-packages")
    # Borrow the libraries that are here already, rather than download torch again.
    (packages / "libraries.pth").write_text(str(Path(torch.__file__).parents[1]))
    run(commands / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)
    return commands, packages


def test_the_installed_wheel_trains_with_every_command():
    wheel = build_wheel()
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [*ROOT.glob("onefile_rl/**/*.py"), *ROOT.glob("onefile_rl/presets/*/*.toml")]
    package = {path.relative_to(ROOT).as_posix() for path in sources}
    assert shipped == package | {f"{script.__name__}.py" for script in ALL}

    commands, packages = install(f"{wheel}[mujoco,atari,video,wandb]")
    launchers = {script.__name__: commands / script.__name__.replace("_", "-") for script in ALL}
    launchers["dppo"] = packages / "dppo.py"  # where `torchrun -m dppo` finds it
    lines = [[str(launchers[script.__name__]), *flags(script, run_dir=script.__name__)] for script in ALL]
    assert run(commands / "python", "-c", IN_ONE_PROCESS, json.dumps(lines)).endswith(f"{packages}/ppo.py\n")
    for name in launchers:
        assert checkpoint(name)["script"] == name and checkpoint(name)["global_step"] >= 128


@each(*ALL)
def test_the_header_names_what_the_default_run_needs(script):
    header = re.match(r"# /// script\n(.*?)# ///\n", Path(script.__file__).read_text(), re.DOTALL)[1]
    declared = tomllib.loads(re.sub(r"^# ", "", header, flags=re.MULTILINE))
    needed = [name for name in PROJECT["dependencies"] if not name.startswith(("scipy", "filelock"))]
    if script is ppo_atari:
        needed = needed + PROJECT["optional-dependencies"]["atari"]
    elif "mujoco" in gym.spec(script.Args().env_id).entry_point:
        needed = [name.replace("gymnasium", "gymnasium[mujoco]") for name in needed]
    assert declared["requires-python"] == PROJECT["requires-python"]
    # An extra that only the docstring's other commands need is welcome.
    assert all({name, name.replace(">=", "[mujoco]>=")} & set(declared["dependencies"]) for name in needed)
