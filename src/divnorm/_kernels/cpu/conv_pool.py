"""A convolution, a ReLU and a max-pool as one operation, which never holds all of the unpooled maps at once.

Only the largest unit in each window has a gradient, and none has if the ReLU silences them all. So after a 2×2 pool,
the convolution's backward pass needs at most a quarter of its usual products.

The kernels take contiguous tensors with the channels last. `argmax` has the shape of the pooled output, and holds the
index of the largest unit in each window, or -1 if that unit is not positive.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm._kernels import simd
from divnorm._kernels.autograd import run_operation
from divnorm._kernels.checks import OptionalTensors, random_like
from divnorm._kernels.cpu.thin_convolution import ACCUMULATORS
from divnorm._kernels.frames import channels_last
from divnorm._kernels.planner import PoolWindow
from divnorm._kernels.simd import Builder, KernelArgs, Pointer, Value

_CHUNK_BYTES = 8 << 20  # The forward pass holds this much of the unpooled maps at a time.
_BAND_BYTES = 128 << 10  # The backward pass works on this much of the input at a time, so that it stays in the cache.
_MIN_BAND_OUTPUTS = 24


def conv_relu_pool(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int], window: PoolWindow
) -> Tensor:
    """Compute `max_pool2d(relu(conv2d(images, weight, bias, stride)), window)` on the CPU, in float32 or float64."""
    inputs = channels_last(images), channels_last(weight), bias
    save_argmax = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    (pooled,) = run_operation(_ConvPool(stride, window, save_argmax), *inputs)
    return pooled.movedim(-1, 1)


class _ConvPool(NamedTuple):
    """The `KernelOperation` that convolves, rectifies and pools images, given a weight and a bias."""

    stride: tuple[int, int]
    window: PoolWindow
    save_argmax: bool
    family: str = "convolution, ReLU and max-pool"

    def prepare(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> "_ConvPoolLaunch":
        return _ConvPoolLaunch(self, images, weight, bias)

    def reference(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> OptionalTensors:
        maps = functional.conv2d(images, weight, bias, self.stride).relu()
        return [functional.max_pool2d(maps, self.window).movedim(1, -1)]

    def shortened(self) -> "_ConvPool":
        return self

    def random_inputs(self, like: Any, generator: torch.Generator) -> OptionalTensors:
        """Draw a weight, a bias and one image on which to check the kernels. The image pools to a height of 2."""
        images, weight, bias = like
        height = weight.shape[2] + self.stride[0] * (2 * self.window.height - 1)
        images = random_like(images[:1, :, :height], generator)
        bias = None if bias is None else random_like(bias, generator)
        return channels_last(images), channels_last(random_like(weight, generator)), bias


class _ConvPoolVariant(NamedTuple):
    """The sizes that are compiled into the backward kernel of a fused convolution, ReLU and max-pool."""

    window: PoolWindow
    stride: tuple[int, int]
    input_channels: int
    input_width: int
    filter_height: int
    filter_width: int

    @property
    def input_line(self) -> int:
        """Return how many numbers one horizontal line of the input image holds, which is its width × channels."""
        return self.input_width * self.input_channels

    @property
    def filter_line(self) -> int:
        """Return how many weights one horizontal line of a filter holds, which is its width × input channels.

        They multiply numbers that are adjacent in a channels-last image.
        """
        return self.filter_width * self.input_channels

    def patch_offset(self, y: Any, x: Any) -> Any:
        """Return the flat offset in an input image of the patch from which the convolution computes pixel (y, x)."""
        return y * (self.stride[0] * self.input_line) + x * (self.stride[1] * self.input_channels)


class _ConvPoolLaunch(NamedTuple):
    """The launch of the kernels that pool a convolution's output and that compute the convolution's gradients."""

    operation: _ConvPool
    images: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def identity(self) -> Hashable:
        return self.operation, self.weight.shape, self.images.shape[3]

    def forward(self) -> tuple[OptionalTensors, Tensor | None]:
        """Let torch convolve a chunk of the images at a time, and pool each chunk with a kernel."""
        operation, images, weight, bias = self
        window = operation.window
        channels = len(weight)
        dtype = images.dtype
        height, width = ((images.shape[2 + i] - weight.shape[2 + i]) // operation.stride[i] + 1 for i in (0, 1))
        pooled = simd.empty((len(images), height // window.height, width // window.width, channels), dtype)
        argmax = simd.empty(pooled.shape, dtype) if operation.save_argmax else None
        chunk_size = max(1, _CHUNK_BYTES // (height * width * channels * dtype.itemsize))
        for first in range(0, len(images), chunk_size):
            chunk = slice(first, first + chunk_size)
            maps = functional.conv2d(images[chunk], weight, bias, operation.stride).movedim(1, -1).contiguous()
            simd.launch(
                pool,
                (window, channels % simd.lanes_of(dtype) > 0),
                dtype,
                simd.count_workers(len(maps) * pooled.shape[1], maps.numel()),
                maps=maps,
                pooled=pooled[chunk],
                argmax=None if argmax is None else argmax[chunk],
                width=width,
                **_sizes(maps, pooled),
            )
        return [pooled], argmax

    def backward(self, gradients: Any, needed: Sequence[bool], saved: Tensor) -> OptionalTensors:
        """Return the gradients of the images, the weight and the bias, given that of the pooled output.

        `saved` holds the index of the largest unit in each pooling window, from the forward pass.
        """
        images, weight = (simd.contiguous(x.movedim(1, -1)) for x in (self.images, self.weight))
        dtype = images.dtype
        window = self.operation.window
        stride = self.operation.stride
        _, pooled_height, pooled_width, channels = saved.shape
        variant = _ConvPoolVariant(window, stride, images.shape[3], images.shape[2], *weight.shape[1:3])
        workers = simd.count_workers(len(images), saved.numel() * weight[0].numel())
        cached_lines = _BAND_BYTES // (variant.input_line * dtype.itemsize) - (variant.filter_height - 1)
        band_height = max(cached_lines // (window.height * stride[0]), math.ceil(_MIN_BAND_OUTPUTS / pooled_width))
        band_height = min(band_height, pooled_height)
        shifts = [variant.patch_offset(y, x) for y in range(window.height) for x in range(window.width)]
        needs_images, needs_weight, needs_bias = needed
        input_grad = simd.empty(images.shape, dtype) if needs_images else None
        weight_grad = weight.new_zeros(workers, *weight.shape) if needs_weight else None
        bias_grad = weight.new_zeros(workers, channels, dtype=torch.float64)
        simd.launch(
            backward,
            variant,
            dtype,
            workers,
            input=images,
            weight=weight,
            argmax=saved,
            pooled_grad=simd.contiguous(gradients[0]),
            input_grad=input_grad,
            weight_grad=weight_grad,
            bias_grad=bias_grad,
            shifts=torch.tensor([0, *shifts], device="cpu"),  # The first is for an argmax of -1.
            band_counts=simd.empty((workers, channels), torch.int64),
            band_offsets=simd.empty((workers, channels, band_height * pooled_width), torch.int64),
            band_grads=simd.empty((workers, channels, band_height * pooled_width), dtype),
            band_height=band_height,
            **_sizes(images, saved),
        )
        return (
            None if input_grad is None else input_grad.movedim(-1, 1),
            None if weight_grad is None else weight_grad.sum(0).movedim(-1, 1),
            bias_grad.sum(0).to(dtype) if needs_bias else None,
        )


def _sizes(unpooled: Tensor, pooled: Tensor) -> dict[str, int]:
    """Return the sizes that the forward and backward kernels take as arguments, by name.

    `unpooled` is the kernel's input and `pooled` is the max-pool's output, both `[images, height, width, channels]`.
    """
    names = "images", "height", "pooled_height", "pooled_width", "channels"
    return dict(zip(names, (*unpooled.shape[:2], *pooled.shape[1:]), strict=True))


def pool(k: Builder, constants: tuple[PoolWindow, bool], args: KernelArgs) -> None:
    """Write the kernel that rectifies and max-pools `[images, height, width, channels]` maps.

    If a backward pass will follow, the kernel also stores which unit was the largest in each pooling window.
    """
    window, needs_mask = constants
    for line in k.worker_range(args.images * args.pooled_height):
        top = line // args.pooled_height * args.height + line % args.pooled_height * window.height
        for x in k.range(0, args.pooled_width):
            for channel in k.range(0, args.channels, k.lanes):
                mask = k.first_lanes(args.channels - channel) if needs_mask else None
                corner = args.maps + (top * args.width + x * window.width) * args.channels + channel
                units = [(corner + offset).load(mask) for offset in window.offsets(args.width, args.channels)]
                largest, argmax = simd.max_and_argmax(units)
                output = (line * args.pooled_width + x) * args.channels + channel
                (args.pooled + output).store(largest.at_least(0), mask)
                if args.argmax is not None:
                    (args.argmax + output).store(argmax.replace(largest <= 0, -1), mask)


def backward(k: Builder, variant: _ConvPoolVariant, args: KernelArgs) -> None:
    """Write the backward kernel of a fused convolution, ReLU and max-pool.

    It computes the gradient of the input images. Each thread also sums its own part of the gradients of the weight and
    the bias, and the caller adds those parts up.
    """
    filter_size = variant.filter_height * variant.filter_line
    image_size = args.height * variant.input_line
    for image in k.worker_range(args.images):
        start = image * image_size
        if args.input_grad is not None:
            for offset in k.range(0, image_size, k.lanes):
                (args.input_grad + start + offset).store(k.zero, k.first_lanes(image_size - offset))
        _add_bias_gradient(k, args, image)
        for top in k.range(0, args.pooled_height, args.band_height):
            band = _ActiveUnits(k, variant, args, image, top)
            if args.weight_grad is not None:
                for channel in k.range(0, args.channels):
                    filter_grad = args.weight_grad + (k.worker * args.channels + channel) * filter_size
                    band.add_filter_gradient(channel, args.input + start, filter_grad)
            if args.input_grad is not None:
                for channel in k.range(0, args.channels):
                    band.add_input_gradient(channel, args.weight + channel * filter_size, args.input_grad + start)


def _add_bias_gradient(k: Builder, args: KernelArgs, image: Value) -> None:
    """Add to each bias's gradient the gradients of one image's outputs that the ReLU did not silence."""
    size = args.pooled_height * args.pooled_width * args.channels
    for channel in k.range(0, args.channels, k.lanes):
        mask = k.first_lanes(args.channels - channel)
        total = k.variable(k.zero)
        for output in k.range(image * size + channel, (image + 1) * size, args.channels):
            total.value += (args.pooled_grad + output).load(mask).where((args.argmax + output).load(mask) >= 0, 0)
        (args.bias_grad + k.worker * args.channels + channel).add(total.value, mask)


class _FilterVector(NamedTuple):
    """The place of one SIMD vector of a convolution's weights, in their filter and in a patch of the input image."""

    in_filter: int
    in_patch: int
    mask: Value | None


