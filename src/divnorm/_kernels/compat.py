"""Every use of a private name of torch, each with a fallback for a release that lacks it.

A question whose answer is out of reach gets the answer that keeps a model on plain torch, which is slower and right.
Numba and llvmlite are used through their public names alone.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MISSING = (AttributeError, ImportError)
_HAS_DYNAMO = find_spec("torch._dynamo") is not None

pytree: Any = import_module("torch.utils._pytree" if find_spec("torch.utils._pytree") else "torch.utils.pytree")
"""Torch's walker of nested containers, under its private name or its public one. Libraries register theirs with it."""


def _falling_back_to(answer: Any) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **options)
            except _MISSING:
                return answer

        return guarded

    return decorate


@_falling_back_to(True)
def operations_are_watched() -> bool:
    """Whether a transform, forward-mode differentiation or a mode such as a flop counter must see each operation."""
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or any(type(mode).__name__ != "DeviceContext" for mode in modes)
    )


@_falling_back_to(False)
def has_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor. It cannot read the gradients of a vectorized backward pass."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


@_falling_back_to(True)
def compiles_one_graph() -> bool:
    """Whether the compiler now at work allows no graph break, as with `fullgraph=True` or an export."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


@_falling_back_to(True)
def has_hooks(module: nn.Module, ignoring: Callable[[Any], bool] = lambda hook: False) -> bool:
    """Whether calling the module runs a hook, apart from the forward hooks that `ignoring` picks out."""
    everywhere = nn.modules.module
    return bool(
        not all(map(ignoring, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


@_falling_back_to(True)
def may_have_children(module: nn.Module) -> bool:
    """Answer in a tenth of the time that `module.children()` takes."""
    return bool(module._modules)


@_falling_back_to(False)
def is_scripted(module: nn.Module) -> bool:
    """Whether this is a TorchScript module. Torch is removing TorchScript, and without it there are none."""
    return isinstance(module, torch.jit.ScriptModule)


@_falling_back_to(False)
def is_tracing() -> bool:
    """Whether TorchScript is recording the operations."""
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the module's own hooks of every kind, from whichever tables torch keeps them in."""
    tables = (table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict))
    return [hook for table in tables for hook in table.values()]


def uncompiled(model: Any) -> Any:
    """Return the model inside a `torch.compile` wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


def compiler_is_loaded() -> bool:
    """Whether anything can have been compiled. To import the compiler and ask it would take seconds."""
    return "torch._dynamo" in sys.modules or not _HAS_DYNAMO


def tensor_version(tensor: Tensor) -> float:
    """Return a number that changes when the tensor is written to: torch's count of writes, or else a checksum."""
    with suppress(RuntimeError, *_MISSING):  # tensors made in inference mode have no count
        return tensor._version
    return float(tensor.detach().float().nan_to_num().sum())


@_falling_back_to(None)
def remove_ddp_hooks(parallel: nn.Module) -> None:
    """Take the hooks of `DistributedDataParallel` off a model's weights. Otherwise they go when it is collected."""
    parallel._remove_autograd_hooks()  # type: ignore[operator]


def is_patched(module: nn.Module) -> bool:
    """Whether somebody has replaced a method that computes this torch layer, on the layer or on its class."""
    for name in "forward", "_conv_forward":
        method = getattr(type(module), name, None)
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if name in vars(module) or (method is not None and not home.startswith("torch.nn.")):
            return True
    return False


def openmp_parallel() -> Any:
    """Return the C function that runs work on torch's own threads, or None if it is out of reach."""
    with suppress(OSError, *_MISSING):
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    return None


class KeepsPrecision(nn.Module):
    """A module whose tensors stay in float32 when the model around it is converted to half precision.

    In bfloat16 a decay of 0.999 would round to 1. If torch no longer calls this method, the tensors are converted
    like any others, and `RangedParameters` refuses to compute with them.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_narrowed = converted.is_floating_point() and converted.itemsize < 4 <= tensor.itemsize
            return tensor.to(converted.device, torch.float32) if is_narrowed else converted

        return super()._apply(convert, *arguments, **options)


class _NoInterceptor:
    def __enter__(self) -> None:
        raise NotImplementedError("this release of torch does not let divnorm follow its operations")

    def __exit__(self, *error: object) -> None:
        pass


try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    TorchDispatchMode = _NoInterceptor  # type: ignore[assignment, misc]


class Interceptor(TorchDispatchMode):
    """While it is active, its `__torch_dispatch__` sees each of torch's operations."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds


write_stamp = tensor_version  # SHIM
