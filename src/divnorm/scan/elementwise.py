"""A function without a state, as a scan of one frame."""

from collections.abc import Callable, Sequence

from torch import Tensor

from divnorm.scan.dispatch import scans_apply
from divnorm.scan.frames import Frames
from divnorm.scan.fused import fused
from divnorm.scan.programs import program_for
from divnorm.scan.trace import Program


def elementwise(function: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Tensor:
    """`function(x, *parameters)` in one pass each way. The parameters broadcast against a sample of x."""

    def step(drive: Tensor, state: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        return function(drive, *given), state

    if scans_apply(x, *parameters) and isinstance(
        program := program_for(step, [0.0], len(parameters), x.dtype), Program
    ):
        return fused(step, program, Frames(x, len(x), 1), None, parameters)[0].rows
    return function(x, *parameters)
