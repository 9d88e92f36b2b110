"""Writing settings as a TOML file that a script's --config reads."""

from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from onefile_rl.console import notify
from onefile_rl.folders.runs import write_atomically


def spelt_out(value: Any) -> Any:
    """As --config reads None, which it does outside lists."""
    if isinstance(value, dict):
        return {name: spelt_out(part) for name, part in value.items()}
    return "None" if value is None else value


def holds_none(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(holds_none, parts))


def write_config(path: Path, settings: dict[str, Any], title: str) -> None:
    document = tomlkit.document().add(tomlkit.comment(title))
    for name, value in spelt_out(settings).items():
        if holds_none(value):
            warning = (
                f"TOML cannot hold the None in {name}, so give --{name.replace('_', '-')} beside this file"
            )
            document.add(tomlkit.comment(warning))
            notify(f"{path}: {warning}")
        else:
            document[name] = value
    content = tomlkit.dumps(document).encode()
    if path.exists() and path.read_bytes() != content:  # it may be another study's, or edited by hand
        earlier = next(
            old for n in count(1) if not (old := path.with_stem(f"earlier-{path.stem}-{n}")).exists()
        )
        path.replace(earlier)
        notify(f"the earlier {path.name} is now {earlier}")
    write_atomically(path, content)
