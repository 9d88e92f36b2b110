"""A program written against a release keeps working.

released/ef5f705.json is that commit's interface. To record another release:

    python tests/test_released.py CHECKOUT_OF_THE_RELEASE > tests/released/COMMIT.json
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import pytest
import torch

FILES = ["ppo", "ppo_continuous", "ppo_atari", "trpo", "reinforce", "variants/dppo"]
FILES += ["benchmarks/sweep", "benchmarks/report"]
RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("released/*.json")}
each_file = pytest.mark.parametrize(
    "name, released",
    [
        pytest.param(*pair, id=f"{commit}-{pair[0]}")
        for commit in RELEASES
        for pair in RELEASES[commit].items()
    ],
)


def call_form(function):
    """Each parameter as [name, kind], then its default if it has one."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [re.sub(" at 0x\\w+", "", repr(p.default))])]
        for p in inspect.signature(function).parameters.values()
    ]


def defaults(module):
    """A default that depends on the machine is recorded only as being there."""
    return {
        field.name: repr(field.default) if field.default is not dataclasses.MISSING else None
        for field in dataclasses.fields(module.Args)
    }


def flags(module):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [module.__file__, "--help"])
        patch.setenv("COLUMNS", "400")
        with pytest.raises(SystemExit):
            module.main()
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text.getvalue())))


def record(module):
    names, calls = [], {}
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.Assign):
            names += [part.id for part in ast.walk(node.targets[0]) if isinstance(part, ast.Name)]
        elif isinstance(node, ast.FunctionDef):
            names.append(node.name)
            calls[node.name] = call_form(getattr(module, node.name))
        elif isinstance(node, ast.ClassDef):
            names.append(node.name)
            owner = getattr(module, node.name)
            if issubclass(owner, tuple) or (dataclasses.is_dataclass(owner) and "__new__" not in vars(owner)):
                calls[node.name] = call_form(owner)
            for method in (member.name for member in node.body if isinstance(member, ast.FunctionDef)):
                names.append(f"{node.name}.{method}")
                if method != "__new__" and callable(getattr(owner, method)):
                    calls[names[-1]] = call_form(getattr(owner, method))
    return {"names": names, "calls": calls, "defaults": defaults(module), "flags": flags(module)}


def find(module_name, name):
    found = importlib.import_module(module_name)
    for part in name.split("."):
        is_module = isinstance(found, type) and issubclass(found, torch.nn.Module)
        found = getattr(found, "forward" if is_module and part == "__call__" else part)
    return found


def accepts(now, released):
    """Whether every call that fitted the released form still fits, and means the same."""
    positional = [parameter for parameter in released if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    added = [parameter for parameter in now if parameter[0] not in [old[0] for old in released]]
    return (
        [parameter[0] for parameter in now[: len(positional)]] == [parameter[0] for parameter in positional]
        and all(any(parameter[: len(old)] == old for parameter in now) for old in released)
        and all(len(parameter) == 3 or parameter[1].startswith("VAR") for parameter in added)
    )


@each_file
def test_every_released_name_and_call_form_remains(name, released):
    for member in released["names"]:
        find(name, member)
    for member, form in released["calls"].items():
        assert accepts(call_form(find(name, member)), form), f"{member} took {form}"


@each_file
def test_every_released_setting_default_and_flag_remains(name, released):
    module = importlib.import_module(name)
    assert released["defaults"].items() <= defaults(module).items()
    assert set(released["flags"]) <= set(flags(module))


@pytest.mark.parametrize(
    "function, fits",
    [
        (lambda a, b=1, c=2: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda x, b=1: 0, False),
    ],
)
def test_a_call_form_may_only_gain_optional_parameters(function, fits):
    assert accepts(call_form(function), call_form(lambda a, b=1: 0)) == fits


if __name__ == "__main__":
    paths = [Path(sys.argv[1], file) for file in FILES]
    sys.path[:0] = [str(path.parent) for path in paths]
    interface = {path.name: record(importlib.import_module(path.name)) for path in paths}
    # One line for each entry, so that the file can be searched.
    print(re.sub(r"\n {4,}|\n {3}(?=\])", "", json.dumps(interface, indent=1)))
