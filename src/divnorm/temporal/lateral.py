"""Lateral recurrence, the usual control for adaptation."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm._kernels import Mixing, mix
from divnorm.parameters import learned_names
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
        self,
        channels: int,
        *,
        channel_dim: int | None = None,
        learn: bool | Collection[str] = True,
        rectify: bool = True,
    ) -> None:
        if channels is None:
            raise ValueError("Lateral needs the number of channels.")
        super().__init__(channels=channels, channel_dim=channel_dim, rectify=rectify)
        weight = torch.zeros(channels, channels, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32))
        self.weight = nn.Parameter(weight, requires_grad=bool(learned_names(learn, ["weight"])))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        response = (drive + mix(state.response, Mixing(self.frame_axis, weight=self.weight))).relu()
        return response, self.State(response)

    def _mixing(self) -> Mixing | None:
        """A parametrization makes the weight a property of the class. It may differ each time that a frame reads it."""
        if hasattr(type(self), "weight"):
            return None
        if list(self.weight.shape) != [self.channels] * 2:
            raise ValueError(
                f"The weight has shape {list(self.weight.shape)}, but this layer has {self.channels} channels. "
                "It must have a row and a column for each."
            )
        return Mixing(self.frame_axis, weight=self.weight)

    def _reason_not_to_probe(self) -> str | None:
        if self._mixing() is None:
            return "its weight is computed anew for each frame"
        return super()._reason_not_to_probe()
