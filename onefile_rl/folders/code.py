"""Which code made a run. Sources are only read and parsed, never executed."""

import ast
import hashlib
import re
import warnings
from collections import defaultdict
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from onefile_rl.console import CommandError


class Source(NamedTuple):
    step: int  # from which this code trained the run
    path: Path
    digest: str


@lru_cache(maxsize=64)  # a sweep's runs all hold the same text
def digest(source: str) -> str:
    """Twelve hex digits, the same for texts that differ only in comments, docstrings and layout."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for an invalid escape
            essence = outline(ast.parse(source.removeprefix("\ufeff")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # such as a newer Python's syntax
        essence = ascii(source)
    return hashlib.sha256(essence.encode()).hexdigest()[:12]


def outline(node: Any) -> str:
    """As ast.dump, less what does nothing, and less the empty fields that each new Python adds."""
    if isinstance(node, list):
        return f"[{','.join(outline(part) for part in node if not does_nothing(part))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions put empty pieces in an f-string
        return "f" + outline([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = sorted((name, outline(value)) for name, value in ast.iter_fields(node) if value is not None)
        return f"{type(node).__name__}({','.join(f'{name}={text}' for name, text in fields if text != '[]')})"
    return ascii(node)


def does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def file_digest(path: Path) -> str:
    try:
        return digest(decode_source(path.read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def kept_source(folder: Path, name: Any) -> Path | None:
    """The file that a checkpoint's "source" names, if it is among those that the folder keeps."""
    files = (path for path in folder.glob("source/**/*") if path.is_file())
    return next((path for path in files if path.relative_to(folder).as_posix() == name), None)


def function_differs(name: str, path: Path, source: str) -> bool:
    """Between a kept script and this text. False where either cannot be read."""
    try:
        return outline_with_helpers(name, path.read_bytes()) != outline_with_helpers(name, source)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False


@lru_cache(maxsize=16)
def outline_with_helpers(name: str, source: str | bytes) -> frozenset[str]:
    """Every function or method of this name, and each global of the script that it leads to."""
    tree, definitions = ast.parse(source), defaultdict[str, list[ast.AST]](list)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name].append(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    definitions[getattr(part, "id", "")].append(node)
    pending: list[ast.AST] = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name]
    found, seen = set(), {"", "Args"}  # a run has its own settings, so their defaults do not matter
    while pending:
        found.add(outline(next_node := pending.pop()))
        used = {part.id for part in ast.walk(next_node) if isinstance(part, ast.Name)} - seen
        pending += [definition for other in used for definition in definitions[other]]
        seen |= used
    return frozenset(found)


def recorded(folder: Path, latest: Any = None) -> list[Source]:
    """The code that trained a run, in order, with an entry only where the code changed.

    Formats 1 and 2 record none, so there the list is empty or begins at the step of a resume.
    `latest` is the run's "source" setting. It only picks among the files that are found, and is never opened.
    """
    stages = [(0, folder / "source")]
    for later in sorted(folder.glob("source/from-step-*")):
        if numbered := re.fullmatch(r"from-step-(\d+)", later.name):
            stages.append((int(numbered[1]), later))

    def preference(path: Path) -> tuple[bool, bool, str]:
        return path.relative_to(folder).as_posix() != latest, path.suffix != ".py", path.name

    scripts = {}  # by step, so code that was replaced before it trained drops out
    for step, place in stages:
        if files := [path for path in place.glob("[!.]*") if path.is_file()]:
            scripts[step] = min(files, key=preference)
    sources: list[Source] = []
    for step, path in sorted(scripts.items()):
        source = Source(step, path, file_digest(path))
        if not sources or sources[-1].digest != source.digest:
            sources.append(source)
    return sources
