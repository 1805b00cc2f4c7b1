"""Record a step, and torch's own derivative of it, as a list of elementwise operations."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divnorm.scan.loop import Step
from divnorm.simd.operations import OPERATIONS, Interceptor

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
class Program:
    """A traced step."""

    forward: Pass
    """(drive, *state, *parameters) -> (response, *state)"""
    backward: Pass
    """Gradients of the forward outputs -> gradients of its inputs. It may use any forward value."""
    rest: tuple[float, ...]
    """The state before the first frame."""


class NotFusable(Exception):
    """The step does something that the kernels cannot."""


def trace(step: Step, states: int, parameters: int, dtype: torch.dtype) -> tuple[Pass, Pass]:
    """The forward and backward pass of `step`, or `NotFusable` with the reason."""
    # A new thread is free of the caller's no_grad, autocast, checkpointing and default device.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_trace, step, states, parameters, dtype).result()
        except NotFusable:
            raise
        except Exception as error:  # if the fault is the step's own, the loop will raise it with real data
            raise NotFusable(f"it cannot run on single units ({error})") from error


def _trace(step: Step, states: int, parameters: int, dtype: torch.dtype) -> tuple[Pass, Pass]:
    inputs = [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(1 + states + parameters)]
    seeds = [torch.ones(2, dtype=dtype) for _ in range(1 + states)]
    recorder = _Recorder()
    input_names, seed_names = (tuple(map(recorder.name, tensors)) for tensors in (inputs, seeds))

    with recorder, _OnlyTensors():
        response, state = step(inputs[0], inputs[1 : 1 + states], inputs[1 + states :])
    outputs = [response, *state]
    forward = Pass(input_names, recorder.take(), tuple(map(recorder.operand, outputs)))

    live = [(output, seed) for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad]
    with recorder:
        gradients = torch.autograd.grad([y for y, _ in live], inputs, [g for _, g in live], allow_unused=True)
    results = tuple(0.0 if gradient is None else recorder.operand(gradient) for gradient in gradients)
    return forward, Pass(seed_names, recorder.take(), results)


class _OnlyTensors(TorchFunctionMode):
    """Stops a step that reads a shape or a value into Python, where a trace would freeze it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor | torch.dtype | torch.device | None):
            raise NotFusable("it reads a tensor's shape or values into Python")
        return result


_CONSTANTS: dict[str, Callable[..., float]] = {
    "lift_fresh": float,
    "scalar_tensor": float,
    "zeros": lambda shape: 0.0,
    "zeros_like": lambda x: 0.0,
    "ones_like": lambda x: 1.0,
    "empty_like": lambda x: 0.0,
    "full_like": lambda x, value: float(value),
}


class _Recorder(Interceptor):
    """Values are known by their address, so that aliases and in-place operations need no special care."""

    def __init__(self) -> None:
        super().__init__()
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
        if result.dtype not in (torch.float32, torch.float64, torch.bool):
            raise NotFusable(f"it computes in {result.dtype}")
        if name in _CONSTANTS:
            self._bind(result, _CONSTANTS[name](*args))
            return result
        if name in ("clone", "_to_copy"):
            name, kwargs = "clone", {}
        operands = tuple(map(self.operand, args))
        options = tuple((key, self.operand(value)) for key, value in kwargs.items())
        self.operations.append(Operation(self.name(result), name, operands, options, result.dtype == torch.bool))
        return result
