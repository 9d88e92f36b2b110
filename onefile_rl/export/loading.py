"""Which script's code is exported. A run may be a stranger's, so it can choose only among ours."""

import ast
import shlex
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from onefile_rl import scripts
from onefile_rl.console import CommandError, notify
from onefile_rl.folders import code, runs


def load_policy(folder: Path, checkpoint: dict[str, Any], copy: Path | None) -> Any:
    kept, name = kept_source(folder), checkpoint["script"]
    advice = "give the copy that trained it with --script"
    if kept:
        advice += f", or if you trust the run, use --script {shlex.quote(str(kept))}"
    else:  # an older run says so only by the name that a sweep gave its folder
        name = (
            runs.copied_script(folder.resolve().parent if folder.resolve().name == "best" else folder) or name
        )
    if not copy and name not in scripts.KNOWN:
        raise CommandError(f"{folder} was trained by {name}.py: {advice}")

    script = scripts.load(path := scripts.find(copy) if copy else scripts.ours(name))
    # The checkpoint's few samples would miss an edit that shows only on rare observations.
    edit = kept and name == script.SCRIPT and first_difference(kept, script.SOURCE, "Policy")
    if edit and not copy:
        raise CommandError(f"{folder} was trained with another {edit} than {path.name}'s: {advice}")
    try:
        policy = script.load_policy(folder)
    except script.RunError as error:
        raise CommandError(f"{error}{'' if copy else ' (an edited script needs --script)'}") from error
    if added := set(checkpoint["args"]) - {field.name for field in fields(script.Args)}:
        raise CommandError(f"{folder} has the setting {min(added)}, and {path.name} does not: {advice}")

    if edit:
        notify(f"{edit} has changed since {kept} trained the run, and the file follows {path}")
    if wrappers := checkpoint["args"].get("wrappers"):
        notify(f"the run's wrappers are not in the file, so keep them around the env: {' '.join(wrappers)}")
    stock = scripts.ours(name).read_text("utf-8") if name in scripts.KNOWN else None
    if kept and stock and code.function_differs("make_env", kept, stock):
        notify(f"make_env is not in the file, so keep around the env whatever it adds in {kept}")
    return policy


def kept_source(folder: Path) -> Path | None:
    latest = None
    with suppress(CommandError):
        latest = runs.read_json(folder / "config.json", "source")["source"]
    sources = code.recorded(folder, latest)
    return code.kept_source(folder, latest) or (sources[-1].path if sources else None)


def first_difference(kept: Path, source: str, root: str) -> str | None:
    """The name of a definition that `root` depends on, and that differs between the two texts."""
    try:
        then, now = (definitions(ast.parse(text), root) for text in (kept.read_bytes(), source))
    except (SyntaxError, ValueError):  # such as a newer Python's
        return "script"
    return next((name for name in then | now if then.get(name) != now.get(name)), None)


def definitions(tree: ast.Module, root: str) -> dict[str, str]:
    found, names = {}, [root]
    for name in names:  # which grows as it goes
        nodes = [node for node in tree.body if name in defined_by(node)]
        if nodes:
            found[name] = code.outline(nodes)
        used = {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}
        names += sorted(used - {*names, "Args", "extras"})  # the run saves its settings
    return found


def defined_by(node: ast.stmt) -> set[str]:
    """An assignment counts for all that its target names, as `Agent.act = mine` does for Agent."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    targets = [part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store)]
    return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
