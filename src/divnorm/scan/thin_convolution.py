"""A convolution of images with few channels, whose weight gradient torch computes at a third of full speed."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm import simd
from divnorm.scan.frames import channels_last
from divnorm.simd import Builder


def thin_convolution(images: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Any) -> Tensor:
    """`conv2d` without padding, with the channels last, in float32 or float64."""
    return _ThinConvolution.apply(channels_last(images), channels_last(weight), bias, stride)


class _ThinConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any) -> Tensor:
        ctx.stride = stride
        ctx.save_for_backward(images, weight)
        return functional.conv2d(images, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, maps_grad: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (images_needed, _, bias_needed, _) = ctx.saved_tensors, ctx.needs_input_grad
        images_grad = None
        if images_needed:
            images_grad = torch.nn.grad.conv2d_input(images.shape, weight, maps_grad, ctx.stride)
        if torch.is_grad_enabled():
            weight_grad = torch.nn.grad.conv2d_weight(images, weight.shape, maps_grad, ctx.stride)
            bias_grad = maps_grad.sum((0, 2, 3))
        else:
            weight_grad, bias_grad = _filter_gradients(images, weight.shape, maps_grad, ctx.stride)
        return images_grad, weight_grad, bias_grad if bias_needed else None, None


class _Geometry(NamedTuple):
    taps: tuple[int, ...]  # where each weight meets the image, from the corner of a patch
    step_down: int
    step_across: int
    ragged: bool


def _filter_gradients(
    images: Tensor, shape: torch.Size, maps_grad: Tensor, stride: Any
) -> tuple[Tensor, Tensor]:
    (channels, inputs, height, width), dtype = shape, images.dtype
    line = images.shape[3] * inputs
    taps = tuple(y * line + x for y in range(height) for x in range(width * inputs))
    geometry = _Geometry(taps, stride[0] * line, stride[1] * inputs, channels % simd.lanes_of(dtype) > 0)
    shares = simd.shares_for(len(images), maps_grad.numel())
    sums = images.new_zeros(shares, len(taps) + 1, channels, dtype=torch.float64)
    simd.launch(
        _correlate,
        geometry,
        dtype,
        shares,
        input=simd.dense(images.movedim(1, -1)),
        maps_grad=simd.dense(maps_grad.movedim(1, -1)),
        sums=sums,
        images=len(images),
        image_size=images[0].numel(),
        channels=channels,
        down=maps_grad.shape[2],
        across=maps_grad.shape[3],
    )
    total = sums.sum(0).to(dtype)
    return total[:-1].view(height, width, inputs, channels).permute(3, 2, 0, 1), total[-1]


def _correlate(k: Builder, g: _Geometry, a: Any) -> None:
    """Each register sums, for one weight of several filters, the gradient times the pixel under that weight."""
    taps = [*g.taps, None]  # the last is the bias
    group = math.ceil(len(taps) / math.ceil(len(taps) / (simd.REGISTERS - 4)))
    for image in k.my_part(a.images):
        for channel in k.range(0, a.channels, k.lanes):
            mask = k.first_lanes(a.channels - channel) if g.ragged else None
            for first in range(0, len(taps), group):
                totals = [(tap, k.variable(k.zero)) for tap in taps[first : first + group]]
                for y in k.range(0, a.down):
                    for x in k.range(0, a.across):
                        patch = a.input + image * a.image_size + y * g.step_down + x * g.step_across
                        place = ((image * a.down + y) * a.across + x) * a.channels + channel
                        gradient = (a.maps_grad + place).load(mask)
                        for tap, total in totals:
                            pixel = k.zero.like(1) if tap is None else k.broadcast(patch[tap])
                            total.value = gradient.intrinsic("fmuladd", pixel, total.value)
                for row, (_, total) in enumerate(totals, start=first):
                    (a.sums + (k.share * len(taps) + row) * a.channels + channel).add(total.value, mask)
