"""Convolution, ReLU and max-pool as one operation for autograd, which never holds the unpooled maps whole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm._kernels import jobs, simd
from divnorm._kernels.cpu import conv_pool_kernels
from divnorm._kernels.frames import channels_last
from divnorm._kernels.pool import PoolWindow
from divnorm._kernels.simd.checks import Tensors, random_like

_CHUNK_BYTES = 8 << 20  # of unpooled maps at a time
_BAND_BYTES = 128 << 10  # of the input at a time, in the backward pass


def pooled_convolution(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, int], window: PoolWindow
) -> Tensor:
    """`max_pool2d(relu(conv2d(images, weight, bias, stride)), window)`, in float32 or float64."""
    inputs = channels_last(images), channels_last(weight), bias
    remember = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return jobs.run(_Job(stride, window, remember), *inputs)[0].movedim(-1, 1)


def _pool(maps: Tensor, pooled: Tensor, won: Tensor | None, window: PoolWindow) -> None:
    (images, height, width, channels), (_, down, across, _) = maps.shape, pooled.shape
    simd.launch(
        conv_pool_kernels.pool,
        (window, channels % simd.lanes_of(maps.dtype) > 0),
        maps.dtype,
        simd.count_workers(images * down, maps.numel()),
        maps=maps,
        pooled=pooled,
        winners=won,
        images=images,
        height=height,
        width=width,
        channels=channels,
        down=down,
        across=across,
    )


class _Job(NamedTuple):
    stride: tuple[int, int]
    window: PoolWindow
    remember: bool
    """Whether the winners are kept for a backward pass."""

    @property
    def family(self) -> str:
        return "pooled convolution"

    def sweep(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> "_Sweep":
        return _Sweep(self, images, weight, bias)

    def plain(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensors:
        maps = functional.conv2d(images, weight, bias, self.stride).relu()
        return [functional.max_pool2d(maps, self.window).movedim(1, -1)]

    def shortened(self) -> "_Job":
        return self

    def random_inputs(self, like: Any, generator: torch.Generator) -> Tensors:
        images, weight, bias = like
        lines = weight.shape[2] + self.stride[0] * (2 * self.window.height - 1)  # they give two pooled ones
        images = random_like(images[:1, :, :lines], generator)
        bias = None if bias is None else random_like(bias, generator)
        return channels_last(images), channels_last(random_like(weight, generator)), bias


class _Sweep(NamedTuple):
    job: _Job
    images: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.job, self.weight.shape, self.images.shape[3]

    def forward(self) -> tuple[Tensors, Tensor | None]:
        (stride, window, remember), images, weight, bias = self
        channels, dtype = len(weight), images.dtype
        height, width = ((images.shape[i] - weight.shape[i]) // stride[i - 2] + 1 for i in (2, 3))
        down, across = height // window.height, width // window.width
        pooled = simd.empty((len(images), down, across, channels), dtype)
        won = simd.empty(pooled.shape, dtype) if remember else None
        chunk = max(1, _CHUNK_BYTES // (height * width * channels * dtype.itemsize))
        for first in range(0, len(images), chunk):
            part = slice(first, first + chunk)
            maps = functional.conv2d(images[part], weight, bias, stride).movedim(1, -1).contiguous()
            _pool(maps, pooled[part], None if won is None else won[part], window)
        return [pooled], won

    def backward(self, gradients: Any, needed: Sequence[bool], kept: Any) -> Tensors:
        (stride, window, _), images, weight, _ = self
        won, dtype = kept, images.dtype
        images, weight = simd.dense(images.movedim(1, -1)), simd.dense(weight.movedim(1, -1))
        (count, height, width, inputs), (_, down, across, channels) = images.shape, won.shape
        geometry = conv_pool_kernels.Geometry(window, (weight.shape[1], weight.shape[2]), stride, inputs, width)
        shares = simd.count_workers(count, won.numel() * weight[0].numel())
        spare_lines = _BAND_BYTES // (geometry.line * dtype.itemsize) - (geometry.kernel[0] - 1)
        band = min(max(spare_lines // (window.height * stride[0]), -(-24 // across)), down)
        shifts = [
            y * stride[0] * geometry.line + x * stride[1] * inputs
            for y in range(window.height)
            for x in range(window.width)
        ]
        images_needed, weight_needed, bias_needed = needed
        input_grad = simd.empty(images.shape, dtype) if images_needed else None
        weight_grad = weight.new_zeros(shares, *weight.shape) if weight_needed else None
        bias_grad = weight.new_zeros(shares, channels, dtype=torch.float64)
        simd.launch(
            conv_pool_kernels.backward,
            geometry,
            dtype,
            shares,
            input=images,
            weight=weight,
            winners=won,
            pooled_grad=simd.dense(gradients[0]),
            input_grad=input_grad,
            weight_grad=weight_grad,
            bias_grad=bias_grad,
            shifts=torch.tensor([0, *shifts], device="cpu"),
            counts=simd.empty((shares, channels), torch.int64),
            places=simd.empty((shares, channels, band * across), torch.int64),
            values=simd.empty((shares, channels, band * across), dtype),
            images=count,
            height=height,
            channels=channels,
            down=down,
            across=across,
            band=band,
        )
        return (
            None if input_grad is None else input_grad.movedim(-1, 1),
            None if weight_grad is None else weight_grad.sum(0).movedim(-1, 1),
            bias_grad.sum(0).to(dtype) if bias_needed else None,
        )
