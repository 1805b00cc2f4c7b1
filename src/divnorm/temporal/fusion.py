"""Runs of layers that have a kernel in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm import _kernels
from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._kernels import Frames, Window
from divnorm.temporal import layers as kinds
from divnorm.temporal.mechanism import Mechanism

_THIN_FILTER = 100  # weights: up to this, convolving again costs less than storing the result


class Fused(NamedTuple):
    frames: Frames
    layers: int
    """How many layers were run."""


def fuse(layers: Sequence[nn.Module], frames: Frames, carries: Sequence[Carry], needed: int) -> Fused | None:
    """Run as many of the leading layers as one kernel can, or return None.

    `carries` goes with `layers`, and only the first `needed` of them need frames other than the last.
    """
    first: Any = layers[0]
    frame = tuple(frames.rows.shape[1:])
    if program := _program(first, frames.rows):
        return _adapt(program, layers, frames, frame, carries[0], last=needed == 1)
    maps = kinds.map_shape(first, frame)
    if maps is None or not _in_full_precision(first, frames.rows):
        return None

    is_thin = first.weight[0].numel() <= _THIN_FILTER and min(maps) > 0
    if is_thin and not frames.rows.requires_grad and len(layers) > 1 and (program := _program(layers[1], frames.rows)):
        images = frames._replace(rows=_padded(frames.rows, first))
        done = _adapt(program, layers[1:], images, maps, carries[1], last=needed == 2, before=first)
        return Fused(done.frames, done.layers + 1)
    return _convolve_and_pool(layers, frames, maps)


def _in_full_precision(convolution: Any, images: Tensor) -> bool:
    weights = [x for x in (convolution.weight, convolution.bias) if x is not None]
    return (
        _kernels.kernels_apply(images, *weights)
        and all(x.dtype == images.dtype for x in weights)
        and (convolution.bias is None or convolution.bias.shape == convolution.weight.shape[:1])
        and images.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
    )


def _program(layer: nn.Module, drive: Tensor) -> _kernels.Program | None:
    """That of a mechanism which can run without being called."""
    if not isinstance(layer, Mechanism) or kinds.is_watched(layer) or taps.stands_in_for(layer):
        return None
    is_overridden = type(layer).forward is not Mechanism.forward or type(layer).__call__ is not Mechanism.__call__
    return None if is_overridden else layer.program(drive)


def _adapt(
    program: _kernels.Program,
    layers: Sequence[nn.Module],
    frames: Frames,
    frame: tuple[int, ...],
    carry: Carry,
    **options: Any,
) -> Fused:
    """A mechanism, with the max-pool after it if there is one. Its taps then get means, from the same kernel."""
    mechanism: Any = layers[0]
    window = _fitting_window(layers[1], frame) if len(layers) > 1 else None
    varies_in_window = mechanism.channels is not None and mechanism.channel_dim not in (None, 2, -3)
    summary = taps.content_with(mechanism)
    if window is None or varies_in_window or ((carry.wanted or summary) and not window.covers(*frame[1:])):
        return Fused(mechanism.run_fused(program, frames, frame, carry, **options), 1)
    if summary is None:
        return Fused(mechanism.run_fused(program, frames, frame, carry, window=window, **options), 2)
    sums = frames.rows.new_empty(frames.batch * frames.time, frame[0], dtype=_kernels.working_type(frames.rows))
    totals = _kernels.Totals(sums, absolute=summary == "magnitudes")
    pooled = mechanism.run_fused(program, frames, frame, carry, window=window, totals=totals, **options)
    taps.tap_output(mechanism, Frames(sums[..., None, None] / (frame[1] * frame[2]), frames.batch, frames.time))
    return Fused(pooled, 2)


def _convolve_and_pool(layers: Sequence[nn.Module], frames: Frames, maps: tuple[int, ...]) -> Fused | None:
    """A convolution, then ReLU and a max-pool in either order."""
    if len(layers) < 3:
        return None
    convolution: Any = layers[0]
    relu, pool = layers[1:3] if type(layers[1]) is nn.ReLU else layers[2:0:-1]
    window = _fitting_window(pool, maps)
    if window is None or not kinds.is_plain(relu, nn.ReLU):
        return None
    images = _padded(frames.rows, convolution)
    pooled = _kernels.pooled_convolution(images, convolution.weight, convolution.bias, convolution.stride, window)
    return Fused(frames._replace(rows=pooled), 3)


def _padded(images: Tensor, convolution: Any) -> Tensor:
    above, beside = convolution.padding
    return functional.pad(images, (beside, beside, above, above)) if above or beside else images


def _fitting_window(layer: nn.Module, frame: tuple[int, ...]) -> Window | None:
    window = kinds.pool_window(layer)
    fits = window is not None and len(frame) == 3 and frame[1] >= window.height and frame[2] >= window.width
    return window if fits else None
