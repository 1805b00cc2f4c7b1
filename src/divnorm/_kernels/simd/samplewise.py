"""Compiling torch code for one sample into a kernel that runs it on many, with one in each element of a SIMD vector.

The code runs once on small real tensors. Beside each tensor's storage lies an array of symbolic values, which every
operation updates. Views therefore need no translation, since they are the same strides into that array. The result is
straight-line vector code with no tensors in between.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm._kernels import checks
from divnorm._kernels.compat import DispatchMode
from divnorm._kernels.simd.builder import Builder, Pointer, Value, lanes_of
from divnorm._kernels.simd.operations import OPERATIONS, apply_operation
from divnorm._kernels.simd.runtime import KernelArgs, count_workers, empty, function_identity, launch

_SymbolArray = NDArray[np.object_]
"""An array whose elements are `Value`s, Python numbers, or functions that load a value where it is used."""

_LANES = lanes_of(torch.float32)
_REDUCTIONS = {"sum": "add", "amax": "maximum"}
_MATMUL_BLOCK_ROWS = 20  # The sums of this many rows are independent of each other, and stay in registers.


class _SamplewiseVariant(NamedTuple):
    """The function, its settings and its input shapes, which together identify a kernel that `samplewise` compiles."""

    function: Callable[..., Tensor]
    settings: Hashable
    shared_shapes: tuple[tuple[int, ...], ...]
    input_features: tuple[int, ...]
    varies_by_column: tuple[bool, ...]
    """For each input, this says whether it has a last axis of its own or is broadcast along it."""
    needs_mask: bool

    def __repr__(self) -> str:
        return repr(self._asdict() | {"function": function_identity(self.function)})


def samplewise(
    function: Callable[..., Tensor],
    settings: Hashable,
    shared: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    compiled: bool,
) -> Tensor:
    """Compute `function(settings, *shared, *inputs)` in float32, for a function that treats each sample separately.

    The inputs and the result are `[features, planes, rows, columns]`. The last three axes index the samples, and
    broadcast. If `compiled` is set, the function runs as a kernel and has no gradients. It must then depend on nothing
    but its arguments, and the kernel's code grows with the arithmetic for one sample.
    """
    shared = [x.float() for x in shared]
    inputs = [x.float() for x in inputs]
    if compiled:
        variant = _SamplewiseVariant(
            function,
            settings,
            shared_shapes=tuple(tuple(x.shape) for x in shared),
            input_features=tuple(len(x) for x in inputs),
            varies_by_column=tuple(x.shape[-1] > 1 for x in inputs),
            needs_mask=max(x.shape[-1] for x in inputs) % _LANES > 0,
        )
        if checks.passes(function, variant, partial(_trial, variant, shared, inputs)):
            return _run_kernel(variant, shared, inputs)
    return _run_in_torch(function, settings, shared, inputs)


def _run_in_torch(function: Callable[..., Tensor], settings: Hashable, shared: Sequence[Tensor], inputs: Any) -> Tensor:
    samples = torch.broadcast_shapes(*(x.shape[1:] for x in inputs))
    return function(settings, *shared, *(x.expand(-1, *samples) for x in inputs))


def _trial(variant: _SamplewiseVariant, shared: Sequence[Tensor], inputs: Sequence[Tensor]) -> checks.KernelTrial:
    """Build the small problem on which a function that `samplewise` compiled is checked against plain torch.

    It uses the first few real samples, since only the caller knows what inputs are valid.
    """
    first_samples = [x.detach()[:, :2, :2, : 16 * _LANES + x.shape[-1] % _LANES] for x in inputs]
    return checks.KernelTrial(
        draw_inputs=lambda generator: first_samples,
        kernel=lambda samples: [_run_kernel(variant, shared, samples)],
        reference=lambda samples: [_run_in_torch(variant.function, variant.settings, shared, samples)],
    )


def _run_kernel(variant: _SamplewiseVariant, shared: Sequence[Tensor], inputs: Any) -> Tensor:
    """Run `variant.function` as a compiled kernel on all samples, and return `[features, planes, rows, columns]`."""
    planes, rows, columns = (max(x.shape[axis] for x in inputs) for axis in (1, 2, 3))
    inputs = [x.detach().contiguous() for x in inputs]
    result = empty((_result_features(variant), planes, rows, columns), torch.float32)
    arguments: dict[str, Tensor | int] = {f"shared{i}": x.detach().contiguous() for i, x in enumerate(shared)}
    for i, x in enumerate(inputs):
        strides = x.expand(-1, planes, rows, columns).stride()
        arguments |= {f"input{i}": x, **{f"stride{i}_{axis}": strides[axis] for axis in range(3)}}
    lines = planes * rows
    workers = count_workers(lines, 16 * lines * columns)
    launch(
        _kernel, variant, torch.float32, workers, result=result, lines=lines, rows=rows, columns=columns, **arguments
    )
    return result


@cache
def _result_features(variant: _SamplewiseVariant) -> int:
    """Return how many numbers `variant.function` computes for each sample, by running it on one sample of ones."""
    shapes = *variant.shared_shapes, *((features, 1) for features in variant.input_features)
    return len(variant.function(variant.settings, *(torch.ones(shape, dtype=torch.float32) for shape in shapes)))


def _load_broadcast(start: Pointer, offset: int) -> Value:
    return start.k.broadcast(start[offset])


def _kernel(k: Builder, variant: _SamplewiseVariant, args: KernelArgs) -> None:
    """Write the kernel that applies `variant.function` to one SIMD vector of samples at a time.

    The loop's body has an instruction for each number that the function computes for a sample.
    """
    for line in k.worker_range(args.lines):
        for column in k.range(0, args.columns, k.lanes):
            unroller = _Unroller(k)
            mask = k.first_lanes(args.columns - column) if variant.needs_mask else None
            tensors = [
                unroller.new_tensor(shape, partial(_load_broadcast, getattr(args, f"shared{i}")))
                for i, shape in enumerate(variant.shared_shapes)
            ]
            for i, (features, varies) in enumerate(zip(variant.input_features, variant.varies_by_column, strict=True)):
                feature_stride, plane_stride, row_stride = (getattr(args, f"stride{i}_{axis}") for axis in range(3))
                start = getattr(args, f"input{i}") + (line // args.rows * plane_stride + line % args.rows * row_stride)
                pointers = [start + j * feature_stride for j in range(features)]
                values = [(x + column).load(mask) if varies else _load_broadcast(x, 0) for x in pointers]
                tensors.append(unroller.new_tensor((features, 1), values.__getitem__))
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), unroller:
                result = variant.function(variant.settings, *tensors)
            for j, value in enumerate(unroller.values(result)):
                (args.result + ((j * args.lines + line) * args.columns + column)).store(value, mask)


class _Unroller(DispatchMode):
    """A dispatch mode that turns torch code into kernel code, with instructions for every element of every result.

    For each element of a tensor it keeps a *symbol*, which is the kernel's variable for that element.
    """

    def __init__(self, k: Builder) -> None:
        super().__init__()
        self.k = k
        # Each tensor is held beside its symbols, so that its address cannot be used again.
        self.storages: dict[int, tuple[Tensor, _SymbolArray]] = {}

    def new_tensor(self, shape: Sequence[int], load: Callable[[int], Value]) -> Tensor:
        """Return a dummy tensor of the given shape, whose element i stands for the kernel's value `load(i)`."""
        tensor = torch.ones(shape, dtype=torch.float32, device="cpu")
        self._write(tensor, np.array([partial(load, i) for i in range(tensor.numel())]))
        return tensor

    def values(self, tensor: Tensor) -> list[Value]:
        """Return the kernel's value that each element of a dummy tensor stands for, in row-major order."""
        return [self._as_value(symbol) for symbol in self._read(tensor).flat]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        kwargs = kwargs or {}
        tensors = [x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Tensor)]
        is_constant = name.startswith("new_") or name.endswith("_like") or not any(map(self._is_symbolic, tensors))
        if is_constant or func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        operands = [self._read(arg) for arg in args]
        result = func(*args, **kwargs)
        self._write(result, self._compute(name, operands, kwargs, result.dtype == torch.bool))
        return result

    def _compute(self, name: str, operands: list[Any], options: dict[str, Any], is_boolean: bool) -> Any:
        """Write the code of the ATen operation `name` for arrays of a kernel's values, and return such an array."""
        if name in ("cat", "stack"):
            return (np.concatenate if name == "cat" else np.stack)(*operands)
        if name in ("clone", "_to_copy"):
            return operands[0]
        if name == "addmm" and not options:
            return self._addmm(*operands)
        if name in _REDUCTIONS:
            symbols, axes = operands[:2]
            groups = np.moveaxis(symbols, axes, range(len(axes))).reshape(np.prod([symbols.shape[i] for i in axes]), -1)
            return np.array([reduce(OPERATIONS[_REDUCTIONS[name]], map(self._as_value, group)) for group in groups.T])
        if name not in OPERATIONS:
            raise NotImplementedError(f"{name} has no vector code.")

        def one_element(*symbols: Any) -> Value:
            return apply_operation(self.k.zero, name, [x() if callable(x) else x for x in symbols], options, is_boolean)

        return np.frompyfunc(one_element, len(operands), 1)(*operands)

    def _addmm(self, start: _SymbolArray, left: _SymbolArray, right: _SymbolArray) -> _SymbolArray:
        """Return `start + left @ right`, computed with fused multiply-adds a block of rows at a time."""
        sums, right = (np.frompyfunc(self._as_value, 1, 1)(x) for x in (start, right))
        sums = np.broadcast_to(sums, (len(left), right.shape[1])).copy()
        for first in range(0, len(left), _MATMUL_BLOCK_ROWS):
            for (inner, column), factor in np.ndenumerate(right):
                for row in range(first, min(first + _MATMUL_BLOCK_ROWS, len(left))):
                    sums[row, column] = factor.intrinsic("fmuladd", self._as_value(left[row, inner]), sums[row, column])
        return sums

    def _as_value(self, symbol: Any) -> Value:
        return symbol() if callable(symbol) else self.k.zero.like(symbol)

    def _is_symbolic(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.storages

    def _read(self, argument: Any) -> Any:
        """Replace each tensor in an operation's argument with an array of the kernel's values that it stands for.

        A tensor that does not depend on the kernel's inputs becomes an array of its own numbers.
        """
        if isinstance(argument, list):
            return [self._read(x) for x in argument]
        if not isinstance(argument, Tensor):
            return argument
        if not self._is_symbolic(argument):
            return np.array(argument.tolist(), float).astype(object).reshape(argument.shape)
        _, symbols = self.storages[argument.untyped_storage().data_ptr()]
        return symbols[_storage_indices(argument)].reshape(argument.shape)

    def _write(self, tensor: Tensor, symbols: Any) -> None:
        """Record that a dummy tensor's elements, also in its views, now stand for the kernel's values in `symbols`."""
        storage = tensor.untyped_storage()
        blank = np.empty(storage.nbytes() // tensor.itemsize, object)
        _, stored = self.storages.setdefault(storage.data_ptr(), (tensor, blank))
        stored[_storage_indices(tensor)] = np.ravel(symbols)


def _storage_indices(tensor: Tensor) -> NDArray[np.int64]:
    """Return the index in a tensor's storage of each of its elements, in row-major order."""
    axes = zip(np.indices(tensor.shape), tensor.stride(), strict=True)
    return np.asarray(tensor.storage_offset() + sum(index * stride for index, stride in axes)).ravel()
