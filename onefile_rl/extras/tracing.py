"""Turn a function of an agent, with any backward pass in it, into one call of C++.

This leans on private parts of torch. So a graph must first agree with the function, and whoever
traces must be ready for any error.
"""

from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Kernel = Callable[[list[Tensor]], list[Tensor]]


def tensors_in(inputs: Iterable) -> list[Tensor]:
    """The leaves that pytree would give, less the settings, in a fraction of its time."""
    tensors = []
    for part in inputs.values() if isinstance(inputs, dict) else inputs:
        if isinstance(part, Tensor):
            tensors.append(part.contiguous())
        elif isinstance(part, tuple | list | dict):
            tensors += tensors_in(part)
        elif not is_dataclass(part):
            raise TypeError(f"a graph cannot take a {type(part).__name__}")
    return tensors


def small_addmm(bias: Tensor, rows: Tensor, weight: Tensor, **scales: float) -> Any:
    """A linear layer on a few rows, as loops that fuse with their neighbours. BLAS takes longer to start."""
    if scales or len(rows) > 8 or weight.numel() > 20_000:
        return NotImplemented
    return bias + (rows[:, None] * weight.T).sum(2)


def build_kernel(function: Callable, examples: Any) -> Kernel:
    make_fx = import_module("torch.fx.experimental.proxy_tensor").make_fx
    inductor, kernels = import_module("torch._inductor.compile_fx"), []
    traced = make_fx(function, {torch.ops.aten.addmm.default: small_addmm}, "fake")(*examples)
    signature = (len(examples), len(traced.graph.output_node().args[0]))

    def keep_kernel(module: Any, inputs: list, **named: Any) -> Any:
        is_plain = (len(inputs), len(module.graph.output_node().args[0])) == signature
        kernel = inductor.compile_fx_inner(module, inputs, **named)
        kernels.extend([kernel.current_callable] * is_plain)
        return kernel

    options = dict.fromkeys(("cpp_wrapper", "fallback_random", "cpp.use_decompose_tanh"), True)
    with torch._functorch.config.patch(enable_autograd_cache=False):  # or the kernel would not pass by us
        wrapped = inductor.compile_fx(traced, examples, keep_kernel, options | {"size_asserts": False})
    # torch's wrappers take longer than a small kernel, and only a graph that they have reshaped needs them.
    return kernels[0] if kernels else lambda tensors: wrapped(*tensors)


def check_agreement(function: Callable, kernel: Kernel, examples: list[Tensor], tolerance: float) -> None:
    """Each runs on copies, and from the same point of the random stream, which stays where it was."""
    with torch.random.fork_rng(devices=[]):
        expected = function(*[tensor.clone() for tensor in examples])
    with torch.random.fork_rng(devices=[]):
        found = kernel([tensor.clone() for tensor in examples])
    for ours, theirs in zip(found, expected, strict=True):
        error, size = (ours.double() - theirs.double()).nan_to_num().norm(), theirs.double().norm()
        if error > tolerance * (size + 0.01) or not torch.equal(ours.isnan(), theirs.isnan()):
            raise RuntimeError("the traced graph gave another result than the code")


def trace(function: Callable, agent: nn.Module, inputs: tuple, tolerance: float) -> Callable:
    """`function(agent, *inputs)`, as a function of `tensors_in(inputs)`."""
    if not next(agent.parameters()).is_cpu:
        raise RuntimeError("tracing is for the CPU")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise RuntimeError("a graph cannot exchange gradients")
    weights: dict[str, Tensor] = dict(agent.named_parameters()) | dict(agent.named_buffers())
    leaves, layout = pytree.tree_flatten(inputs)
    learns, results, learners = torch.is_grad_enabled(), [], list[Tensor]()

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        own = {name: next(given).detach().requires_grad_(w.requires_grad) for name, w in weights.items()}
        rebuilt = layout.unflatten([next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        with torch.nn.utils.stateless._reparametrize_module(agent, own, tie_weights=True):
            outputs, shape = pytree.tree_flatten(function(agent, *rebuilt))
        results.append(shape)
        gradients = {name: weight.grad for name, weight in own.items() if weight.grad is not None}
        learners[:] = [weights[name] for name in gradients]
        return [tensor.clone() for tensor in (*gradients.values(), *outputs)]

    with torch.inference_mode(False), torch.set_grad_enabled(learns):
        state = [weight.detach() for weight in weights.values()]
        examples = state + [tensor.clone() for tensor in tensors_in(inputs)]
        kernel = build_kernel(on_tensors, examples)
        check_agreement(on_tensors, kernel, examples, tolerance)

    def run(tensors: list[Tensor]) -> Any:
        outputs = kernel(state + tensors)
        for weight, gradient in zip(learners, outputs, strict=False):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return results[0].unflatten(outputs[len(learners) :])

    is_one_tensor = results[0].is_leaf() and not learners  # as an action is, where every call counts
    return (lambda tensors: kernel(state + tensors)[0]) if is_one_tensor else run
