"""Lateral recurrence, the usual control for adaptation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm.temporal.mechanism import Mechanism


class Lateral(Mechanism):
    """Each unit hears the last response of every channel at its own place.

        R(t) = relu(x(t) + W R(t-1))

    The input x is not rectified first. `weight` is W, [to, from], which starts at zero, where the layer is a ReLU.

    Args:
        channels: How many the input has.
        learn: Whether W is learned.
        channel_dim, rectify: See `Mechanism`.
    """

    class State(NamedTuple):
        response: Tensor

    is_elementwise = False
    takes_signed_drive = True

    def __init__(
        self, channels: int, *, channel_dim: int | None = None, learn: bool = True, rectify: bool = True
    ) -> None:
        if channels is None:
            raise ValueError("Lateral needs the number of channels.")
        super().__init__(channels=channels, channel_dim=channel_dim, rectify=rectify)
        self.weight = nn.Parameter(torch.zeros(channels, channels), requires_grad=bool(learn))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        last, weight = state.response, self.weight.to(drive.dtype)
        if last.dim() == 4 and self.frame_axis == 1:  # twice as fast as moving the channels
            heard = functional.conv2d(last, weight[..., None, None])
        else:
            heard = functional.linear(last.movedim(self.frame_axis, -1), weight).movedim(-1, self.frame_axis)
        response = (drive + heard).relu()
        return response, self.State(response)
