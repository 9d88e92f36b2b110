"""Keeping a run's CSV logs fit for more rows, though someone opens them and saves them again."""

import csv
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onefile_rl.console import CommandError, notify
from onefile_rl.folders.logs import read_table
from onefile_rl.protocol import Script

COLUMNS = {
    "episodes.csv": ("return", "length"),
    "evaluations.csv": ("mean_return", "std_return"),
}


class GrowingLogs:
    def __init__(self, script: Script, folder: Path) -> None:
        self.script, self.folder = script, folder
        self.as_left: dict[str, tuple] = {}

    def rewind(self, step: int) -> None:
        """Drop the rows that came after the checkpoint. If one log cannot be read, none is changed."""
        names = [name for name in COLUMNS if name == "episodes.csv" or (self.folder / name).exists()]
        for name, content in {name: self.tidied(name, step) for name in names}.items():
            self.script.write_atomically(self.folder / name, content)

    def tidied(self, name: str, last_step: float) -> bytes:
        """In our own form. Columns that someone added stay."""
        path, columns = self.folder / name, COLUMNS[name]
        added, rows = read_table(path, columns) if path.exists() else ([], [])
        tidy = io.StringIO()
        kept = [[row.step, *row.cells] for row in rows if row.step <= last_step]
        csv.writer(tidy, lineterminator="\n").writerows([["global_step", *columns, *added], *kept])
        return tidy.getvalue().encode(errors="surrogateescape")

    def stamp(self, name: str) -> tuple:
        with suppress(FileNotFoundError):
            status = (self.folder / name).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()

    @contextmanager
    def appending(self, name: str) -> Iterator[None]:
        if self.stamp(name) != self.as_left.get(name):
            if not self.folder.is_dir():
                raise CommandError(f"cannot write {self.folder}, which was removed while in use")
            try:
                self.script.write_atomically(self.folder / name, self.tidied(name, math.inf))
            except CommandError as error:
                notify(f"{error}; new rows go at its end")
                with (self.folder / name).open("a") as file:
                    file.write("\n")
        yield
        self.as_left[name] = self.stamp(name)

    def append(self, name: str, row: list[float]) -> None:
        with self.appending(name), (self.folder / name).open("a") as file:
            file.write(",".join(map(str, row)) + "\n")
