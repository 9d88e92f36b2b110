"""Lets torch trace a script's NumPy code, so that the file holds the user's normalizer and not ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Where torch has no function of a ufunc's name, or one that does something else.
RENAMED = {"power": "pow", "equal": "eq", "rint": "round", "invert": "bitwise_not"}


class Untraceable(Exception):
    """The script did something that a graph cannot hold."""


def torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def tensor_of(value: Any, dtype: Any = None) -> Tensor:
    if isinstance(value, Array):
        return value.tensor if dtype is None else value.tensor.to(torch_type(dtype))
    array = np.asarray(value, dtype)  # as a list, since torch would record an array with no contents
    return torch.tensor(array.tolist(), dtype=torch_type(array.dtype)).reshape(array.shape)


def common(*values: Any) -> list[Tensor]:
    """In the type that NumPy would give their mixture, which is often wider than torch's."""
    dtype = np.result_type(*(value.dtype if isinstance(value, Array) else value for value in values))
    return [tensor_of(value, dtype) for value in values]


class Array(NDArrayOperatorsMixin):
    """A tensor that answers to NumPy's calls, with NumPy's types."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tuple(tensor.shape), tensor.ndim
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, out: Any = (), **options: Any) -> Any:
        function = getattr(torch, RENAMED.get(ufunc.__name__, ufunc.__name__), None)
        if method != "__call__" or options or not function:
            raise Untraceable(f"np.{ufunc.__name__} cannot be traced")
        values = tuple(
            np.array(value) if isinstance(value, list | tuple | bool) else value for value in values
        )
        types = ufunc.resolve_dtypes((*(getattr(value, "dtype", type(value)) for value in values), None))
        result = function(*map(tensor_of, values, types))
        if out:  # as in `obs -= mean`
            out[0][...] = Array(result)
        return out[0] if out else Array(result)

    def __array_function__(self, function: Callable, _types: Any, values: tuple, options: dict) -> Any:
        name = function.__name__
        if name in ("concatenate", "stack"):
            return Array(getattr(torch, name)(common(*values[0]), *values[1:], **options))
        if name == "where":
            chosen, other = common(*values[1:])
            return Array(torch.where(tensor_of(values[0], bool), chosen, other))
        if name == "moveaxis":
            return Array(self.tensor.movedim(*values[1:], **options))
        if name not in vars(Array) or values[0] is not self:
            raise Untraceable(f"np.{name} cannot be traced")
        return getattr(self, name)(*values[1:], **options)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise Untraceable("making a new NumPy array of the inputs cannot be traced")

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Untraceable)(f"an array's {name} cannot be traced")

    def __bool__(self) -> bool:
        raise Untraceable("a branch on an array's values cannot be traced")

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> "Array":
        return Array(self.tensor[as_index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[as_index(index)] = tensor_of(value, self.dtype)

    def astype(self, dtype: Any, **_layout: Any) -> "Array":
        return Array(tensor_of(self, dtype).clone(memory_format=torch.contiguous_format))

    def copy(self) -> "Array":
        return Array(self.tensor.clone())

    def reshape(self, *shape: Any) -> "Array":
        return Array(self.tensor.reshape(*shape))

    def take(self, indices: Any, axis: int) -> "Array":
        return Array(self.tensor.index_select(axis, tensor_of(indices, np.int64)))

    def round(self, decimals: int = 0) -> Any:
        return np.rint(self * 10**decimals) / 10**decimals if decimals else np.rint(self)

    def clip(self, min: Any = None, max: Any = None) -> "Array":
        raised: Any = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def sum(self, axis: int, keepdims: bool = False) -> "Array":
        return Array(self.tensor.sum(axis, keepdims))

    def mean(self, axis: int, keepdims: bool = False) -> "Array":
        return self.sum(axis, keepdims) / self.shape[axis]


def as_index(index: Any) -> tuple:
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(tensor_of(part) if isinstance(part, Array | np.ndarray) else part for part in parts)


class KeepTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, values: tuple = (), options: Any = None) -> Any:
        return Array(values[0]) if function is Tensor.numpy else function(*values, **options or {})


@contextmanager
def numpy_as_tensors() -> Iterator[None]:
    """Within it, `tensor.numpy()` gives an Array and `torch.from_numpy` takes one."""
    with KeepTensors(), patch.object(torch, "from_numpy", tensor_of):  # a mode is not asked about this one
        yield
