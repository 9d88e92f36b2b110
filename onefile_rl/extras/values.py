"""Settings as files hold them, and back again in the types that a script's Args declares."""

import inspect
import json
import os
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from onefile_rl.console import CommandError

JSON_TYPES = (int, bool, float, str, dict, list, tuple, NoneType)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def to_plain(args: Any) -> dict[str, Any]:
    """As the script's `plain`, but refusing what could not be read back."""

    def simplify(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return value.value if isinstance(value, Enum) else os.fspath(value)

    settings = asdict(args)
    for name, value in settings.items():
        try:
            settings[name] = json.loads(json.dumps(value, default=simplify))
        except TypeError as error:
            raise CommandError(
                f"settings must be plain numbers, text, lists or dicts: {name}={value}"
            ) from error
    return settings


def to_args(settings: dict[str, Any], kind: Any) -> Any:
    """A setting that is missing, such as one newer than a saved run, takes its default."""
    values, hints = {}, get_type_hints(kind)
    for setting in fields(kind):
        name, value = setting.name, settings.get(setting.name, setting.default)
        if setting.init and value is not setting.default:
            try:
                is_default = repr(value) == repr(setting.default)  # which need not be of the declared type
                values[name] = value if is_default else as_type(value, hints[name])
            except (TypeError, ValueError, OverflowError) as error:
                expected = inspect.formatannotation(hints[name])
                raise CommandError(f"{flag(name)} must be {expected}, not {value!r}") from error
    return kind(**values)


def as_type(value: Any, hint: Any) -> Any:
    kind, options = get_origin(hint) or hint, get_args(hint)
    if kind in (UnionType, Union):
        for option in options:
            with suppress(TypeError, ValueError):
                return as_type(value, option)
    elif is_dataclass(kind):
        return to_args(dict(value), kind)
    elif isinstance(kind, type) and issubclass(kind, Enum):
        return next((member for member in kind if value in (member.name, str(member))), None) or kind(value)
    elif isinstance(kind, type) and issubclass(kind, Path):
        return kind(value)
    elif kind in (tuple, list) and isinstance(value, list | tuple):
        item = options[0] if len(set(options) - {...}) == 1 else Any
        return kind(as_type(part, item) for part in value)
    elif kind in (int, bool) and kind(value) == value:
        return kind(value)
    elif kind is Literal:
        return options[options.index(value)]
    elif kind not in JSON_TYPES or isinstance(value, int | float if kind is float else kind):
        return value
    raise ValueError(value)
