"""The mixings in plain torch, and the socket through which a trace finds them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Reach = int | Literal["all"]
"""How many units a pool spans along an axis: an odd number, centred on the unit, or all."""

_MOST_CHANNELS = 256  # past this a weight leaves the cache, and one product for the whole batch is faster
_WIDEST = 63

_socket: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("socket", default=None)


class Coupling(NamedTuple):
    """Of units [batch, ...]: each one's sum over its neighbours and itself, or else a `weight` on the channels."""

    axis: int
    """That of the channels."""
    space: Reach = 1
    features: Reach = 1
    weight: Tensor | None = None
    """[to, from]"""
    include_self: bool = True
    """Whether each unit is part of its own sum. To subtract it afterwards would lose the rest beside a large unit."""

    def reaches(self, rank: int) -> dict[int, Reach]:
        return {axis: self.features if axis == self.axis % rank else self.space for axis in range(1, rank)}

    def has_kernels(self) -> bool:
        fits = self.weight is None or len(self.weight) <= _MOST_CHANNELS
        return fits and all(x == "all" or x <= _WIDEST for x in (self.space, self.features))

    def plain(self, units: Tensor) -> Tensor:
        """The result broadcasts against `units`."""
        if self.weight is not None:
            weight = self.weight.to(units.dtype)
            if units.dim() == 4 and self.axis == 1:  # twice as fast as moving the channels
                return functional.conv2d(units, weight[..., None, None])
            return functional.linear(units.movedim(self.axis, -1), weight).movedim(-1, self.axis)
        others = units.new_zeros(())
        # Whole axes go first, since they leave less to sum.
        for axis, reach in sorted(self.reaches(units.dim()).items(), key=lambda item: item[1] != "all"):
            if reach == 1 or (length := units.shape[axis]) <= 1:
                continue
            half, edges = 1 if reach == "all" else reach // 2, (0, 0) * (units.dim() - 1 - axis)
            if reach == "all":
                if not self.include_self:
                    padded = functional.pad(units, (*edges, 1, 1))
                    before, after = padded.cumsum(axis), padded.flip(axis).cumsum(axis).flip(axis)
                    others = others + before.narrow(axis, 0, length) + after.narrow(axis, 2, length)
                units = units.sum(axis, keepdim=True)
            else:
                padded = functional.pad(units, (*edges, half, half))
                first, *rest = (padded.narrow(axis, shift, length) for shift in range(reach) if shift != half)
                beside = sum(rest, first)
                units, others = units + beside, others + beside if not self.include_self else others
        return units if self.include_self else others


def mix(units: Tensor, mixing: Coupling) -> Tensor:
    """What a step calls."""
    socket = None if torch.compiler.is_compiling() else _socket.get()
    return mixing.plain(units) if socket is None else socket(units)


@contextmanager
def mixed_by(function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    token = _socket.set(function)
    try:
        yield
    finally:
        _socket.reset(token)
