"""Sequences with time folded into the batch, and the memory layouts that they pass through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.dispatch import can_use_cpu_kernels


class Frames(NamedTuple):
    """A batch of sequences with time folded into the batch axis, as the tensor `rows` of shape `[frames, ...]`.

    Consecutive frames that are equal may be stored only once.
    """

    rows: Tensor
    batch: int
    time: int
    runs: Tensor | None = None
    """This `[batch, time]` table holds each frame's row, and never decreases. It is None if no frames share a row."""

    @staticmethod
    def of(sequence: Tensor) -> Frames:
        """Fold the time axis of a `[batch, time, ...]` tensor into its batch axis."""
        return Frames(sequence.flatten(0, 1), sequence.shape[0], sequence.shape[1])

    def without_repeats(self) -> Frames:
        """Store each run of frames that are equal in every bit only once. The frames must not need gradients."""
        raw_bytes = self.rows.detach().contiguous().view(-1).view(torch.uint8).numpy()
        word_size = np.gcd(raw_bytes.size // len(self.rows), 8)
        words = raw_bytes.view(f"u{word_size}").reshape(self.batch, self.time, -1)
        subset = words[..., :: 1 + words.shape[-1] // 32]  # A few words usually show that all frames differ.
        if (subset[:, 1:] != subset[:, :-1]).any(-1).all():
            return self
        is_new = np.ones((self.batch, self.time), dtype=bool)
        is_new[:, 1:] = (words[:, 1:] != words[:, :-1]).any(-1)
        if is_new.all():
            return self
        runs = torch.from_numpy(is_new.cumsum(dtype=np.int64).reshape(is_new.shape) - 1)
        return self._replace(rows=_take_rows(self.rows, torch.from_numpy(np.flatnonzero(is_new))), runs=runs)

    def every_frame(self) -> Frames:
        """Return the same sequences with every frame stored separately, even one that repeats the frame before."""
        if self.runs is None:
            return self
        return Frames(_take_rows(self.rows, self.runs.flatten()), self.batch, self.time)

    def last_frame(self) -> Frames:
        """Return only the last frame of each sequence."""
        if self.time == 1:
            return self
        rows = self.sequence()[:, -1] if self.runs is None else _take_rows(self.rows, self.runs[:, -1])
        return Frames(rows, self.batch, 1)

    def sequence(self) -> Tensor:
        """Return the frames as one `[batch, time, ...]` tensor."""
        return self.every_frame().rows.unflatten(0, (self.batch, self.time))


def is_channels_last(rows: Tensor) -> bool:
    """Return whether the channels of a `[batch, channels, ...]` tensor are innermost in memory."""
    return rows.dim() > 2 and not rows.is_contiguous() and rows.stride(1) == 1


def channels_last(images: Tensor) -> Tensor:
    """Return images in the layout that convolves fastest. Unlike `contiguous`, this sets grey images' strides too."""
    pixels = images.movedim(1, -1)
    return pixels.contiguous().view(-1).view(pixels.shape).movedim(-1, 1)


def row_major(values: Tensor) -> Tensor:
    """Return a contiguous tensor whose gradient will be contiguous too.

    A lone image with its channels last has ambiguous strides. The backward pass of torch's batch norm and instance
    norm then takes it for a contiguous one, and gives wrong gradients. So no such image may reach those layers.
    """
    return values.reshape(-1).view(values.shape)


def concat_time(sequences: Sequence[Tensor]) -> Tensor:
    """Concatenate `[batch, time, ...]` tensors along time, in the memory layout of the last one."""
    is_moved = sequences[-1].dim() > 3 and sequences[-1].stride(2) == 1
    parts = [x.movedim(2, -1) if is_moved else x for x in sequences]
    shape = len(parts[0]), sum(x.shape[1] for x in parts), *parts[0].shape[2:]
    whole = torch.cat(parts, 1, out=output_buffer(shape, *parts))
    return whole.movedim(-1, 2) if is_moved else whole


def output_buffer(shape: Sequence[int], *inputs: Tensor) -> Tensor | None:
    """Return a CPU tensor that is quick to fill, to pass as a torch function's `out`, or None if that is not allowed.

    It is not allowed if any of the function's `inputs` needs gradients, or is one that the CPU's kernels cannot take.
    """
    is_allowed = can_use_cpu_kernels(*inputs) and not any(x.requires_grad for x in inputs)
    return simd.empty(shape, inputs[0].dtype) if is_allowed else None


def _take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]` in the same memory layout, with a backward pass that adds in a fixed order."""
    is_moved = is_channels_last(rows)
    source = rows.movedim(1, -1) if is_moved else rows
    taken = torch.index_select(source, 0, indices, out=output_buffer((len(indices), *source.shape[1:]), source))
    return taken.movedim(-1, 1) if is_moved else taken
