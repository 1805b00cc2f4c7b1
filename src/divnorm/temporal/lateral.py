"""Lateral recurrence, the usual control for adaptation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm.scan import Mixing, mix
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

    takes_signed_drive = True

    def __init__(
        self, channels: int, *, channel_dim: int | None = None, learn: bool = True, rectify: bool = True
    ) -> None:
        if channels is None:
            raise ValueError("Lateral needs the number of channels.")
        super().__init__(channels=channels, channel_dim=channel_dim, rectify=rectify)
        self.weight = nn.Parameter(torch.zeros(channels, channels), requires_grad=bool(learn))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        response = (drive + mix(state.response, self._mixing())).relu()
        return response, self.State(response)

    def _mixing(self) -> Mixing:
        return Mixing(self.frame_axis, weight=self.weight)
