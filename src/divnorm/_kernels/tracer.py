"""The tracer, which records a step and torch's own derivative of it as two lists of elementwise operations.

Replaying those lists on symbolic values writes the step's code, for the CPU or for a GPU.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divnorm._kernels.compat import DispatchMode
from divnorm._kernels.reference import StepFunction
from divnorm._kernels.simd import OPERATIONS, Value, apply_operation

Operand = str | float | None
"""An input of a traced operation: the name of an earlier value, a constant, or None for an omitted option."""

# These functions act on each unit alone, whatever the shape. Only a list can prove that, because a slice or a
# transpose of a tiny tensor does nothing, and so leaves no mark in a trace.
_ELEMENTWISE = {
    *OPERATIONS,
    *("radd", "iadd", "isub", "rmul", "imul", "idiv", "rdiv", "truediv", "rtruediv", "itruediv", "rpow", "ipow"),
    *("and", "iand", "or", "ror", "ior", "invert", "pos", "positive", "negative", "absolute", "square"),
    *("multiply", "subtract", "divide", "true_divide", "clip", "max", "min", "expit", "softsign", "tanhshrink"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal", "dropout"),
    *("detach", "contiguous", "to", "type_as", "float", "double", "bool"),
    *("tensor", "as_tensor", "scalar_tensor", "new_tensor", "zeros_like", "ones_like", "full_like"),
}
_CONSTANT_FACTORIES = ("lift_fresh", "scalar_tensor", "zeros", "zeros_like", "ones_like", "empty_like", "full_like")


class NotFusable(Exception):
    """The reason that a step cannot run on the kernels, worded to follow "because"."""


class SideEffectError(TypeError):
    """An error for a step that keeps a tensor outside its state. Building a kernel has left a dummy tensor there."""


class TracedOperation(NamedTuple):
    """One call of an elementwise ATen operation, with a name for its result."""

    result: str
    name: str
    operands: tuple[Operand, ...]
    options: tuple[tuple[str, Operand], ...]
    is_boolean: bool


class TracedPass(NamedTuple):
    """The forward or the backward pass of a step, as straight-line code."""

    inputs: tuple[str, ...]
    operations: tuple[TracedOperation, ...]
    outputs: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class TracedStep:
    """A mechanism's step and its derivative, as two lists of elementwise operations from which kernels are written."""

    forward: TracedPass
    """This pass maps `(drive, *state, *received, *parameters)` to `(response, *state, *sent)`."""
    backward: TracedPass
    """This pass maps the gradients of the forward outputs to those of its inputs. It may use any forward value."""
    rest: tuple[float, ...]
    """Each state variable has this value before the first frame."""
    couplings: int
    """The step calls `couple` this many times. For each call, a unit sends one value and receives one."""

    @property
    def states(self) -> int:
        """Return the number of state variables of each unit."""
        return len(self.rest)

    @property
    def parameters(self) -> int:
        """Return the number of parameters that the step takes."""
        return len(self.forward.inputs) - 1 - self.states - self.couplings


class Replay(dict[str, Value]):
    """A kernel's variables for one run of a recorded step, by the names that the recording gave to its values.

    The backward pass finds the forward pass's values here. `zero` is a vector of the type in which they are computed.
    """

    def __init__(self, zero: Value) -> None:
        self.zero = zero

    def run(self, traced: TracedPass, inputs: Sequence[Value]) -> list[Value]:
        """Write the kernel code for a step's recorded forward or backward operations, and return their outputs.

        A value that this dictionary already holds is not computed again.
        """
        self.update(zip(traced.inputs, inputs, strict=True))
        for result, name, operands, options, is_boolean in traced.operations:
            if result not in self:
                keywords = {key: self._read(x) for key, x in options}
                self[result] = apply_operation(self.zero, name, [*map(self._read, operands)], keywords, is_boolean)
        return [self.zero.like(self._read(output)) for output in traced.outputs]

    def _read(self, operand: Operand) -> Any:
        return self[operand] if isinstance(operand, str) else operand


def check_elementwise(function: Any) -> str:
    """Return the name of a torch function or attribute that a step uses, or raise `NotFusable` if no kernel can."""
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        name = function.__self__.__name__
    if name in ("dtype", "device", "_set_grad_enabled"):
        return name
    if name in ("shape", "size", "dim", "ndim", "numel", "item", "tolist", "numpy", "__len__", "__bool__", "__float__"):
        raise NotFusable("it reads a tensor's shape or values into Python")
    if name.strip("_") not in _ELEMENTWISE:
        action = "indexing" if name in ("__getitem__", "__setitem__") else name
        raise NotFusable(f"it uses {action}, which is not one of the elementwise operations with a kernel")
    return name


def record_passes(step: StepFunction, states: int, parameters: int, dtype: torch.dtype) -> tuple[TracedPass, ...]:
    """Run a step and autograd on tiny tensors, and return the forward and backward pass or raise `NotFusable`."""
    recorder = _OperationRecorder(dtype)
    guard = _ElementwiseGuard()
    passes = _record(step, states, parameters, recorder, guard)
    recorder.tensors.clear()
    if guard.has_leaked_tensors():
        raise SideEffectError(
            "This mechanism's step stores a tensor outside its State, which a kernel cannot do. "
            "Read responses and states with dn.record, or set is_elementwise = False in the class to run the loop."
        )
    return passes


