"""What is kept of each frame of a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from divnorm._kernels import without_autocast

Reduce = Literal["mean", "magnitude", "channels"] | Callable[[Tensor], Tensor] | None

_PLACES = ("z", "y", "x")


def check_reduce(reduce: Reduce, *, by_region: bool) -> None:
    if callable(reduce) and by_region:
        raise ValueError("With regions, reduce must be 'mean', 'magnitude' or 'channels'.")
    if not callable(reduce) and reduce not in (None, "mean", "magnitude", "channels"):
        raise ValueError(f"reduce must be 'mean', 'magnitude', 'channels', a function or None, not {reduce!r}.")


@dataclass
class Reduction:
    """That of one layer, whose frames come as rows: [frames, ...]."""

    reduce: Reduce
    channel_axis: int
    """That of the rows."""
    fields: Mapping[str, Tensor] | None = None
    """The units of each region."""

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if callable(self.reduce):
            reduced = self.reduce(rows.clone())  # it may work in place
            if not isinstance(reduced, Tensor) or reduced.shape[:1] != rows.shape[:1]:
                raise ValueError("reduce gets [frames, ...], and must return a tensor that keeps the first axis.")
            return reduced.clone()
        rows = magnitudes(rows) if self.reduce == "magnitude" else rows
        if self.fields is not None:
            with without_autocast(rows):
                means = self._weights.to(rows) @ by_place(rows, self.channel_axis)
            return means if self.reduce == "channels" else means.mean(-1)
        if self.reduce is None or rows.dim() == 1:
            return rows.clone()  # the next layer may work in place
        if self.reduce == "channels":
            return rows.clone() if rows.dim() == 2 else by_place(rows, self.channel_axis).mean(1)
        return rows.mean(tuple(range(1, rows.dim())))

    def axes(self, rank: int) -> list[str]:
        """The names of the axes of one reduced frame."""
        if self.fields is not None:
            return ["region", "channel"][:rank]
        if callable(self.reduce) or rank > len(_PLACES) + 1:
            return [f"axis{number}" for number in range(rank)]
        if rank < 2:
            return ["channel"][:rank]
        names = ["token"] if self.channel_axis == rank == 2 else list(_PLACES[1 - rank :])
        names.insert(self.channel_axis - 1, "channel")
        return names

    @cached_property
    def _weights(self) -> Tensor:
        assert self.fields is not None
        inside = by_place(torch.stack([*self.fields.values()]), self.channel_axis).any(-1)
        return inside.double() / inside.sum(1, keepdim=True)


def magnitudes(x: Tensor) -> Tensor:
    """Most responses are their own, and looking costs less than a copy."""
    return x if x.is_cpu and x.numel() and not x.requires_grad and x.amin() >= 0 else x.abs()


def by_place(rows: Tensor, channel_axis: int) -> Tensor:
    """[frames, places, channels]. Units on a single axis count as places."""
    if rows.dim() < 3:
        return rows.reshape(len(rows), -1, 1)
    return rows.movedim(channel_axis, -1).flatten(1, -2)
