"""Kernels for a convolution followed by ReLU and a max-pool.

One unit in each window wins the pool, or none does if all are rectified away. Only winners have a
gradient, so the convolution's backward pass needs at most a quarter of its usual products after a 2x2 pool.

All tensors are contiguous, with the channels last. `winners` has the shape of the pooled output, and holds
the winner's position in its window, or -1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from divnorm._kernels.pool import PoolWindow, maximum
from divnorm._kernels.simd import REGISTERS, Builder, Pointer, Value


def pool(k: Builder, variant: tuple[PoolWindow, bool], a: Any) -> None:
    """Fill `pooled` and `winners` from `maps`, which is [images, height, width, channels]."""
    window, ragged = variant
    for line in k.worker_range(a.images * a.down):
        top = line // a.down * a.height + line % a.down * window.height
        for x in k.range(0, a.across):
            for channel in k.range(0, a.channels, k.lanes):
                mask = k.first_lanes(a.channels - channel) if ragged else None
                first = a.maps + (top * a.width + x * window.width) * a.channels + channel
                best, winner = maximum([(first + o).load(mask) for o in window.offsets(a.width, a.channels)])
                output = (line * a.across + x) * a.channels + channel
                (a.pooled + output).store(best.at_least(0), mask)
                if a.winners is not None:
                    (a.winners + output).store(winner.replace(best <= 0, -1), mask)


class Geometry(NamedTuple):
    window: PoolWindow
    kernel: tuple[int, int]
    stride: tuple[int, int]
    inputs: int  # channels
    width: int  # of the input image

    @property
    def line(self) -> int:
        """The numbers in one line of the input."""
        return self.width * self.inputs

    @property
    def run(self) -> int:
        """The numbers in one line of a filter. They meet consecutive numbers of the input."""
        return self.kernel[1] * self.inputs


def backward(k: Builder, g: Geometry, a: Any) -> None:
    """Fill `input_grad`, and add to this share's copy of `weight_grad` and `bias_grad`.

    The work goes by bands of `band` pooled lines, few enough that their input stays in the cache.
    """
    filter_size = g.kernel[0] * g.run
    for image in k.worker_range(a.images):
        start = image * a.height * g.line
        if a.input_grad is not None:
            for at in k.range(0, a.height * g.line, k.lanes):
                (a.input_grad + start + at).store(k.zero, k.first_lanes(a.height * g.line - at))
        _sum_gradients(k, a, image)
        for top in k.range(0, a.down, a.band):
            band = _Band(k, g, a, image, top)
            if a.weight_grad is not None:
                for channel in k.range(0, a.channels):
                    target = a.weight_grad + (k.worker * a.channels + channel) * filter_size
                    _gather(k, g, band, channel, a.input + start, target)
            if a.input_grad is not None:
                for channel in k.range(0, a.channels):
                    _scatter(k, g, band, channel, a.weight + channel * filter_size, a.input_grad + start)


def _sum_gradients(k: Builder, a: Any, image: Value) -> None:
    """A bias's gradient is the sum of its winners'."""
    size = a.down * a.across * a.channels
    for channel in k.range(0, a.channels, k.lanes):
        mask, total = k.first_lanes(a.channels - channel), k.variable(k.zero)
        for output in k.range(image * size + channel, (image + 1) * size, a.channels):
            total.value += (a.pooled_grad + output).load(mask).where((a.winners + output).load(mask) >= 0, 0)
        (a.bias_grad + k.worker * a.channels + channel).add(total.value, mask)


class _Band:
    """For each channel, a list of the winners with a gradient: where their patch starts, and the gradient."""

    def __init__(self, k: Builder, g: Geometry, a: Any, image: Value, top: Value) -> None:
        self.k, self.capacity = k, a.band * a.across
        self.counts = a.counts + k.worker * a.channels
        self.places, self.gradients = (x + k.worker * a.channels * self.capacity for x in (a.places, a.values))
        for channel in k.range(0, a.channels):
            count = k.variable(k.index(0))
            for y in k.range(top, (top + a.band).at_most(a.down)):
                for x in k.range(0, a.across):
                    output = ((image * a.down + y) * a.across + x) * a.channels + channel
                    winner, gradient = a.winners[output].integer(), a.pooled_grad[output]
                    corner = y * (g.window.height * g.stride[0] * g.line) + x * (
                        g.window.width * g.stride[1] * g.inputs
                    )
                    # Writing every entry and counting only the live ones avoids a branch that is hard to predict.
                    entry = channel * self.capacity + count.value
                    self.places[entry], self.gradients[entry] = corner + a.shifts[winner + 1], gradient
                    count.value += ((winner >= 0) & gradient.differs(0)).integer()
            self.counts[channel] = count.value

    def winners(self, channel: Value) -> Iterator[tuple[Value, Value]]:
        first = channel * self.capacity
        for entry in self.k.range(first, first + self.counts[channel]):
            yield self.places[entry], self.k.broadcast(self.gradients[entry])


class _Tap(NamedTuple):
    """One vector of a filter."""

    in_filter: int
    in_patch: int
    mask: Value | None


def _blocks(k: Builder, g: Geometry) -> Iterator[tuple[Value | int, list[_Tap]]]:
    """A filter in pieces that fit the registers: an offset along its lines, and taps relative to that."""
    lines = min(g.kernel[0], REGISTERS - 4)
    span = (REGISTERS - 4) // lines * k.lanes
    looped = g.run // span * span
    for top in range(0, g.kernel[0], lines):

        def taps(length: int, top: int = top) -> list[_Tap]:
            return [
                _Tap(y * g.run + x, y * g.line + x, k.first_lanes(length - x) if length - x < k.lanes else None)
                for y in range(top, min(top + lines, g.kernel[0]))
                for x in range(0, length, k.lanes)
            ]

        if looped:
            for offset in k.range(0, looped, span):
                yield offset, taps(span)
        if looped < g.run:
            yield looped, taps(g.run - looped)


def _gather(k: Builder, g: Geometry, band: _Band, channel: Value, image: Pointer, target: Pointer) -> None:
    """A filter's gradient is the sum of its winners' patches, each times the winner's gradient."""
    for offset, taps in _blocks(k, g):
        sums = [k.variable(k.zero) for _ in taps]
        for place, gradient in band.winners(channel):
            patch = image + (offset + place)
            for total, tap in zip(sums, taps, strict=True):
                total.add_product(gradient, (patch + tap.in_patch).load(tap.mask))
        for total, tap in zip(sums, taps, strict=True):
            (target + offset + tap.in_filter).add(total.value, tap.mask)


def _scatter(k: Builder, g: Geometry, band: _Band, channel: Value, weight: Pointer, target: Pointer) -> None:
    """Each winner adds its filter, times its gradient, to its patch of the input's gradient."""
    for offset, taps in _blocks(k, g):
        weights = [(weight + offset + tap.in_filter).load(tap.mask) for tap in taps]
        for place, gradient in band.winners(channel):
            patch = target + (offset + place)
            for value, tap in zip(weights, taps, strict=True):
                cell = patch + tap.in_patch
                cell.store(gradient.intrinsic("fmuladd", value, cell.load(tap.mask)), tap.mask)
