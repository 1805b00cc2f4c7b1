"""Record a step, and torch's own derivative of it, as a list of elementwise operations."""

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divnorm._kernels.compat import Interceptor
from divnorm._kernels.probe import NotFusable, name_of_elementwise
from divnorm._kernels.reference import StepFunction
from divnorm._kernels.simd.operations import OPERATIONS

Operand = str | float | None
"""The name of an earlier value, a constant, or an option that was left out."""


class Operation(NamedTuple):
    result: str
    name: str
    operands: tuple[Operand, ...]
    options: tuple[tuple[str, Operand], ...]
    is_boolean: bool


class Pass(NamedTuple):
    inputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class TracedStep:
    """A traced step."""

    forward: Pass
    """(drive, *state, *parameters) -> (response, *state)"""
    backward: Pass
    """Gradients of the forward outputs -> gradients of its inputs. It may use any forward value."""
    rest: tuple[float, ...]
    """The state before the first frame."""


class SideEffect(TypeError):
    """The step stores a tensor outside its state, so a probe has left a meaningless one there."""


def trace(step: StepFunction, states: int, parameters: int, dtype: torch.dtype) -> tuple[Pass, Pass]:
    """Return the forward and backward pass of `step`, or raise `NotFusable` with the reason."""
    recorder = _Recorder(dtype)
    guard = _OnlyElementwise()
    passes = _record(step, states, parameters, recorder, guard)
    recorder.alive.clear()
    if guard.has_survivors():
        raise SideEffect(
            "This mechanism's step stores a tensor outside its State, which a kernel cannot do. "
            "Read responses and states with dn.record, or set is_elementwise = False in the class to run the loop."
        )
    return passes


def _record(
    step: StepFunction, states: int, parameters: int, recorder: "_Recorder", guard: "_OnlyElementwise"
) -> tuple[Pass, Pass]:
    inputs = [torch.ones(2, dtype=recorder.dtype, requires_grad=True) for _ in range(1 + states + parameters)]
    seeds = [torch.ones(2, dtype=recorder.dtype) for _ in range(1 + states)]
    input_names, seed_names = (tuple(map(recorder.name, tensors)) for tensors in (inputs, seeds))
    guard.seen += map(weakref.ref, inputs)

    with recorder, guard:
        response, state = step(inputs[0], inputs[1 : 1 + states], inputs[1 + states :])
    outputs = [response, *state]
    if tuple(map(recorder.operand, inputs)) != input_names:
        raise NotFusable("it changes its arguments in place")
    if any(x.dtype != recorder.dtype or x.shape != (2,) for x in outputs):
        raise NotFusable("its response or state has another type or shape than its drive")
    forward = Pass(input_names, recorder.take(), tuple(map(recorder.operand, outputs)))

    live = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    gradients: Any = [None] * len(inputs)
    if live:
        # The guard must see a user's backward pass too, but a mode lapses inside torch's own functions.
        for node in _nodes_in_python(y.grad_fn for y, _ in live):
            node.register_prehook(guard.switch_on)
            node.register_hook(guard.switch_off)
        with recorder:
            gradients = torch.autograd.grad([y for y, _ in live], inputs, [g for _, g in live], allow_unused=True)
    results = tuple(0.0 if gradient is None else recorder.operand(gradient) for gradient in gradients)
    return forward, Pass(seed_names, recorder.take(), results)


def _nodes_in_python(roots: Iterable[Any]) -> list[Any]:
    """Return the nodes of a graph that belong to an `autograd.Function`."""
    found, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node for node in found if isinstance(node, torch.autograd.function.FunctionCtx)]


class _OnlyElementwise(TorchFunctionMode):
    """Stops a step at the first function that is not elementwise, and notes the tensors that the step gets."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name_of_elementwise(func)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.seen.append(weakref.ref(result))
        return result

    def switch_on(self, *gradients: Any) -> None:
        self.__enter__()

    def switch_off(self, *gradients: Any) -> None:
        self.__exit__(None, None, None)

    def has_survivors(self) -> bool:
        if any(tensor() is not None for tensor in self.seen):
            gc.collect()
        return any(tensor() is not None for tensor in self.seen)


_CONSTANTS = ("lift_fresh", "scalar_tensor", "zeros", "zeros_like", "ones_like", "empty_like", "full_like")


class _Recorder(Interceptor):
    """Values are known by their address, so that aliases and in-place operations need no special care."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.operations: list[Operation] = []
        self.values: dict[int, Operand] = {}
        self.alive: list[Tensor] = []  # so that no address is used twice

    def name(self, tensor: Tensor) -> str:
        name = f"v{len(self.alive)}"
        self._bind(tensor, name)
        return name

    def operand(self, value: Any) -> Operand:
        if isinstance(value, Tensor):
            if value.data_ptr() not in self.values:
                raise NotFusable("it uses a tensor that is not among its arguments")
            return self.values[value.data_ptr()]
        if isinstance(value, str):
            raise NotFusable(f"it uses the option {value!r}, which has no kernel")
        return None if value is None else float(value)

    def take(self) -> tuple[Operation, ...]:
        operations, self.operations = tuple(self.operations), []
        return operations

    def _bind(self, tensor: Tensor, value: Operand) -> None:
        self.values[tensor.data_ptr()] = value
        self.alive.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if name in ("detach", "alias"):
            return func(*args, **kwargs)
        if name not in (*OPERATIONS, *_CONSTANTS, "_to_copy"):
            raise NotFusable(f"it uses {name}, which is not one of the elementwise operations with a kernel")
        result = func(*args, **kwargs)
        if name in _CONSTANTS:
            self._bind(result, 0.0 if name == "empty_like" else float(result.flatten()[0]))
            return result
        is_exact = name == "_to_copy" and args[0].dtype == torch.bool and result.is_floating_point()
        if result.dtype not in (self.dtype, torch.bool) and not is_exact:
            raise NotFusable(f"it computes in {result.dtype}")
        if name in ("clone", "_to_copy"):
            name, kwargs = "clone", {}
        operands = tuple(map(self.operand, args))
        options = tuple((key, self.operand(value)) for key, value in kwargs.items() if value is not None)
        self.operations.append(Operation(self.name(result), name, operands, options, result.dtype == torch.bool))
        return result
