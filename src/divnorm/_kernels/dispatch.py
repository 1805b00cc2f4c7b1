"""When the kernels can stand in for plain torch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from divnorm._kernels import compat
from divnorm._kernels.triton.launch import can_launch

_Result = TypeVar("_Result")
_ORDINARY = (Tensor, torch.nn.Parameter)
_reference: ContextVar[bool] = ContextVar("reference", default=False)


@contextmanager
def reference_loop() -> Iterator[None]:
    """Within this block, mechanisms run as a Python loop, and networks take no short cuts."""
    token = _reference.set(True)
    try:
        yield
    finally:
        _reference.reset(token)


def kernels_on(device: torch.device) -> Literal["cpu", "gpu"] | None:
    """Which kernels a device has. Only NVIDIA's GPUs have any."""
    if device.type == "cpu":
        return "cpu"
    return "gpu" if device.type == "cuda" and torch.version.hip is None and can_launch(device) else None


def can_use_cpu_kernels(*tensors: Tensor) -> bool:
    """Whether the kernels that only the CPU has can take these."""
    return tensors[0].is_cpu and can_use_scan_kernels(*tensors) and kernels_on(tensors[0].device) == "cpu"


def can_use_scan_kernels(first: Tensor, *others: Tensor) -> bool:
    """Whether the kernels of a scan can take these, on whichever device."""
    return is_eager(first, *others) and not _reference.get() and kernels_on(first.device) is not None


def is_eager(first: Tensor, *others: Tensor) -> bool:
    """Whether these are ordinary tensors on one device, and nothing needs to see torch's operations on them."""
    return (
        not torch.compiler.is_compiling()
        and not compat.is_tracing()
        and not compat.operations_are_watched()
        and all(_is_ordinary(x) and x.device == first.device for x in (first, *others))
        and not first.is_meta
    )


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor's numbers lie in memory as they are. A negated view, for one, holds their opposites."""
    return type(tensor) in _ORDINARY and tensor.layout == torch.strided and not tensor.is_neg() and tensor.numel() > 0


def call_outside_compiler(function: Callable[..., _Result], sequence: Tensor, *arguments: Any) -> _Result:
    """Call `function`, hidden from `torch.compile`, which would trade the kernels for an unrolled loop."""
    if torch.compiler.is_dynamo_compiling() and (sequence.is_cpu or sequence.is_cuda):
        from divnorm._kernels import compiler

        if not compiler.needs_one_graph():
            return compiler.eagerly(function, sequence, *arguments)
    return function(sequence, *arguments)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    is_on = (like.is_cpu or like.is_cuda) and torch.is_autocast_enabled(like.device.type)
    return torch.autocast(like.device.type, enabled=False) if is_on else nullcontext()
