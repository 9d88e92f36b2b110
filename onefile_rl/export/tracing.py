"""Recording a policy with torch.export. A failure names the line of the user's that caused it."""

import inspect
import io
import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from onefile_rl.console import CommandError
from onefile_rl.export.arrays import Untraceable, numpy_as_tensors, tensor_of
from onefile_rl.export.examples import Inputs
from onefile_rl.export.graphs import Graph
from onefile_rl.export.noise import agent_noise

LIBRARIES = (Path(np.__file__).parents[1], Path(torch.__file__).parents[1], Path(re.__file__).parents[1])
PACKAGE = Path(__file__).parents[1]


class Exported(nn.Module):
    """`noise` is a buffer, so that a caller who wants the deterministic actions need not give any."""

    def __init__(self, graph: Graph, names: list[str], noise_width: int) -> None:
        super().__init__()
        self.graph, self.names, self.agent = graph, names, graph.policy.agent
        self.noise = nn.Buffer(torch.zeros(1, noise_width)) if noise_width else None

    def forward(self, *inputs: Tensor) -> Any:
        size, noise = inputs[0].shape[0], torch.zeros(1)
        with Lines(size), numpy_as_tensors():
            if self.noise is not None:
                noise = agent_noise(self.agent, self.noise.expand(size, -1))
            given = dict(zip(self.names, inputs, strict=True))
            outputs = tuple(map(tensor_of, self.graph.act(given, noise)))
        return outputs if len(outputs) > 1 else outputs[0]


class Lines(TorchFunctionMode):
    """Marks each operation with the user's line, and stops at the line that fixes the batch's size."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size, self.is_free = size, isinstance(size, torch.SymInt)

    def __torch_function__(self, function: Any, _types: Any, values: tuple = (), options: Any = None) -> Any:
        stack = traceback.walk_stack(inspect.currentframe())
        within = takewhile(lambda place: place[0].f_code is not Exported.forward.__code__, stack)
        with annotate({"line": own_line(within)}):
            result = function(*values, **options or {})
        if self.is_free and (is_concrete_int(self.size) or isinstance(result, torch.SymInt)):
            raise Untraceable("len() or int() of the batch's size fixes it; x.shape[0] does not")
        return result


def own_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these that is neither a library's nor this package's."""
    for frame, number in frames:
        if is_own(file := frame.f_code.co_filename):
            return f"{file}, line {number}: {linecache.getline(file, number).strip()}"
    return ""


@cache
def is_own(file: str) -> bool:
    return Path(file).is_file() and not any(map(Path(file).is_relative_to, (*LIBRARIES, PACKAGE)))


def batch_axes(inputs: Inputs) -> tuple:
    return (({0: torch.export.Dim("batch", min=1)},) * len(inputs),)


def trace(module: Exported, examples: Inputs) -> torch.export.ExportedProgram:
    pair = tuple(part[[0, -1]] for part in examples.values())  # one row would fix the batch's size
    with torch.no_grad(), preserve_node_meta():
        program = torch.export.export(module, pair, dynamic_shapes=batch_axes(examples))
    for node in program.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and draws(node):
            raise refusal(
                "only Agent.draw_noise may draw, with torch's rand, randn or exponential_", line_of(node)
            )
    return program


def draws(node: torch.fx.Node) -> bool:
    return not re.search("dropout|attention|lstm|gru|rnn|rrelu", str(node.target))  # in eval mode


def line_of(node: torch.fx.Node) -> str:
    return node.meta.get("custom", {}).get("line", "")


def refusal(reason: str, line: str) -> CommandError:
    return CommandError(f"torch cannot export this policy: {reason}" + (f" ({line})" if line else ""))


@contextmanager
def explained() -> Iterator[None]:
    """The exporters warn about their own internals, and fail with pages of text."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except CommandError:
        raise
    except Exception as error:  # each stage has types of its own
        cause: BaseException = error
        frames = list(traceback.walk_tb(error.__traceback__))
        while cause.__cause__:
            cause = cause.__cause__
            frames += traceback.walk_tb(cause.__traceback__)
        nodes = [x for frame, _ in frames for x in frame.f_locals.values() if isinstance(x, torch.fx.Node)]
        line = own_line(reversed(frames)) or next(filter(None, map(line_of, nodes[::-1])), "")
        reason = str(cause).strip().partition("\n")[0].partition(". ")[0]
        kind = "" if isinstance(cause, Untraceable) else f"{type(cause).__name__}: "
        raise refusal(kind + reason, line) from error
    finally:
        logging.disable(logging.NOTSET)