class _ActiveUnits:
    """The outputs of a convolution that get a gradient: those that passed the ReLU and won their max-pool window.

    They are listed for each channel and for a few lines of one image, so that the backward kernel can skip the others.
    """

    def __init__(self, k: Builder, variant: _ConvPoolVariant, args: KernelArgs, image: Value, top: Value) -> None:
        """Write the code that lists the units with a gradient in one band of an image, from pooled line `top` down."""
        self.k = k
        self.variant = variant
        self.capacity = args.band_height * args.pooled_width
        self.counts = args.band_counts + k.worker * args.channels
        self.offsets = args.band_offsets + k.worker * args.channels * self.capacity
        self.grads = args.band_grads + k.worker * args.channels * self.capacity
        for channel in k.range(0, args.channels):
            count = k.variable(k.index(0))
            for y in k.range(top, (top + args.band_height).at_most(args.pooled_height)):
                for x in k.range(0, args.pooled_width):
                    output = ((image * args.pooled_height + y) * args.pooled_width + x) * args.channels + channel
                    argmax = args.argmax[output].integer()
                    grad = args.pooled_grad[output]
                    corner = variant.patch_offset(y * variant.window.height, x * variant.window.width)
                    # Writing every entry and counting only the active ones avoids a branch that is hard to predict.
                    entry = channel * self.capacity + count.value
                    self.offsets[entry] = corner + args.shifts[argmax + 1]
                    self.grads[entry] = grad
                    count.value += ((argmax >= 0) & grad.differs(0)).integer()
            self.counts[channel] = count.value

    def add_filter_gradient(self, channel: Value, image: Pointer, filter_grad: Pointer) -> None:
        """Write the code that adds to the gradient of one channel's filter.

        Each unit that won its max-pool window contributes the patch of `image` under it, times the unit's gradient.
        """
        for start, vectors in self._filter_blocks():
            sums = [self.k.variable(self.k.zero) for _ in vectors]
            for offset, grad in self._units(channel):
                patch = image + (start + offset)
                for total, vector in zip(sums, vectors, strict=True):
                    total.add_product(grad, (patch + vector.in_patch).load(vector.mask))
            for total, vector in zip(sums, vectors, strict=True):
                (filter_grad + start + vector.in_filter).add(total.value, vector.mask)

    def add_input_gradient(self, channel: Value, weight: Pointer, image_grad: Pointer) -> None:
        """Write the code that adds one channel's part to the gradient of the convolution's input image.

        Each unit that won its max-pool window adds the filter `weight`, times its own gradient, to the patch under it.
        """
        for start, vectors in self._filter_blocks():
            weights = [(weight + start + vector.in_filter).load(vector.mask) for vector in vectors]
            for offset, grad in self._units(channel):
                patch = image_grad + (start + offset)
                for value, vector in zip(weights, vectors, strict=True):
                    cell = patch + vector.in_patch
                    cell.store(grad.intrinsic("fmuladd", value, cell.load(vector.mask)), vector.mask)

    def _units(self, channel: Value) -> Iterator[tuple[Value, Value]]:
        """Write a loop over the units of one channel that have a gradient.

        Yield the offset of each unit's patch in the input image, and the unit's gradient repeated to fill a vector.
        """
        first = channel * self.capacity
        for entry in self.k.range(first, first + self.counts[channel]):
            yield self.offsets[entry], self.k.broadcast(self.grads[entry])

    def _filter_blocks(self) -> Iterator[tuple[Value | int, list[_FilterVector]]]:
        """Split a convolution's filter into blocks of weights that are small enough to stay in the CPU's registers.

        Yield how far along the filter's horizontal lines each block starts, and the SIMD vectors that make it up.
        """
        k = self.k
        height = self.variant.filter_height
        width = self.variant.filter_line
        block_height = min(height, ACCUMULATORS)
        block_width = ACCUMULATORS // block_height * k.lanes
        in_full_blocks = width // block_width * block_width
        for top in range(0, height, block_height):
            lines = range(top, min(top + block_height, height))
            if in_full_blocks:
                for start in k.range(0, in_full_blocks, block_width):
                    yield start, self._filter_vectors(lines, block_width)
            if in_full_blocks < width:
                yield in_full_blocks, self._filter_vectors(lines, width - in_full_blocks)

    def _filter_vectors(self, lines: range, length: int) -> list[_FilterVector]:
        """Return the places of the SIMD vectors that cover `length` weights in each of a filter's `lines`."""
        lanes = self.k.lanes
        vectors = []
        for y in lines:
            for x in range(0, length, lanes):
                mask = self.k.first_lanes(length - x) if length - x < lanes else None
                vectors.append(_FilterVector(y * self.variant.filter_line + x, y * self.variant.input_line + x, mask))
        return vectors
