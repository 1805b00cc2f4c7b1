"""Lays out the work and the memory for the kernels of a scan, and launches them."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divnorm import simd
from divnorm.scan import kernels
from divnorm.scan.pool import NO_POOL, Window
from divnorm.scan.trace import Program

_TILE_VECTORS = 128  # of one frame: its state fits the first-level cache
_FEWEST_VECTORS = 16  # shorter runs of memory defeat the prefetcher
_TAPE_BYTES = 384 << 10  # the states of a tile at every frame fit the second-level cache


class Sweep:
    """A scan over frames of one shape: [height, width, channels] if pooled, and otherwise any."""

    def __init__(
        self, program: Program, window: Window, frame: tuple[int, ...], parameters: Tensor, skipped: int
    ) -> None:
        """`parameters` is [count, ...], to broadcast against a frame. The first `skipped` get no response."""
        self.frame, self.dtype, self.parameter_shape = frame, parameters.dtype, parameters.shape
        self.lanes, self.states = simd.lanes_of(self.dtype), len(program.rest)
        height, width, channels = (1, 1, math.prod(frame)) if window == NO_POOL else frame
        self.output = (
            frame if window == NO_POOL else (height // window.height, width // window.width, channels)
        )
        self.covers_frame = window.covers(height, width)
        uniform = math.prod(parameters.shape[1:]) == 1
        self.variant = kernels.Variant(program, window, uniform, ragged=channels % self.lanes > 0)
        self.slots = _slots(height, width, channels, window, self.lanes)
        self.arguments: dict[str, Any] = {
            "parameters": (parameters if uniform else parameters.expand(-1, *self.output)).contiguous(),
            "slots": self.slots,
            "slot_count": len(self.slots),
            "units": math.prod(frame),
            "outputs": math.prod(self.output),
            "width": width,
            "channels": channels,
            "skipped": skipped,
        }

    def forward(self, rows: Tensor, **tensors: Tensor | None) -> None:
        """Fill `response` and `final` from `drive` and `initial`."""
        self._launch(kernels.forward, rows, self._shares(rows), pages=1, **tensors)

    def backward(self, rows: Tensor, **tensors: Tensor | None) -> Tensor:
        """Fill `drive_grad` and `initial_grad`, and return the parameters' gradient in float64."""
        shares, count = self._shares(rows), self.parameter_shape[0]
        table = (self.lanes,) if self.variant.uniform else self.output
        sums = torch.zeros(shares, count, *table, dtype=torch.float64, device="cpu")
        self._launch(kernels.backward, rows, shares, pages=rows.shape[1] + 1, parameter_grad=sums, **tensors)
        if self.variant.uniform:
            return sums.sum((0, 2)).view(self.parameter_shape)
        return sums.sum_to_size(self.parameter_shape)

    def _shares(self, rows: Tensor) -> int:
        return simd.shares_for(len(rows) * len(self.slots), rows.numel() * self.arguments["units"])

    def _launch(self, kernel: Any, rows: Tensor, shares: int, pages: int, **tensors: Tensor | None) -> None:
        (batch, time), area = rows.shape, math.prod(self.variant.window)
        fitting = _TAPE_BYTES // (pages * self.states * self.lanes * self.dtype.itemsize)
        largest = math.ceil(min(max(fitting, _FEWEST_VECTORS), _TILE_VECTORS) / area)
        tiles = max(math.ceil(len(self.slots) / largest), shares if batch % shares else 1)
        tile_size = math.ceil(len(self.slots) / tiles)
        scratch_size = tile_size * self.lanes * (pages * area * self.states + self.parameter_shape[0])
        simd.launch(
            kernel,
            self.variant,
            self.dtype,
            shares,
            rows=rows,
            batch=batch,
            time=time,
            tile_size=tile_size,
            scratch=simd.empty((shares, scratch_size), self.dtype),
            scratch_size=scratch_size,
            **self.arguments,
            **tensors,
        )


@lru_cache(maxsize=64)
def _slots(height: int, width: int, channels: int, window: Window, lanes: int) -> Tensor:
    down, across = height // window.height, width // window.width
    y, x, channel = np.ogrid[:down, :across, :channels:lanes]
    unit = (y * window.height * width + x * window.width) * channels + channel
    output = (y * across + x) * channels + channel
    table = np.stack(np.broadcast_arrays(unit, output, np.minimum(channels - channel, lanes)), -1)
    return torch.from_numpy(table.reshape(-1, 3).astype(np.int64))
