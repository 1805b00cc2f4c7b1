"""Turns torch code on small tensors into straight-line vector code, with one sample in each lane.

The code runs once on real tensors. Beside each tensor's storage lies an array of symbolic values, which every
operation updates. Views therefore need no translation: they are the same strides into that array.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm._kernels.compat import Interceptor
from divnorm._kernels.simd.builder import Builder
from divnorm._kernels.simd.operations import OPERATIONS, apply
from divnorm._kernels.simd.value import Value

Symbols = NDArray[np.object_]
"""Each is a `Value`, a Python number, or a function that loads a value where it is used."""

_REDUCTIONS = {"sum": "add", "amax": "maximum"}
_ROWS_AT_A_TIME = 20  # of a matrix product, so that its sums are independent and stay in registers


class Unroller(Interceptor):
    def __init__(self, k: Builder) -> None:
        super().__init__()
        self.k = k
        self.storages: dict[int, tuple[Tensor, Symbols]] = {}  # holding a tensor keeps its address its own

    def tensor(self, shape: Sequence[int], load: Callable[[int], Value]) -> Tensor:
        """A tensor whose element number i is `load(i)`."""
        tensor = torch.ones(shape, dtype=torch.float32, device="cpu")
        self._write(tensor, np.array([lambda i=i: load(i) for i in range(tensor.numel())]).reshape(shape))
        return tensor

    def values(self, tensor: Tensor) -> list[Value]:
        return [self._value(symbol) for symbol in self._read(tensor).flat]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        tensors = [x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Tensor)]
        is_constant = name.startswith("new_") or name.endswith("_like") or not any(map(self._is_symbolic, tensors))
        if is_constant or func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        operands = [self._read(arg) if isinstance(arg, Tensor | list) else arg for arg in args]
        result = func(*args, **kwargs)
        self._write(result, self._compute(name, operands, kwargs, result.dtype == torch.bool))
        return result

    def _compute(self, name: str, operands: list[Any], options: dict[str, Any], is_boolean: bool) -> Any:
        if name in ("cat", "stack"):
            return (np.concatenate if name == "cat" else np.stack)(*operands)
        if name in ("clone", "_to_copy"):
            return operands[0]
        if name == "addmm" and not options:
            return self._product(*operands)
        if name in _REDUCTIONS:
            symbols, axes = operands[:2]
            lines = np.moveaxis(symbols, axes, range(len(axes))).reshape(np.prod([symbols.shape[i] for i in axes]), -1)
            return np.array([reduce(OPERATIONS[_REDUCTIONS[name]], map(self._value, line)) for line in lines.T])
        if name not in OPERATIONS:
            raise NotImplementedError(f"{name} has no vector code.")

        def one(*symbols: Any) -> Value:
            return apply(self.k.zero, name, [x() if callable(x) else x for x in symbols], options, is_boolean)

        return np.frompyfunc(one, len(operands), 1)(*operands)

    def _product(self, start: Symbols, left: Symbols, right: Symbols) -> Symbols:
        sums, right = (np.frompyfunc(self._value, 1, 1)(x) for x in (start, right))
        sums = np.broadcast_to(sums, (len(left), right.shape[1])).copy()
        for first in range(0, len(left), _ROWS_AT_A_TIME):
            for (inner, column), factor in np.ndenumerate(right):
                for row in range(first, min(first + _ROWS_AT_A_TIME, len(left))):
                    sums[row, column] = factor.intrinsic("fmuladd", self._value(left[row, inner]), sums[row, column])
        return sums

    def _value(self, symbol: Any) -> Value:
        return symbol() if callable(symbol) else self.k.zero.like(symbol)

    def _is_symbolic(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.storages

    def _read(self, tensor: Any) -> Any:
        if isinstance(tensor, list):
            return [self._read(x) if isinstance(x, Tensor) else x for x in tensor]
        if not self._is_symbolic(tensor):
            return np.array(tensor.tolist(), float).astype(object).reshape(tensor.shape)
        return self.storages[tensor.untyped_storage().data_ptr()][1][_places(tensor).ravel()].reshape(tensor.shape)

    def _write(self, tensor: Tensor, symbols: Any) -> None:
        storage = tensor.untyped_storage()
        blank = tensor, np.empty(storage.nbytes() // tensor.itemsize, object)
        self.storages.setdefault(storage.data_ptr(), blank)[1][_places(tensor).ravel()] = np.ravel(symbols)


def _places(tensor: Tensor) -> NDArray[np.int64]:
    """Where each element lies in its storage."""
    steps = zip(np.indices(tensor.shape), tensor.stride(), strict=True)
    return np.asarray(tensor.storage_offset() + sum(index * stride for index, stride in steps))
