"""The lattice's geometry. A site is 2x2 filter positions, so each of its orientations has 8 coefficients."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.filters import Filters

STEP = 3
"""Pixels between filter positions."""
SITE_SIZE = 2 * STEP

KINDS = ("along", "across", "oblique")
"""Of gate, by how it lies to its filters' stripes."""
_KINDS = ((1, 2, 0, 2), (0, 2, 1, 2))  # for each orientation: to the right, and below


def positions(side: int) -> NDArray[np.int64]:
    """Of the filters, along a side of so many pixels."""
    return STEP * np.arange(side // SITE_SIZE * 2) + STEP // 2


def centres(side: int) -> NDArray[np.float64]:
    """Of the sites."""
    return positions(side).reshape(-1, 2).mean(1)


def coefficients(filters: Filters, images: Tensor) -> Tensor:
    """[images, 8, orientations, rows, columns]. Images are mirrored at their edges, and cut to whole sites."""
    kernels = filters.centre().to(images.dtype)
    margin, (rows, columns) = kernels.shape[-1] // 2 - STEP // 2, (side // SITE_SIZE for side in images.shape[1:])
    # A constant is handled apart, so that filters of zero mean give exactly zero for a blank.
    padded = functional.pad((images - images[:, :1, :1])[:, None], [margin] * 4, mode="reflect")
    pairs = functional.conv2d(padded, kernels[:, None], stride=STEP)[..., : 2 * rows, : 2 * columns]
    pairs = pairs + images[:, None, :1, :1] * filters.constant_gain[:8, None, None].to(images.dtype)
    return functional.pixel_unshuffle(pairs, 2).unflatten(1, (4, 8)).transpose(1, 2)


def amplitudes(coefficients: Tensor) -> Tensor:
    """That of each even and odd pair in [..., 8, orientations, rows, columns], as [..., orientations, y, x]."""
    pairs = torch.hypot(*coefficients.transpose(-4, -3).chunk(2, -3))
    return functional.pixel_shuffle(pairs, 2).squeeze(-3)


def noise_covariance(filters: Filters) -> Tensor:
    """[orientations, 8, 8]: that of a site's coefficients under the observation noise."""
    kernels = filters.centre().double()
    placed = [functional.pad(kernels, (x, STEP - x, y, STEP - y)) for y in (0, STEP) for x in (0, STEP)]
    flat = torch.stack(placed, 1).view(4, 8, -1)
    return filters.noise**2 * flat @ flat.mT


class Half(NamedTuple):
    """The mixers of one colour in a chequerboard, whose colours swap from one orientation to the next."""

    members: Tensor
    """[mixers]: their places in the flattened [orientations, rows, columns]."""
    orientation: Tensor
    neighbours: Tensor
    """[4, mixers]: places among the other half's members: right, below, left and above."""
    kinds: Tensor
    """[4, mixers]: of each gate, as a place in `KINDS`."""
    present: Tensor
    """[4, mixers]: false past the image's edge."""

    def of(self, values: Tensor) -> Tensor:
        """Its part of [..., orientations, rows, columns]."""
        return values.flatten(-3)[..., self.members]

    def around(self, others: Tensor) -> Tensor:
        """Each neighbour's value, [4, images, chains, mixers], from the other half's [images, chains, mixers]."""
        return others.expand(4, -1, -1, -1).gather(3, self.neighbours[:, None, None].expand(-1, *others.shape))


@lru_cache(maxsize=4)
def halves(rows: int, columns: int, device: torch.device) -> tuple[Half, ...]:
    grid = torch.meshgrid([torch.arange(n, device=device) for n in (4, rows, columns)], indexing="ij")
    colour = torch.stack(grid).sum(0).flatten() % 2
    place = torch.where(colour == 1, colour.cumsum(0), (1 - colour).cumsum(0)).view(4, rows, columns) - 1
    moves = [(axis, step) for step in (1, -1) for axis in (2, 1)]
    neighbours = torch.stack([place.roll(-step, axis) for axis, step in moves]).flatten(1)
    present = torch.stack([grid[axis].roll(-step, axis) == grid[axis] + step for axis, step in moves])
    orientation, kinds = grid[0].flatten(), torch.tensor(_KINDS * 2, device=device)
    return tuple(
        Half(own, orientation[own], neighbours[:, own], kinds[:, orientation[own]], present.flatten(1)[:, own])
        for own in (colour.eq(0).nonzero()[:, 0], colour.nonzero()[:, 0])
    )


def joined(parts: list[Tensor], rows: int, columns: int) -> Tensor:
    """The inverse of `Half.of`."""
    order = torch.cat([half.members for half in halves(rows, columns, parts[0].device)]).argsort()
    return torch.cat(parts, -1)[..., order].unflatten(-1, (4, rows, columns))


SITE = SITE_SIZE  # SHIM
