"""Divisive normalization as a layer for any network, `dn.Normalization`."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from divnorm import _kernels
from divnorm._kernels import Coupling, Reach, TracedStep
from divnorm.parameters import Numbers, Positive, RangedParameters, checked_flag, checked_reach, safe_power

_FEWEST_FUSED = 4096  # With fewer units than this, plain torch is used and not a kernel.


class Normalization(RangedParameters):
    """A layer that divides each unit by the pooled activity of its neighbours.

        R_i = L_i^n_i / (σ_i^n_i + Σ_{k≠i} L_k^n_k)        L = relu(input)

    It has no memory, so it goes in any network. It takes `[batch, channels, ...]`, and returns the same shape.

    Parameters
    ----------
    channels : int
        The number of channels. Each has its own exponent and semi-saturation constant.
    exponent : float or sequence of float
        The initial exponent n, as one positive number or one for each channel.
    sigma : float or sequence of float
        The initial semi-saturation constant σ, in the units of the input, as one positive number or one for each
        channel.
    space : int or "all"
        How many units the pool spans along each axis other than the batch and the channels: an odd number, or "all".
    features : int or "all"
        How many channels the pool spans: an odd number, or "all".
    include_self : bool
        Whether the pool includes the unit itself, which keeps every response below 1.
    channel_dim : int
        The axis of the channels: 1 for images, or -1 for tokens.
    learn : bool or collection of str
        Whether the exponent and σ are learned, or the names of those that are.

    References
    ----------
    This is eq. 1.1 of Lange (2023).

    Examples
    --------
    The first channel has the same input in both rows, and is suppressed when the second channel is active too.

    >>> import torch
    >>> import divnorm as dn
    >>> layer = dn.Normalization(2, learn=False)
    >>> layer(torch.tensor([[1.0, 0.0], [1.0, 3.0]]))
    tensor([[1.0000, 0.0000],
            [0.1000, 4.5000]])
    """

    _assignable_settings = ("space", "features", "include_self", "channel_dim")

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

    def settings(self) -> dict[str, Any]:
        """Return the constructor's arguments that are not parameters, as `dn.save` stores them."""
        return {name: getattr(self, name) for name in ("channels", "space", "features", "include_self", "channel_dim")}

    def forward(self, drive: Tensor) -> Tensor:
        """Normalize a batch of inputs that has `channels` entries on axis `channel_dim`, and return the same shape."""
        if not 0 < abs(self.channel_dim) < drive.dim() or drive.shape[self.channel_dim] != self.channels:
            raise ValueError(
                f"This layer expects {self.channels} channels on axis {self.channel_dim}, but its input has shape "
                f"{list(drive.shape)}. Change `channels` or `channel_dim`, or put the layer in a dn.Sequential."
            )
        if len(drive) == 1 and torch.is_grad_enabled():
            drive = _kernels.row_major(drive)  # A batch norm beside this layer needs that layout for a lone image.
        dtype = torch.promote_types(drive.dtype, torch.float32)  # Powers overflow in half precision.
        units = drive.to(dtype)
        axis = self.channel_dim % drive.dim()
        shape = -1, *[1] * (drive.dim() - 1 - axis)
        exponent, sigma = (x.to(dtype).view(shape) for x in self.natural_values().values())
        parameters = exponent, sigma.pow(exponent).clamp_min(torch.finfo(dtype).tiny ** 0.5)
        pool = Coupling(axis, self.space, self.features, include_self=self.include_self)
        step = partial(_normalize, pool)

        is_worth_a_kernel = drive.numel() >= _FEWEST_FUSED and pool.has_kernels()
        traced = _traced_step(dtype) if is_worth_a_kernel and _kernels.can_use_cpu_kernels(units, *parameters) else None
        if traced is None:
            response, _ = step(units, (), parameters)
        else:
            response = _kernels.coupled_scan(step, traced, pool, units[:, None], None, parameters)[0].squeeze(1)
        return response.to(drive.dtype) if drive.is_floating_point() else response


def _normalize(
    pool: Coupling, drive: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Raise the rectified `drive` to the exponent n, and divide it by σ^n plus its sum over the `pool`.

    `parameters` are n and σ^n. It has the signature of a temporal mechanism's step, with an empty `state`, so that the
    same compiled kernels can run it.
    """
    exponent, semi_saturation = parameters
    raised = safe_power(drive.relu(), exponent)
    return raised / (semi_saturation + _kernels.couple(raised, pool)), state


@cache
def _traced_step(dtype: torch.dtype) -> TracedStep | None:
    """Record the operations of `_normalize` for the kernel compiler, or return None if that fails.

    One recording serves every shape of pool.
    """
    traced = _kernels.trace_step(partial(_normalize, Coupling(1)), (), 2, dtype, couplings=1)
    return traced if isinstance(traced, TracedStep) else None
