"""The max-pool, as the kernels share it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from divnorm._kernels.simd import Value


class PoolWindow(NamedTuple):
    """A max-pool whose stride is its size, over channels-last frames."""

    height: int = 1
    width: int = 1

    def covers(self, image_height: int, image_width: int) -> bool:
        """Whether every unit of such an image lies in some window."""
        return image_height % self.height == 0 and image_width % self.width == 0

    def offsets(self, image_width: Value, channels: Value) -> list[Value]:
        """How far each unit of the window lies from its first, in reading order."""
        return [(y * image_width + x) * channels for y in range(self.height) for x in range(self.width)]


NO_POOL = PoolWindow()


class Totals(NamedTuple):
    """Asks a scan for each channel's sum over a frame before the pool, which is otherwise never stored."""

    sums: Tensor
    """[batch × time, channels], to be filled."""
    absolute: bool


def maximum(values: Sequence[Value]) -> tuple[Value, Value]:
    """The largest value and its position. As in torch, the first of equals wins, and NaN beats all."""
    best, winner = values[0], values[0].like(0)
    for position, value in enumerate(values[1:], start=1):
        better = (value > best) | value.is_nan()
        best, winner = best.replace(better, value), winner.replace(better, position)
    return best, winner
