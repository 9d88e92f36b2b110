"""Reading a run's TensorBoard charts."""

import logging
from pathlib import Path

import numpy as np

from onefile_rl.console import CommandError


def read_charts(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each chart's steps, in order, and values, without what a resume has dropped."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it takes every resume for a crash
    try:
        events = EventAccumulator(str(folder.resolve()), size_guidance={"scalars": 0}).Reload()
    except Exception as error:  # damaged files raise errors of every type
        raise CommandError(f"cannot read the charts of {folder}: {error}") from error
    charts = {}
    for tag in events.Tags()["scalars"]:
        if points := sorted(events.Scalars(tag), key=lambda point: point.step):
            charts[tag] = np.array([p.step for p in points]), np.array([p.value for p in points])
    return charts
