"""`onefile-rl report`, from a clone in which the package is not installed.

python benchmarks/report.py benchmarks/results/scores.jsonl --plot curves.png
"""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

from onefile_rl.report.command import Args, main
from onefile_rl.report.plots import plot
from onefile_rl.report.summaries import INCIDENTAL, Summary, group, interval, load, summarize
from onefile_rl.report.tables import literal, markdown, movement_table, number, table

__all__ = [
    "INCIDENTAL", "Args", "Summary", "group", "interval", "literal", "load", "main", "markdown",
    "movement_table", "number", "plot", "summarize", "table",
]  # fmt: skip

if __name__ == "__main__":
    main()
