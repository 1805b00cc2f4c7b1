"""A convolution with few weights, which a scan computes as it goes, so that its drive is never stored.

Images are [rows, inputs, height, width]. `filters` is [weights + 1, channels], with the biases last. The drive
and its gradient are a few lines of each row, as [rows, lines, width, channels].
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm._kernels.simd import REGISTERS, Builder, Pointer, Value

_ACCUMULATORS = REGISTERS - 4


class Strip(NamedTuple):
    """The part of the drive that a tile needs."""

    images: Pointer
    """The first image of the sample."""
    rows: Value
    top: Value
    lines: int
    columns: int
    """How many of each line are used. A pool may leave some out."""


class ThinConvolution(NamedTuple):
    """Its geometry. There is no padding."""

    image: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def output(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        height, width = ((self.image[1 + i] - self.weight[2 + i]) // self.stride[i] + 1 for i in (0, 1))
        return height, width, self.weight[0]

    @property
    def taps(self) -> list[int]:
        """Where each weight meets the image, from the corner of its patch."""
        (_, height, width), (_, inputs, down, across) = self.image, self.weight
        return [(c * height + y) * width + x for c in range(inputs) for y in range(down) for x in range(across)]

    @staticmethod
    def filters(weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.cat([weight.flatten(1).T, weight.new_zeros(1, len(weight)) if bias is None else bias[None]])

    def plain(self, images: Tensor, filters: Tensor) -> Tensor:
        return functional.conv2d(images, filters[:-1].T.reshape(self.weight), filters[-1], self.stride).movedim(1, -1)

    def forward(self, k: Builder, a: Any, strip: Strip, drive: Pointer) -> None:
        """Each register sums one position of several filters."""
        channels, weights = self.output[2], len(self.taps)
        for channel, masks in self._channel_groups(k):
            span = _even_part(strip.columns, _ACCUMULATORS // len(masks))
            for pixels, place in self._lines(k, strip):
                for start in k.range(0, strip.columns, span):
                    x = start.at_most(strip.columns - span)  # the last block may overlap the one before
                    biases = _load(a.filters + weights * channels + channel, masks)
                    sums = [[k.variable(bias) for bias in biases] for _ in range(span)]
                    for tap in k.range(0, weights):
                        filters = _load(a.filters + tap * channels + channel, masks)
                        under = pixels + (x * self.stride[1] + a.taps[tap])
                        for i, totals in enumerate(sums):
                            pixel = k.broadcast(under[i * self.stride[1]])
                            for total, weight in zip(totals, filters, strict=True):
                                total.add_product(pixel, weight)
                    for i, totals in enumerate(sums):
                        target = drive + (place + (x + i) * channels + channel)
                        for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                            (target + v * k.lanes).store(total.value, mask)

    def backward(self, k: Builder, a: Any, strip: Strip, drive_grad: Pointer) -> None:
        """Each register sums, for one weight of several filters, the gradient times the pixel under it."""
        channels, taps = self.output[2], [*self.taps, None]
        for channel, masks in self._channel_groups(k):
            group = _even_part(len(taps), _ACCUMULATORS // len(masks))
            for first in range(0, len(taps), group):
                sums = {tap: [k.variable(k.zero) for _ in masks] for tap in taps[first : first + group]}
                for pixels, place in self._lines(k, strip):
                    for x in k.range(0, strip.columns):
                        gradients = _load(drive_grad + (place + x * channels + channel), masks)
                        patch = pixels + x * a.stride  # a stride that the compiler knew would tempt it to spill
                        for tap, totals in sums.items():
                            pixel = k.zero.like(1) if tap is None else k.broadcast(patch[tap])
                            for total, gradient in zip(totals, gradients, strict=True):
                                total.add_product(pixel, gradient)
                for row, totals in enumerate(sums.values(), start=first):
                    target = a.filters_grad + ((k.worker * len(taps) + row) * channels + channel)
                    for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                        (target + v * k.lanes).add(total.value, mask)

    def _channel_groups(self, k: Builder) -> Iterator[tuple[Value, list[Value | None]]]:
        """Up to two vectors of channels at a time, which share each pixel that is loaded."""
        channels = self.output[2]
        size = k.lanes * (2 if channels > k.lanes else 1)
        for first in k.range(0, channels, size):
            remaining = [channels - first - offset for offset in range(0, size, k.lanes)]
            yield first, [k.first_lanes(count) if channels % size else None for count in remaining]

    def _lines(self, k: Builder, strip: Strip) -> Iterator[tuple[Pointer, Value]]:
        """For each line of a strip, where its patches begin, and where it lies in the drive."""
        for line in k.range(0, strip.rows * strip.lines):
            row, y = line // strip.lines, strip.top + line % strip.lines
            pixels = strip.images + (row * math.prod(self.image) + y * (self.stride[0] * self.image[2]))
            yield pixels, line * (self.output[1] * self.output[2])


def _load(first: Pointer, masks: list[Value | None]) -> list[Value]:
    return [(first + v * first.k.lanes).load(mask) for v, mask in enumerate(masks)]


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / most))
