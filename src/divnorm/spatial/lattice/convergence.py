"""How much sampling each part of an image gets. A faint stimulus on a blank needs far more than a photograph does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from divnorm.errors import ConvergenceError

_DEFAULT_SWEEPS = 200
_GROWTH = 3  # Each level does this many times the work of the level below.
_LEVELS = 6
_FEW_SITES = 49  # A lattice of up to this many sites grows its work by adding chains, at up to three of the levels.
_LEVELS_WITH_MORE_CHAINS = 3
_TOLERANCE_NEAR_THRESHOLD = 0.05  # The tolerances are standard errors, relative to the response.
_TOLERANCE_ELSEWHERE = 0.1
_SMALL_RESPONSE = 0.5  # A smaller response has its error measured relative to this. A typical response is about 1.
_NEIGHBOURHOOD = 9  # A site is near threshold if two thirds of a square this many sites wide is below the noise.
_NEGLIGIBLE_ENERGY = 1e-3  # A site with less than this fraction of the noise's energy has next to no response.
_HALO = 10  # With a halo of 6 sites, a faint stimulus under a wide cue responds 12% more than on a large blank.
_MAX_COVERED = 0.8  # If the regions would cover more of an image than this, the whole image is sampled.

RegionSampler = Callable[[list[int], tuple[slice, slice], int, int, bool], list[Tensor]]
"""A function of the images' numbers, a region's rows and columns, the sweeps, the chains, and whether to shift blocks.
It returns maps `[images, orientations, ...]` of the region, beginning with the responses and their errors."""


class _Region(NamedTuple):
    """A rectangle of the lattice that is sampled on its own, to refine a part of an image.

    `sampled` is its rows and columns. `kept` is the inner ones, whose results are used since they lie far from a cut
    edge.
    """

    sampled: tuple[range, ...]
    kept: tuple[range, ...]


def near_threshold(y: Tensor) -> Tensor:
    """Mark the faint stimuli on a blank, which are slow to sample, as `[images, orientations, rows, columns]`.

    `y` holds the coefficients in units of the noise. A site is marked if it has some contrast while two thirds of the
    sites around it are below the noise.
    """
    energy = y.square().mean(1)
    flags = functional.pad(torch.stack([energy < 1, energy >= 0]).float(), [_NEIGHBOURHOOD // 2] * 4)
    below_noise, inside_image = flags.unfold(3, _NEIGHBOURHOOD, 1).sum(-1).unfold(4, _NEIGHBOURHOOD, 1).sum(-1)
    return (below_noise >= 2 / 3 * inside_image) & (energy > _NEGLIGIBLE_ENERGY)


def sample_until_precise(
    sample: RegionSampler, faint: Tensor, cue: Tensor | None, sweeps: int | None, chains: int, first_image: int
) -> list[Tensor]:
    """Sample each image for `sweeps`, or until it is precise if that is None, and return the maps of whole images.

    The work rises in levels. Level 0 moves the mixers one by one, over a whole image. Each level above also shifts
    blocks of mixers together, and runs for longer, in regions about the sites that are not yet precise. The `faint` and
    the strongly cued sites always need level 1. An error numbers the images from `first_image`.
    """
    count, _, rows, columns = faint.shape
    whole = _Region((range(rows), range(columns)), (range(rows), range(columns)))
    pending = (faint if cue is None else faint | (cue > 1)).any(1)
    tolerance = _TOLERANCE_ELSEWHERE + (_TOLERANCE_NEAR_THRESHOLD - _TOLERANCE_ELSEWHERE) * faint.float()
    tolerance = tolerance.repeat_interleave(2, 2).repeat_interleave(2, 3)
    maps: list[Tensor] = []
    for level in range(_LEVELS if sweeps is None else 2):
        # On a few sites, more chains cost next to nothing, and the warm-up of level 1 is already long enough.
        widenings = min(max(level - 1, 0), _LEVELS_WITH_MORE_CHAINS) if rows * columns <= _FEW_SITES else 0
        level_sweeps = sweeps or _DEFAULT_SWEEPS * _GROWTH ** (level - widenings)
        for region, images in _plan_level(level, pending, whole, is_adaptive=sweeps is None).items():
            results = sample(images, _slices(region.sampled), level_sweeps, chains * _GROWTH**widenings, level > 0)
            corner = [axis.start for axis in region.sampled]
            per_site = [result.shape[-1] // len(region.sampled[1]) for result in results]
            maps = maps or [results[0].new_zeros(count, 4, n * rows, n * columns) for n in per_site]
            for whole_map, result, n in zip(maps, results, per_site, strict=True):
                whole_map[images, :, *_slices(region.kept, n)] = result[..., *_slices(region.kept, n, corner)]
        if maps and sweeps is None:
            response, error, *_ = maps
            is_rough = ~(error <= tolerance * response.clamp_min(_SMALL_RESPONSE))
            # A site holds 2 × 2 locations, and fails if any of them does at any of the four orientations.
            failing = is_rough.view(count, 4, rows, 2, columns, 2).any((1, 3, 5))
            pending = failing if level else failing | pending
            if not pending.any():
                break
    if sweeps is None and pending.any():
        failed = (first_image + pending.flatten(1).any(1).nonzero()[:, 0]).tolist()
        raise ConvergenceError(
            f"The lattice's responses to images {failed[:20]} did not settle in {_GROWTH ** (_LEVELS - 1)} times the "
            "usual work. Weaken the cue, or set `sweeps` yourself and read the result's error.",
            tuple(failed),
        )
    return maps


def _plan_level(level: int, pending: Tensor, whole: _Region, is_adaptive: bool) -> dict[_Region, list[int]]:
    """Return the regions to sample in one pass of refinement, each with the numbers of the images that need it.

    `pending` marks the sites that need more sampling, as `[images, rows, columns]`. The first pass, `level` 0, covers
    whole images. Later ones cover only the surroundings of the pending sites, if `is_adaptive`.
    """
    plan = defaultdict(list)
    for image, pending_sites in enumerate(pending.cpu().numpy()):
        regions = []
        if pending_sites.any():
            regions = _regions_around(pending_sites, whole) if is_adaptive else [whole]
        if level == 0:  # Every image is sampled whole, unless level 1 is going to replace all of it.
            regions = [] if regions == [whole] else [whole]
        for region in regions:
            plan[region].append(image)
    return plan


def _regions_around(pending: NDArray[np.bool_], whole: _Region) -> list[_Region]:
    """Return a padded rectangle around each cluster of the sites that `pending` marks as needing more sampling.

    If the rectangles would cover most of the image, return the `whole` image instead.
    """
    from scipy import ndimage

    clusters, _ = ndimage.label(ndimage.maximum_filter(pending, 2 * _HALO + 1, mode="constant"))
    boxes = list(zip(ndimage.find_objects(clusters), ndimage.find_objects(np.where(pending, clusters, 0)), strict=True))
    if sum(pending[sampled].size for sampled, _ in boxes) > _MAX_COVERED * pending.size:
        return [whole]
    return [_Region(*(tuple(range(axis.start, axis.stop) for axis in box) for box in pair)) for pair in boxes]


def _slices(box: tuple[range, ...], per_site: int = 1, corner: Sequence[int] = (0, 0)) -> tuple[slice, slice]:
    """Return the row and column slices that cut a `box` of lattice sites out of an array.

    The array begins at the site `corner`, and has `per_site` entries for each site along each axis.
    """
    down, across = (
        slice(per_site * (x.start - at), per_site * (x.stop - at)) for x, at in zip(box, corner, strict=True)
    )
    return down, across
