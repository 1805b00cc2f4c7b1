"""Lays out the work and the memory for the kernels of a scan, and launches them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.cpu import kernels
from divnorm._kernels.cpu.gradients import ParameterSums, output_gradients
from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.cpu.tiles import Variant
from divnorm._kernels.jobs import TRIAL_FRAMES
from divnorm._kernels.plan import Plan
from divnorm._kernels.pool import NO_POOL, PoolWindow
from divnorm._kernels.simd.checks import Tensors

_TILE_VECTORS = 128  # of one frame: its state fits the first-level cache
_FEWEST_VECTORS = 16  # shorter runs of memory defeat the prefetcher
_TAPE_BYTES = 384 << 10  # the states of a tile at every frame fit the second-level cache


class Sweep:
    """One pass of a scan. `parameters` is [count, ...], to broadcast against a frame."""

    def __init__(
        self, plan: Plan, source: Tensor, filters: Tensor | None, parameters: Tensor, initial: Tensor | None
    ) -> None:
        self.plan, self.source, self.filters, self.parameters = plan, source, filters, parameters
        self.dtype, self.lanes = source.dtype, simd.lanes_of(source.dtype)
        batch, time, window, units = plan.batch, plan.time, plan.window, math.prod(plan.frame)
        is_image = window != NO_POOL or plan.convolution is not None
        height, width, channels = self.image = plan.frame if is_image else (1, 1, units)
        self.output, self.response_shape, self.state_shape = plan.output, plan.response_shape, plan.state_shape

        uniform = math.prod(parameters.shape[1:]) == 1
        absolute = plan.totals is not None and plan.totals.absolute
        self.variant = Variant(plan.program, plan.convolution, window, uniform, channels % self.lanes > 0, absolute)
        self.identity = self.variant, plan.keep_state, plan.totals is None
        self.slots = _slots(height, width, channels, window, self.lanes)
        self.shares = simd.count_workers(batch * len(self.slots), batch * time * units)
        self.arguments: dict[str, Any] = {
            "source": simd.dense(source),
            "parameters": (parameters if uniform else parameters.expand(-1, *self.output)).contiguous(),
            "initial": None if initial is None else simd.dense(initial),
            "rows": torch.arange(batch * time, device="cpu") if plan.runs is None else plan.runs,
            "batch": batch,
            "time": time,
            "skipped": plan.skipped,
            "slots": self.slots,
            "slot_count": len(self.slots),
            "outputs": math.prod(self.output),
            "units": units,
            "width": width,
            "channels": channels,
        }

    @staticmethod
    def trial_frames(plan: Plan) -> int:
        """The same kernels serve every length."""
        return TRIAL_FRAMES

    def forward(self) -> tuple[Tensors, None]:
        plan = self.plan
        response = self.arguments["source"] if plan.in_place else simd.empty(self.response_shape, self.dtype)
        final = simd.empty(self.state_shape, self.dtype) if plan.keep_state else None
        totals = plan.totals and self.source.new_zeros(self.shares, plan.batch * plan.time, plan.frame[-1])
        self._launch(kernels.forward, pages=1, response=response, final=final, totals=totals)
        return (response, final, None if totals is None else totals.sum(0)), None

    def backward(self, gradients: Tensors, needed: Sequence[bool], kept: None) -> Tensors:
        """The gradients of source, filters, parameters and initial state. Sums over units are in float64."""
        source_grad = simd.empty(self.source.shape, self.dtype) if needed[0] else None
        if source_grad is not None and not self.plan.window.covers(*self.image[:2]):
            source_grad.zero_()
        filter_sums = None
        if self.filters is not None and needed[1]:
            filter_sums = self.source.new_zeros(self.shares, *self.filters.shape, dtype=torch.float64)
        sums = ParameterSums(self.parameters, self.shares, self.output, self.variant.uniform)
        initial_grad = simd.empty(self.state_shape, self.dtype) if needed[3] else None
        self._launch(
            kernels.backward,
            pages=self.plan.time + 1,
            **output_gradients(gradients, self.source, self.response_shape),
            source_grad=source_grad,
            filters_grad=filter_sums,
            parameter_grad=sums.cells,
            initial_grad=initial_grad,
        )
        filters_grad = None if filter_sums is None else filter_sums.sum(0).to(self.dtype)
        return [source_grad, filters_grad, sums.gradient(), initial_grad]

    def _launch(self, kernel: Any, pages: int, **arguments: Tensor | int | None) -> None:
        page = math.prod(self.plan.window) * len(self.plan.program.rest) * self.lanes  # numbers for one slot
        tile_size = self._tile_size(pages)
        scratch_size = tile_size * (pages * page + len(self.parameters) * self.lanes)
        if (convolution := self.plan.convolution) and self.filters is not None:
            strip_size = self.plan.time * self.plan.window.height * math.prod(self.image[1:])
            arguments |= {
                "filters": simd.dense(self.filters),
                "taps": _taps(convolution),
                "stride": convolution.stride[1],
                "strips": simd.empty((self.shares, 2, strip_size), self.dtype),
            }
        arguments |= {
            "scratch": simd.empty((self.shares, scratch_size), self.dtype),
            "scratch_size": scratch_size,
            "tile_size": tile_size,
        }
        simd.launch(kernel, self.variant, self.dtype, self.shares, **self.arguments, **arguments)

    def _tile_size(self, pages: int) -> int:
        """In slots. With a convolution, a tile is one line of the output."""
        if self.plan.convolution is not None:
            return len(self.slots) // self.output[0]
        fitting = _TAPE_BYTES // (pages * len(self.plan.program.rest) * self.lanes * self.dtype.itemsize)
        largest = math.ceil(min(max(fitting, _FEWEST_VECTORS), _TILE_VECTORS) / math.prod(self.plan.window))
        fewest_tiles = self.shares if self.plan.batch % self.shares else 1
        return math.ceil(len(self.slots) / max(math.ceil(len(self.slots) / largest), fewest_tiles))


@lru_cache(maxsize=64)
def _taps(convolution: ThinConvolution) -> Tensor:
    return torch.tensor(convolution.taps, device="cpu")


@lru_cache(maxsize=64)
def _slots(height: int, width: int, channels: int, window: PoolWindow, lanes: int) -> Tensor:
    down, across = height // window.height, width // window.width
    y, x, channel = np.ogrid[:down, :across, :channels:lanes]
    unit = (y * window.height * width + x * window.width) * channels + channel
    output = (y * across + x) * channels + channel
    table = np.stack(np.broadcast_arrays(unit, output, np.minimum(channels - channel, lanes), channel), -1)
    return torch.from_numpy(table.reshape(-1, 4).astype(np.int64))
