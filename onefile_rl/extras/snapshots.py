"""Copying a run's state, which happens after every update."""

from collections import OrderedDict
from copy import copy, deepcopy
from typing import Any

import numpy as np
from torch import Tensor


def copied(state: Any) -> Any:
    """As deepcopy, in a fifth of its time. NumPy's numbers become Python's, which a safe load accepts."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if isinstance(state, dict):
        result = copy(state) if type(state) is OrderedDict else {}  # a module's has its version attached
        result.update({key: copied(value) for key, value in state.items()})
        return result
    if type(state) in (list, tuple):
        return type(state)(map(copied, state))
    return state.item() if isinstance(state, np.generic) else deepcopy(state)
