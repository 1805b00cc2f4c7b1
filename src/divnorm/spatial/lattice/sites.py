"""The lattice's geometry. A site is 2x2 filter positions, so it has 8 coefficients for each orientation."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.filters import Filters

STRIDE = 3
"""Neighbouring filter positions are this many pixels apart."""
SITE_SIZE = 2 * STRIDE
"""A site covers a square of this many pixels on a side."""
GATE_TYPES = ("along", "across", "oblique")
"""A gate joins two sites along their filters' stripes, across them, or obliquely. Each type has its own prior."""

_GATE_TYPE_NUMBERS = ((1, 2, 0, 2), (0, 2, 1, 2))  # These are the gates to the right and below, at each orientation.


def positions(side: int) -> NDArray[np.int64]:
    """Return the pixel coordinate of each filter position, along an image's side of so many pixels."""
    return STRIDE * np.arange(side // SITE_SIZE * 2) + STRIDE // 2


def centres(side: int) -> NDArray[np.float64]:
    """Return the pixel coordinate of each site's centre, along an image's side of so many pixels."""
    return positions(side).reshape(-1, 2).mean(1)


def coefficients(filters: Filters, images: Tensor) -> Tensor:
    """Filter images into the coefficients of their sites, as `[images, 8, orientations, rows, columns]`.

    The images are mirrored at their edges, and are cut to whole sites.
    """
    kernels = filters.centre().to(images.dtype)
    margin = kernels.shape[-1] // 2 - STRIDE // 2
    rows, columns = (side // SITE_SIZE for side in images.shape[1:])
    # The first pixel's value is filtered separately, so that filters of zero mean give exactly zero for a blank.
    padded = functional.pad((images - images[:, :1, :1])[:, None], [margin] * 4, mode="reflect")
    pairs = functional.conv2d(padded, kernels[:, None], stride=STRIDE)[..., : 2 * rows, : 2 * columns]
    pairs = pairs + images[:, None, :1, :1] * filters.constant_gain[:8, None, None].to(images.dtype)
    return functional.pixel_unshuffle(pairs, 2).unflatten(1, (4, 8)).transpose(1, 2)


def amplitudes(coefficients: Tensor) -> Tensor:
    """Return the amplitude of each even and odd pair of coefficients, laid out by filter position.

    The coefficients are `[..., 8, orientations, rows, columns]`, and the result is `[..., orientations, y, x]`.
    """
    pairs = torch.hypot(*coefficients.transpose(-4, -3).chunk(2, -3))
    return functional.pixel_shuffle(pairs, 2).squeeze(-3)


def noise_covariance(filters: Filters) -> Tensor:
    """Return the covariance of a site's coefficients under the observation noise alone, as `[orientations, 8, 8]`."""
    kernels = filters.centre().double()
    placed = [functional.pad(kernels, (x, STRIDE - x, y, STRIDE - y)) for y in (0, STRIDE) for x in (0, STRIDE)]
    flat = torch.stack(placed, 1).view(4, 8, -1)
    return filters.noise**2 * flat @ flat.mT


class Half(NamedTuple):
    """The mixers of one colour, when the lattice is coloured as a chequerboard so that no two neighbours match.

    The colours swap from one orientation to the next, which gives both halves the same number of mixers.
    """

    members: Tensor
    """The index of each mixer in the flattened `[orientations, rows, columns]`."""
    orientation: Tensor
    neighbours: Tensor
    """The index within the other half of each mixer's right, lower, left and upper neighbour, as `[4, mixers]`."""
    gate_types: Tensor
    """The index in `GATE_TYPES` of the gate to each neighbour, as `[4, mixers]`."""
    has_neighbour: Tensor
    """Whether each neighbour lies within the image, as `[4, mixers]`."""

    def select(self, values: Tensor) -> Tensor:
        """Pick this chequerboard colour's sites from `[..., orientations, rows, columns]`, as `[..., mixers]`."""
        return values.flatten(-3)[..., self.members]

    def gather_neighbours(self, others: Tensor) -> Tensor:
        """Return the values at the four neighbours of each site of this colour, as `[4, images, chains, mixers]`.

        On a chequerboard, all neighbours have the other colour, whose values are `others`, `[images, chains, mixers]`.
        """
        return others.expand(4, -1, -1, -1).gather(3, self.neighbours[:, None, None].expand(-1, *others.shape))


@lru_cache(maxsize=4)
def halves(rows: int, columns: int, device: torch.device) -> tuple[Half, ...]:
    """Divide the mixers of a lattice of this size into the two colours of a chequerboard."""
    grid = torch.meshgrid([torch.arange(n, device=device) for n in (4, rows, columns)], indexing="ij")
    colour = torch.stack(grid).sum(0).flatten() % 2
    index_in_half = torch.where(colour == 1, colour.cumsum(0), (1 - colour).cumsum(0)).view(4, rows, columns) - 1
    moves = [(axis, step) for step in (1, -1) for axis in (2, 1)]
    neighbours = torch.stack([index_in_half.roll(-step, axis) for axis, step in moves]).flatten(1)
    is_inside = torch.stack([grid[axis].roll(-step, axis) == grid[axis] + step for axis, step in moves]).flatten(1)
    orientation = grid[0].flatten()
    gate_types = torch.tensor(_GATE_TYPE_NUMBERS * 2, device=device)[:, orientation]
    return tuple(
        Half(members, orientation[members], neighbours[:, members], gate_types[:, members], is_inside[:, members])
        for members in (colour.eq(0).nonzero()[:, 0], colour.nonzero()[:, 0])
    )


def merge_halves(values: list[Tensor], rows: int, columns: int) -> Tensor:
    """Join the values `[..., mixers]` of the chequerboard's two colours into `[..., orientations, rows, columns]`."""
    order = torch.cat([half.members for half in halves(rows, columns, values[0].device)]).argsort()
    return torch.cat(values, -1)[..., order].unflatten(-1, (4, rows, columns))
