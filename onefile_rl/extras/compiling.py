"""--compile: run an agent's gradient and passes as traced graphs, or else the next best way.

The script's own functions are what is traced, so a user's edits are what runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from inspect import unwrap
from operator import getitem
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from onefile_rl.console import notify
from onefile_rl.extras import quick_adam, tracing

PASSES = ("act", "forward", "value")


class Constants:
    """What a graph holds fixed: Python's numbers, and where the weights lie."""

    def __init__(self, function: Callable, agent: nn.Module, args: Any) -> None:
        scopes = [unwrap(function).__globals__, vars(args), *map(vars, agent.modules())]
        numbers = [(s, key) for s in scopes for key in s if type(s[key]) in (int, float, bool, NoneType)]
        scopes = [scope for part in agent.modules() for scope in (part._parameters, part._buffers)]
        weights = [(scope, key) for scope in scopes for key in scope if scope[key] is not None]
        self.numbers, self.weights = list(zip(*numbers, strict=True)), list(zip(*weights, strict=True))
        self.first = self.read()

    def read(self) -> list[object]:
        return [*map(getitem, *self.numbers), *map(Tensor.data_ptr, map(getitem, *self.weights))]

    def check(self) -> None:
        if self.read() != self.first:
            raise RuntimeError("a number or a weight that the graph holds fixed has changed")


@cache  # wrapping anew for each update would cost a fifth of a small one's time
def torch_compiled(function: Callable) -> Callable:
    with suppress(AttributeError):  # torch 2.10 does without
        torch._dynamo.config.trace_autograd_ops = True  # so that backward() joins the same graph
    options: Any = {"triton.cudagraphs": True, "fallback_random": True}
    return torch.compile(function, dynamic=False, options=options)


class Compiler:
    def __init__(self, agent: Any, optimizer: Any, args: Any) -> None:
        self.agent, self.optimizer, self.args = agent, optimizer, args
        self.graphs: dict[tuple, Callable] = {}
        self.constants: dict[Callable, Constants] = {}
        self.fallback: Callable[[Callable], Callable] | None = None
        self.latest: Callable | None = None
        self.sizes_vary = False
        self.patches = {name: self.faster_pass(name) for name in PASSES if hasattr(agent, name)}
        self.patches["__getstate__"] = self.plain_state
        self.shortcuts = quick_adam.shortcuts(optimizer)
        vars(agent).update(self.patches)
        vars(optimizer).update(self.shortcuts)

    def faster(self, function: Callable) -> Callable:
        """A stand-in for `function(agent, ..., args)`."""
        if function not in self.constants:
            self.constants[function] = Constants(function, self.agent, self.args)
        return partial(self.learn, function)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, the agent's methods are its own."""
        removed = self.unpatch()
        try:
            yield
        finally:
            vars(self.agent).update(removed)
            self.latest = None

    def close(self) -> None:
        self.unpatch()
        for name in self.shortcuts:
            vars(self.optimizer).pop(name, None)

    def unpatch(self) -> dict[str, Callable]:
        return {name: vars(self.agent).pop(name) for name in self.patches if name in vars(self.agent)}

    def plain_state(self) -> dict[str, Any]:
        """A copy of the agent has weights of its own, so it gets none of these graphs."""
        with self.paused():
            return self.agent.__getstate__()

    def learn(self, function: Callable, agent: Any, *inputs: Any) -> Any:
        # A float becomes a tensor, or each new value of an annealed one would be compiled anew.
        inputs = tuple(torch.tensor(x, device=self.args.device) if type(x) is float else x for x in inputs)
        if not self.fallback:
            try:
                self.check_constants(function)
                tensors = tracing.tensors_in(inputs)
                key = (function, *[(tensor.shape, tensor.dtype) for tensor in tensors])
                if key not in self.graphs and len(self.graphs) < 2:  # an uneven split gives two sizes
                    self.graphs[key] = self.trace(function, inputs)
            except Exception as error:  # whatever an edit does that cannot be traced
                self.fall_back(error)
            else:
                if key in self.graphs:
                    return self.graphs[key](tensors)
                if not self.sizes_vary:
                    notify("the minibatches keep changing size, so --compile cannot speed up the update")
                self.sizes_vary = True
                return function(agent, *inputs)
        assert self.fallback
        outputs = self.fallback(function)(agent, *inputs)
        return pytree.tree_map_only(Tensor, Tensor.clone, outputs)  # a CUDA graph reuses its outputs

    def faster_pass(self, name: str) -> Callable:
        """For calls with no gradient. Only the first shapes that a method meets are worth a graph."""
        method, traced = getattr(type(self.agent), name), []

        def stand_in(*inputs: Any, **named: Any) -> Any:
            if not (named or torch.is_grad_enabled()):
                try:
                    if self.latest is not method:  # once per rollout
                        self.check_constants(method)
                    tensors = tracing.tensors_in(inputs)
                    shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
                    if not traced:
                        traced.extend([shapes, self.trace(method, inputs)])
                except Exception as error:
                    self.fall_back(error)
                else:
                    if shapes == traced[0]:
                        return traced[1](tensors)
            return method(self.agent, *inputs, **named)

        return stand_in

    def check_constants(self, caller: Callable) -> None:
        self.latest = caller
        for constants in self.constants.values():
            constants.check()

    def trace(self, function: Callable, inputs: tuple) -> Callable:
        with self.paused():
            tolerance = 0.1 if vars(self.args).get("bf16") else 0.001
            return tracing.trace(function, self.agent, inputs, tolerance)

    def fall_back(self, error: Exception) -> None:
        self.unpatch()
        try:
            torch.compile(lambda x: x + 1)(torch.zeros(1, device=self.args.device))
        except RuntimeError:
            self.fallback = lambda function: function
            notify("--compile needs a working C++ compiler, or Triton on a GPU; training without it")
        else:
            self.fallback, reason = torch_compiled, str(error).strip().partition("\n")[0]
            notify(f"--compile is using torch.compile: {reason}")
