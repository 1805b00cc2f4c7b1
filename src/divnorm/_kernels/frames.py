"""A batch of sequences with time folded into the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.dispatch import can_use_cpu_kernels


class Frames(NamedTuple):
    """One row for each frame, or for each run of equal frames if `runs` is given."""

    rows: Tensor
    batch: int
    time: int
    runs: Tensor | None = None
    """[batch, time]: the row that each frame shows. It never falls."""

    @staticmethod
    def of(sequence: Tensor) -> Frames:
        return Frames(sequence.flatten(0, 1), sequence.shape[0], sequence.shape[1])

    def without_repeats(self) -> Frames:
        """Keep only the frames that differ, in any bit, from the one before. Gradients are not followed."""
        flat = self.rows.detach().contiguous().view(-1).view(torch.uint8).numpy()
        word = np.gcd(flat.size // len(self.rows), 8)
        bits = flat.view(f"u{word}").reshape(self.batch, self.time, -1)
        probes = bits[..., :: 1 + bits.shape[-1] // 32]  # they spare most comparisons when all frames differ
        if (probes[:, 1:] != probes[:, :-1]).any(-1).all():
            return self
        is_new = np.ones((self.batch, self.time), dtype=bool)
        is_new[:, 1:] = (bits[:, 1:] != bits[:, :-1]).any(-1)
        if is_new.all():
            return self
        runs = torch.from_numpy(is_new.cumsum(dtype=np.int64).reshape(is_new.shape) - 1)
        return self._replace(rows=_take(self.rows, torch.from_numpy(np.flatnonzero(is_new))), runs=runs)

    def every_frame(self) -> Frames:
        if self.runs is None:
            return self
        return Frames(_take(self.rows, self.runs.flatten()), self.batch, self.time)

    def last_frame(self) -> Frames:
        if self.time == 1:
            return self
        rows = self.sequence()[:, -1] if self.runs is None else _take(self.rows, self.runs[:, -1])
        return Frames(rows, self.batch, 1)

    def sequence(self) -> Tensor:
        """As [batch, time, ...]."""
        return self.every_frame().rows.unflatten(0, (self.batch, self.time))


def is_channels_last(rows: Tensor) -> bool:
    return rows.dim() > 2 and not rows.is_contiguous() and rows.stride(1) == 1


def channels_last(images: Tensor) -> Tensor:
    """Images in the layout that convolves fastest. Unlike `contiguous`, this also marks grey ones as such."""
    pixels = images.movedim(1, -1)
    return pixels.contiguous().view(-1).view(pixels.shape).movedim(-1, 1)


def row_major(values: Tensor) -> Tensor:
    """Like `Tensor.contiguous`, for the gradient as well as the values.

    A lone image with its channels last has ambiguous strides. The backward pass of torch's batch norm and instance
    norm then takes it for a contiguous one, and gives wrong gradients. So no such image may reach those layers.
    """
    return values.reshape(-1).view(values.shape)


def concat_time(sequences: Sequence[Tensor]) -> Tensor:
    """One after another in time, in the layout of the last."""
    moves = sequences[-1].dim() > 3 and sequences[-1].stride(2) == 1
    parts = [x.movedim(2, -1) if moves else x for x in sequences]
    shape = len(parts[0]), sum(x.shape[1] for x in parts), *parts[0].shape[2:]
    whole = torch.cat(parts, 1, out=output_buffer(shape, *parts))
    return whole.movedim(-1, 2) if moves else whole


def output_buffer(shape: Sequence[int], *sources: Tensor) -> Tensor | None:
    """An `out` on huge pages, or None where torch must make the result itself."""
    is_plain = can_use_cpu_kernels(*sources) and not any(x.requires_grad for x in sources)
    return simd.empty(shape, sources[0].dtype) if is_plain else None


def _take(rows: Tensor, which: Tensor) -> Tensor:
    """`rows[which]` in the same layout, with a backward pass that adds in a fixed order."""
    source = rows.movedim(1, -1) if (moves := is_channels_last(rows)) else rows
    taken = torch.index_select(source, 0, which, out=output_buffer((len(which), *source.shape[1:]), source))
    return taken.movedim(-1, 1) if moves else taken
