"""--compile."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Compiler:
    def __init__(self, agent: Any, optimizer: Any, args: Any) -> None: ...

    def faster(self, function: Callable) -> Callable:
        raise NotImplementedError

    def paused(self) -> AbstractContextManager:
        return nullcontext()

    def close(self) -> None: ...
