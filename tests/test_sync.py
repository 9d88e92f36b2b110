"""The scripts repeat each other by design, and tools/sync.py keeps the copies alike."""

import re
import shutil
from pathlib import Path

import pytest

import sync
from helpers import ALL, ROOT, each

FILES = ["ppo.py", *sync.COPIES]
SECTIONS = ["Settings", "Model", "Experience", "Learning", "Training", "Environments", "Runs"]


def checkout(*edits):
    Path("variants").mkdir()
    for name in [*FILES, "pyproject.toml"]:
        shutil.copy(ROOT / name, name)
    for name, old, new in edits:
        text = Path(name).read_text()
        assert text.count(old) == 1
        Path(name).write_text(text.replace(old, new))
    return Path.cwd()


def holding(text):
    return [name for name in FILES if text in Path(name).read_text()]


def test_no_copy_has_drifted():
    sync.main(check=True)


@each(*ALL)
def test_every_script_has_the_same_sections_in_order(script):
    sections = re.findall(r"^# ---- (\w+)", Path(script.__file__).read_text(), re.MULTILINE)
    assert [name for name in sections if name not in ("Workers", "Compiling")] == SECTIONS


def test_an_edit_at_home_reaches_every_copy_and_spares_their_own_lines():
    new_helper = "def _shout(text: str) -> str:\n    return string.capwords(text)\n\n\ndef flag("
    root = checkout(
        ("ppo.py", "def flag(", new_helper),
        ("ppo.py", "import sys\n", "import string\nimport sys\n"),
        ("ppo.py", "    quiet: bool", "    loud: bool = False  # a new flag\n    quiet: bool"),
        ("ppo.py", "self._noted.add(message)", "self._noted |= {message}"),
        ("ppo.py", "ratio = log_ratio.exp()", "ratio = torch.exp(log_ratio)"),
    )
    sync.main(root=root)
    assert holding("def _shout") == holding("import string") == holding("loud: bool") == FILES
    assert holding("self._noted |= {message}") == FILES
    assert holding("# Workers: once is enough") == ["variants/dppo.py", "ppo_atari.py"]
    assert {"ppo_continuous.py", "ppo_atari.py"} <= set(holding("ratio = torch.exp(log_ratio)"))
    sync.main(check=True, root=root)


def test_an_edit_to_a_copy_fails_the_check_with_a_diff(capsys):
    root = checkout(("trpo.py", 'f"note: {message}"', 'f"Note: {message}"'))
    with pytest.raises(SystemExit, match="drifted"):
        sync.main(check=True, root=root)
    assert '-    print(f"Note: {message}"' in capsys.readouterr().out and holding("Note: {") == ["trpo.py"]


def test_plumbing_that_only_a_copy_has_is_named_and_not_deleted():
    root = checkout(("trpo.py", "def flag(", "def stray() -> None:\n    pass\n\n\ndef flag("))
    with pytest.raises(SystemExit, match="trpo.py: its home has no stray"):
        sync.main(root=root)
    assert holding("def stray") == ["trpo.py"]
