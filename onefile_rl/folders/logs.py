"""Reading a run's CSV logs, also after a spreadsheet or an editor has saved them again."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from onefile_rl.console import CommandError, notify

# A row that has the step column's name as one cell, which a title does not.
HEADER = re.compile(r"""(^|[,;\t|])[ "']*global[_ ]step[ "']*([,;\t|]|$)""", re.IGNORECASE)
# Not 1.000, which is a thousand in much of the world, nor 1.2E+06, which a spreadsheet has rounded.
STEP = re.compile(r"(\d+)(?:\.00?)?")


def read_log(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps, in order, and the named column's value at each."""
    # Every cell that is read is ASCII, so other bytes can only be in a title or a remark.
    lines = path.read_text("utf-8-sig", errors="replace").split("\n")
    try:
        rows = sorted(read_rows(lines, column))
    except (ValueError, csv.Error) as error:
        raise CommandError(f"cannot read {path}: {error}") from error
    if repeats := len(rows) - len(set(rows)):
        notify(f"{path} has {repeats} rows that repeat another, and each is counted")
    return np.array([step for step, _ in rows], int), np.array([value for _, value in rows])


def read_rows(lines: list[str], column: str) -> list[tuple[int, float]]:
    if not any(lines):  # a run that has only just begun
        return []
    start = next((i for i, line in enumerate(lines) if HEADER.search(line)), None)
    if start is None:
        raise ValueError("no row names a global_step column; save it as UTF-8 CSV, with its header")
    separator = csv.Sniffer().sniff(lines[start], ",;\t|").delimiter
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    names = [name.strip().lower().replace(" ", "_") for name in next(reader)]
    for name in ("global_step", column):
        if names.count(name) != 1:
            raise ValueError(f"line {start + 1} must name one {name} column, and has {names.count(name)}")
    at_step, at_value = names.index("global_step"), names.index(column)
    width = max(i for i, name in enumerate(names) if name) + 1

    rows = []
    for cells in reader:
        line = start + reader.line_num
        if not "".join(cells).strip() or (line == len(lines) and len(cells) < min(width, 3)):
            continue  # an empty row, or the last one while a run is still writing it
        if len(cells) < max(at_step + 1, at_value + 1, min(width, 3)) or "".join(cells[width:]).strip():
            raise ValueError(f"line {line} has {len(cells)} cells, and the header has {width}")
        if not (step := STEP.fullmatch(cells[at_step].strip())):
            raise ValueError(f"line {line}: global_step is {cells[at_step]!r}, not a plain whole number")
        rows.append((int(step[1]), to_number(cells[at_value], f"line {line}: {column}")))
    return rows


def to_number(cell: str, place: str) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{place} is {cell!r}, not a plain number such as -1234.5")
