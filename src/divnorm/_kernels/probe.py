"""Runs a step without computing anything, and logs what it asks of torch.

A step can depend on anything that Python can reach, so no list of attributes tells whether an old trace still
holds. Instead a user's step is probed before every use, which takes microseconds, and the log is the key to its trace.
"""

import pickle
import random
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divnorm._kernels.reference import StepFunction
from divnorm._kernels.simd.operations import OPERATIONS


class NotFusable(Exception):
    """The step does something that the kernels cannot."""


# These functions act on each unit alone, whatever the shape. Being listed is what proves it: a slice or a
# transpose of a tiny tensor does nothing, so a trace alone would not notice one.
_ELEMENTWISE = {
    *OPERATIONS,
    *("radd", "iadd", "isub", "rmul", "imul", "idiv", "rdiv", "truediv", "rtruediv", "itruediv", "rpow", "ipow"),
    *("and", "iand", "or", "ror", "ior", "invert", "pos", "positive", "negative", "absolute", "square"),
    *("multiply", "subtract", "divide", "true_divide", "clip", "max", "min", "expit", "softsign", "tanhshrink"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal", "dropout"),
    *("detach", "contiguous", "to", "type_as", "float", "double", "bool"),
    *("tensor", "as_tensor", "scalar_tensor", "new_tensor", "zeros_like", "ones_like", "full_like"),
}
_READABLE = ("dtype", "device")


def name_of_elementwise(function: Any) -> str:
    """Return the plain name of a torch function that a kernel may stand in for, or raise `NotFusable`."""
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        name = function.__self__.__name__
    if name in _READABLE or name == "_set_grad_enabled":
        return name
    if name in ("shape", "size", "dim", "ndim", "numel", "item", "tolist", "numpy", "__len__", "__bool__", "__float__"):
        raise NotFusable("it reads a tensor's shape or values into Python")
    if name.strip("_") not in _ELEMENTWISE:
        action = "indexing" if name in ("__getitem__", "__setitem__") else name
        raise NotFusable(f"it uses {action}, which is not one of the elementwise operations with a kernel")
    return name


class Behaviour(NamedTuple):
    """All that a step asked of torch in one run."""

    log: tuple[Hashable, ...]
    hides_gradient: bool
    """Whether part of it ran without gradients. That may be an `autograd.Function`, whose backward pass is unseen."""


def behaviour_of(
    step: StepFunction, states: int, parameters: int, dtype: torch.dtype, device: torch.device
) -> Behaviour:
    """Probe the step in the caller's thread, context and grad mode."""
    probe = _Probe(dtype, device)
    drive, *others = (probe.new_value() for _ in range(1 + states + parameters))
    with probe:
        response, state = step(drive, others[:states], others[states:])
    return Behaviour((*probe.log, probe.names((response, *state))), probe.hides_gradient)


@cache
def _stand_in(dtype: torch.dtype, number: int) -> Tensor:
    """Return a real tensor, so that a step's checks of types give the usual answers."""
    with torch.inference_mode(False):
        return torch.ones(2, dtype=dtype, device="cpu")


class _Probe(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device
        self.log: list[Hashable] = []
        self.numbers: dict[int, tuple[int]] = {}
        self.wants_gradient = torch.is_grad_enabled()
        self.hides_gradient = False

    def new_value(self) -> Tensor:
        value = _stand_in(self.dtype, len(self.numbers))
        self.numbers[id(value)] = (len(self.numbers),)
        return value

    def names(self, operands: Any) -> tuple[Hashable, ...]:
        return tuple([self.numbers.get(id(x)) or _name_of_constant(x) for x in operands])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of_elementwise(func)
        if name in _READABLE:
            return getattr(self, name)
        if name == "_set_grad_enabled":
            return func(*args)
        if self.wants_gradient and not torch.is_grad_enabled():
            self.hides_gradient = True
        options = (*kwargs, *self.names(kwargs.values())) if kwargs else ()
        self.log.append((func, *self.names(args), *options))
        return self.new_value()


def _name_of_constant(operand: Any) -> Hashable:
    if isinstance(operand, Tensor):
        raise NotFusable("it uses a tensor that is not among its arguments")
    if isinstance(operand, torch.device):
        return "device"
    if isinstance(operand, np.ndarray | np.generic | list | tuple):
        if np.size(operand) != 1:
            raise NotFusable("it uses an array that is not among its arguments")
        return repr(np.asarray(operand).dtype), repr(np.asarray(operand).tolist())
    return repr(operand)


def without_global_draws(probe: Callable[[], Behaviour]) -> Behaviour:
    """Run a probe. If it draws from Python's or NumPy's global generator, put the numbers back and refuse it."""
    first = latest = _generator_states()
    for _ in range(3):  # another thread's draws will not fall within every one of the probes
        try:
            result: Behaviour | Exception = probe()
        except Exception as error:
            result = error
        previous, latest = latest, _generator_states()
        if latest == previous:
            if isinstance(result, Exception):
                raise result
            return result
    random.setstate(first[0])
    np.random.set_state(pickle.loads(first[1]))
    raise NotFusable("it draws random numbers")


def _generator_states() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
