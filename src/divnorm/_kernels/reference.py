"""The reference: a step run frame by frame in plain torch. Every kernel must agree with it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

StepFunction = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
"""(drive, state, parameters) -> (response, state), for one frame."""


def loop(
    step: StepFunction, drive: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """The responses to `drive`, which is [batch, time, ...], and the state after its last frame."""
    # Unbinding and stacking in the order of memory keeps the channels last, in the backward pass too.
    moves, responses = drive.dim() > 3 and drive.stride(2) == 1, []
    for frame in (drive.movedim(2, -1) if moves else drive).unbind(1):
        response, state = step(frame.movedim(-1, 1) if moves else frame, state, parameters)
        responses.append(response.movedim(1, -1) if moves else response)
    if not responses:
        return drive, state
    return (torch.stack(responses, 1).movedim(-1, 2) if moves else torch.stack(responses, 1)), state
