"""Divisive normalization as a layer (Lange 2023, eq. 1.1)."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from divnorm import _kernels
from divnorm._kernels import Reach
from divnorm.parameters import Numbers, Positive, RangedParameters, checked_flag, checked_reach, power

_FEWEST_FUSED = 4096  # units


class Normalization(RangedParameters):
    """Divides each unit of [batch, channels, ...] by its neighbours. It has no memory, and goes in any network.

        R_i = L_i^n_i / (σ_i^n_i + Σ_{k≠i} L_k^n_k)        L = relu(input)

    Args:
        channels: Each has its own exponent n and semi-saturation constant σ.
        space: How many units the pool spans along each axis but the channels': an odd number, or "all".
        features: How many channels it spans: an odd number, or "all".
        include_self: Whether the sum has the unit itself too, which keeps every response below 1.
        channel_dim: The channels' axis: 1, or -1 for tokens.
        learn: Whether the parameters are learned, or the names of those that are.
    """

    def __init__(
        self,
        channels: int,
        exponent: Numbers = 2.0,
        sigma: Numbers = 1.0,
        *,
        space: Reach = 3,
        features: Reach = "all",
        include_self: bool = False,
        channel_dim: int = 1,
        learn: bool | Collection[str] = True,
    ) -> None:
        super().__init__({"exponent": Positive(exponent), "sigma": Positive(sigma)}, channels, learn)
        self.space = space
        self.features = features
        self.include_self = include_self
        self.channel_dim = channel_dim

    def _checked_setting(self, name: str, value: Any) -> Any:
        if name in ("space", "features"):
            return checked_reach(name, value)
        return checked_flag(name, value) if name == "include_self" else super()._checked_setting(name, value)

    def forward(self, drive: Tensor) -> Tensor:
        axis = self.channel_dim % max(drive.dim(), 1)
        if not 0 < abs(self.channel_dim) < drive.dim() or drive.shape[axis] != self.channels:
            raise ValueError(
                f"This layer expects {self.channels} channels on axis {self.channel_dim}, but its input has shape "
                f"{list(drive.shape)}. Change channels or channel_dim, or put the layer in a dn.Sequential."
            )
        if len(drive) == 1 and torch.is_grad_enabled():
            drive = _kernels.row_major(drive)  # a batch norm may lie before or after this layer
        dtype = torch.promote_types(drive.dtype, torch.float32)  # powers overflow half precision
        exponent, sigma = (
            x.to(dtype).view(-1, *[1] * (drive.dim() - 1 - axis)) for x in self.natural_values().values()
        )
        mixing, units = _kernels.Mixing(axis, self.space, self.features, hollow=not self.include_self), drive.to(dtype)
        parameters = exponent, sigma.pow(exponent).clamp_min(torch.finfo(dtype).tiny ** 0.5)
        step = partial(_step, mixing)
        is_worth_a_kernel = drive.numel() >= _FEWEST_FUSED and mixing.has_kernels()
        if is_worth_a_kernel and _kernels.kernels_apply(units, *parameters) and (program := _program(dtype)):
            response = _kernels.mixed_scan(step, program, mixing, 1, units[:, None], None, parameters)[0].squeeze(1)
        else:
            response, _ = step(units, (), parameters)
        return response.to(drive.dtype) if drive.is_floating_point() else response

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("channels", "space", "features", "include_self", "channel_dim")}


def _step(
    mixing: _kernels.Mixing, x: Tensor, state: Sequence[Tensor], p: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """As a scan of one frame, with no state. The parameters are n and σ^n."""
    raised = power(x.relu(), p[0])
    return raised / (p[1] + _kernels.mix(raised, mixing)), state


@cache
def _program(dtype: torch.dtype) -> _kernels.Program | None:
    """It is the same for every pool."""
    program = _kernels.mixed_program(partial(_step, _kernels.Mixing(1)), (), 1, 2, dtype)
    return program if isinstance(program, _kernels.Program) else None