def _record(
    step: StepFunction, states: int, parameters: int, recorder: "_OperationRecorder", guard: "_ElementwiseGuard"
) -> tuple[TracedPass, TracedPass]:
    """Run a step and its backward pass on tiny tensors, and return the operations of each.

    This is a separate function so that its tensors are freed before the caller checks whether the step kept any.
    """
    inputs = [torch.ones(2, dtype=recorder.dtype, requires_grad=True) for _ in range(1 + states + parameters)]
    output_grads = [torch.ones(2, dtype=recorder.dtype) for _ in range(1 + states)]
    input_names = tuple(map(recorder.new_name, inputs))
    output_grad_names = tuple(map(recorder.new_name, output_grads))
    guard.tensors += map(weakref.ref, inputs)

    with recorder, guard:
        response, state = step(inputs[0], inputs[1 : 1 + states], inputs[1 + states :])
    outputs = [response, *state]
    if tuple(map(recorder.operand, inputs)) != input_names:
        raise NotFusable("it changes its arguments in place")
    if any(x.dtype != recorder.dtype or x.shape != (2,) for x in outputs):
        raise NotFusable("its response or state has another type or shape than its drive")
    forward = TracedPass(input_names, recorder.take_operations(), tuple(map(recorder.operand, outputs)))

    differentiable = [(y, grad) for y, grad in zip(outputs, output_grads, strict=True) if y.requires_grad]
    input_grads: Sequence[Tensor | None] = [None] * len(inputs)
    if differentiable:
        roots, root_grads = zip(*differentiable, strict=True)
        # The guard must see a user's backward pass too, but torch suspends it inside its own functions.
        for node in _custom_function_nodes(y.grad_fn for y in roots):
            node.register_prehook(guard.resume)
            node.register_hook(guard.suspend)
        with recorder:
            input_grads = torch.autograd.grad(roots, inputs, root_grads, allow_unused=True)
    results = tuple(0.0 if grad is None else recorder.operand(grad) for grad in input_grads)
    return forward, TracedPass(output_grad_names, recorder.take_operations(), results)


def _custom_function_nodes(roots: Iterable[Any]) -> list[Any]:
    """Return the nodes of an autograd graph that belong to an `autograd.Function` written in Python."""
    visited = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return [node for node in visited if isinstance(node, torch.autograd.function.FunctionCtx)]


class _ElementwiseGuard(TorchFunctionMode):
    """A mode that stops a step at the first function that is not elementwise, and tracks the step's tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_elementwise(func)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.tensors.append(weakref.ref(result))
        return result

    def resume(self, *gradients: Any) -> None:
        self.__enter__()

    def suspend(self, *gradients: Any) -> None:
        self.__exit__(None, None, None)

    def has_leaked_tensors(self) -> bool:
        """Return whether anything still refers to a tensor that the step was given or computed."""
        if any(tensor() is not None for tensor in self.tensors):
            gc.collect()
        return any(tensor() is not None for tensor in self.tensors)


class _OperationRecorder(DispatchMode):
    """A mode that lists ATen operations. It knows tensors by address, so aliases and in-place writes just work."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.operations: list[TracedOperation] = []
        self.operand_at: dict[int, Operand] = {}
        self.tensors: list[Tensor] = []  # Keeping them alive ensures that no address is used twice.

    def new_name(self, tensor: Tensor) -> str:
        """Return a new name, such as "v3", by which later recorded operations refer to a tensor's present value."""
        name = f"v{len(self.tensors)}"
        self._bind(tensor, name)
        return name

    def operand(self, value: Any) -> Operand:
        """Return the name or constant that stands for an operation's argument, or raise `NotFusable`."""
        if isinstance(value, Tensor):
            if value.data_ptr() not in self.operand_at:
                raise NotFusable("it uses a tensor that is not among its arguments")
            return self.operand_at[value.data_ptr()]
        if isinstance(value, str):
            raise NotFusable(f"it uses the option {value!r}, which has no kernel")
        return None if value is None else float(value)

    def take_operations(self) -> tuple[TracedOperation, ...]:
        """Return the operations recorded so far, and start a new list."""
        operations = tuple(self.operations)
        self.operations.clear()
        return operations

    def _bind(self, tensor: Tensor, operand: Operand) -> None:
        self.operand_at[tensor.data_ptr()] = operand
        self.tensors.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an ATen operation and record it, or raise `NotFusable` if no kernel can compute it."""
        name = func.overloadpacket.__name__.removesuffix("_")
        kwargs = kwargs or {}
        if name not in (*OPERATIONS, *_CONSTANT_FACTORIES, "_to_copy", "detach", "alias"):
            raise NotFusable(f"it uses {name}, which is not one of the elementwise operations with a kernel")
        result = func(*args, **kwargs)
        if name in ("detach", "alias"):
            return result
        if name in _CONSTANT_FACTORIES:
            self._bind(result, 0.0 if name == "empty_like" else float(result.flatten()[0]))
            return result
        is_exact_cast = name == "_to_copy" and args[0].dtype == torch.bool and result.is_floating_point()
        if result.dtype not in (self.dtype, torch.bool) and not is_exact_cast:
            raise NotFusable(f"it computes in {result.dtype}")
        if name in ("clone", "_to_copy"):
            name = "clone"
            kwargs = {}
        operands = tuple(map(self.operand, args))
        options = tuple((key, self.operand(value)) for key, value in kwargs.items() if value is not None)
        is_boolean = result.dtype == torch.bool
        self.operations.append(TracedOperation(self.new_name(result), name, operands, options, is_boolean))
        return result
