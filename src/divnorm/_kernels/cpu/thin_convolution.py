"""A convolution with few weights, which the next mechanism's kernel computes as it goes, without storing all of it.

Images are `[rows, inputs, height, width]`. The filters are `[taps + 1, channels]`, where a *tap* is one weight of a
filter, and the biases come last. The drive and its gradient exist only for a *strip* of a few lines at a time, as
`[rows, lines, width, channels]`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm._kernels.simd import REGISTERS, Builder, KernelArgs, Pointer, Value

ACCUMULATORS = REGISTERS - 4
"""This many vector registers can hold running sums, which leaves a few for the operands."""


class Strip(NamedTuple):
    """A few horizontal lines of a convolution's output, which a kernel computes just before a mechanism needs them.

    They start at line `top`, and are computed for each of the `rows` distinct frames of one sample.
    """

    images: Pointer
    """This is the address of the sample's first input image."""
    rows: Value
    top: Value
    lines: int
    columns: int
    """Only this many pixels of each line are used, since a pool may leave out the last ones."""


class ThinConvolution(NamedTuple):
    """The shapes and stride of a small unpadded convolution, with methods that write it into a mechanism's kernels."""

    image: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def output(self) -> tuple[int, int, int]:
        """Return the height, the width and the number of channels of the convolution's output."""
        height, width = ((self.image[1 + i] - self.weight[2 + i]) // self.stride[i] + 1 for i in (0, 1))
        return height, width, self.weight[0]

    @property
    def taps(self) -> list[int]:
        """Return, for each weight of a filter, the flat offset of its input pixel from the patch's corner."""
        _, height, width = self.image
        _, inputs, down, across = self.weight
        return [(c * height + y) * width + x for c in range(inputs) for y in range(down) for x in range(across)]

    @staticmethod
    def pack_filters(weight: Tensor, bias: Tensor | None) -> Tensor:
        """Arrange a `Conv2d`'s weight and bias as one matrix. Each column is a flattened filter and then its bias."""
        return torch.cat([weight.flatten(1).T, weight.new_zeros(1, len(weight)) if bias is None else bias[None]])

    def reference(self, images: Tensor, filters: Tensor) -> Tensor:
        """Convolve images in plain torch with `filters` from `pack_filters`, and return the result channels last."""
        return functional.conv2d(images, filters[:-1].T.reshape(self.weight), filters[-1], self.stride).movedim(1, -1)

    def forward(self, k: Builder, args: KernelArgs, strip: Strip, drive: Pointer) -> None:
        """Write the code that computes a few lines of the convolution's output, the `strip`, into `drive`.

        Each register accumulates one output pixel for several channels.
        """
        channels = self.weight[0]
        tap_count = len(self.taps)
        for channel, masks in self._channel_groups(k):
            span = _balanced_block(strip.columns, ACCUMULATORS // len(masks))
            for pixels, line_offset in self._lines(k, strip):
                for start in k.range(0, strip.columns, span):
                    x = start.at_most(strip.columns - span)  # The last block may overlap the one before.
                    biases = _load_vectors(args.filters + tap_count * channels + channel, masks)
                    sums = [[k.variable(bias) for bias in biases] for _ in range(span)]
                    for tap in k.range(0, tap_count):
                        weights = _load_vectors(args.filters + tap * channels + channel, masks)
                        first_pixel = pixels + (x * self.stride[1] + args.taps[tap])
                        for i, totals in enumerate(sums):
                            pixel = k.broadcast(first_pixel[i * self.stride[1]])
                            for total, weight in zip(totals, weights, strict=True):
                                total.add_product(pixel, weight)
                    for i, totals in enumerate(sums):
                        target = drive + (line_offset + (x + i) * channels + channel)
                        for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                            (target + v * k.lanes).store(total.value, mask)

    def backward(self, k: Builder, args: KernelArgs, strip: Strip, drive_grad: Pointer) -> None:
        """Write the code that adds to the filters' gradient the part from a few lines of the output, the `strip`.

        `drive_grad` is the gradient of those lines. Each register accumulates one weight's gradient for several
        channels.
        """
        channels = self.weight[0]
        taps = [*self.taps, None]  # The bias is a tap whose pixel is always 1.
        for channel, masks in self._channel_groups(k):
            block = _balanced_block(len(taps), ACCUMULATORS // len(masks))
            for first in range(0, len(taps), block):
                sums = {tap: [k.variable(k.zero) for _ in masks] for tap in taps[first : first + block]}
                for pixels, line_offset in self._lines(k, strip):
                    for x in k.range(0, strip.columns):
                        grads = _load_vectors(drive_grad + (line_offset + x * channels + channel), masks)
                        patch = pixels + x * args.stride  # A constant stride would lead LLVM to spill registers.
                        for tap, totals in sums.items():
                            pixel = k.zero.like(1) if tap is None else k.broadcast(patch[tap])
                            for total, grad in zip(totals, grads, strict=True):
                                total.add_product(pixel, grad)
                for row, totals in enumerate(sums.values(), start=first):
                    target = args.filters_grad + ((k.worker * len(taps) + row) * channels + channel)
                    for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                        (target + v * k.lanes).add(total.value, mask)

    def _channel_groups(self, k: Builder) -> Iterator[tuple[Value, list[Value | None]]]:
        """Write a loop over the output channels, in groups of one or two SIMD vectors.

        Yield each group's first channel, and for each vector a mask of the channels that exist, or None if all do.
        """
        channels = self.weight[0]
        size = k.lanes * (2 if channels > k.lanes else 1)  # Two vectors use each pixel that is loaded twice.
        for first in k.range(0, channels, size):
            remaining = [channels - first - offset for offset in range(0, size, k.lanes)]
            yield first, [k.first_lanes(count) if channels % size else None for count in remaining]

    def _lines(self, k: Builder, strip: Strip) -> Iterator[tuple[Pointer, Value]]:
        """Write a loop over the horizontal lines of output that `strip` covers, in each of its frames.

        Yield the address of the first input pixel that each line needs, and the line's offset in the output buffer.
        """
        _, width, channels = self.output
        for line in k.range(0, strip.rows * strip.lines):
            row = line // strip.lines
            y = strip.top + line % strip.lines
            pixels = strip.images + (row * math.prod(self.image) + y * (self.stride[0] * self.image[2]))
            yield pixels, line * (width * channels)


def _load_vectors(first: Pointer, masks: list[Value | None]) -> list[Value]:
    return [(first + v * first.k.lanes).load(mask) for v, mask in enumerate(masks)]


def _balanced_block(total: int, limit: int) -> int:
    """Return the block size that covers `total` items with the fewest equal blocks of at most `limit` items."""
    return math.ceil(total / math.ceil(total / limit))
