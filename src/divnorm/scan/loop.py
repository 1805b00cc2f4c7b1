"""The reference: a step run frame by frame in plain torch. Every kernel must agree with it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
"""(drive, state, parameters) -> (response, state), for one frame."""


def loop(
    step: Step, drive: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """The responses to `drive`, which is [batch, time, ...], and the state after its last frame."""
    responses = []
    for frame in drive.unbind(1):
        response, state = step(frame, state, parameters)
        responses.append(response)
    return (torch.stack(responses, 1) if responses else drive), state
