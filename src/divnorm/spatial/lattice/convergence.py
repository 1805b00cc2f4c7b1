"""How much sampling each part of an image needs. A faint stimulus on a blank needs far more than a photograph does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from divnorm.errors import ConvergenceError

SWEEPS = 200
_GROWTH, _ROUNDS = 3, 6
_FEW_SITES, _WIDENINGS = 49, 3
_NEAR_THRESHOLD, _ELSEWHERE = 0.05, 0.1  # standard errors, relative to the response
_SMALL_RESPONSE = 0.5  # below which the error is relative to this; a typical response is about 1
_WINDOW, _MOSTLY = 9, 2 / 3  # sites, and the fraction of them that are below the noise
_TRACE = 1e-3  # of the noise's energy: a site with less has next to no response
_HALO = 10  # sites. With 6, a faint stimulus under a wide cue responds 12% more than on a large blank.
_MOST_COVERED = 0.8  # of an image, by its windows

Sample = Callable[[list[int], tuple[slice, slice], int, int, bool], list[Tensor]]
"""(images, rows and columns, sweeps, chains, whether to shift blocks) -> maps, beginning with responses and errors."""


class _Window(NamedTuple):
    """The rows and columns of the sites that are sampled as a lattice of their own, and of those far from its cuts."""

    sampled: tuple[range, ...]
    kept: tuple[range, ...]


def near_threshold(y: Tensor) -> Tensor:
    """Mark the sites, [images, orientations, rows, columns], that hold something amid sites below the noise."""
    energy = y.square().mean(1)
    below = functional.pad(torch.stack([energy < 1, energy >= 0]).float(), [_WINDOW // 2] * 4)
    faint, present = below.unfold(3, _WINDOW, 1).sum(-1).unfold(4, _WINDOW, 1).sum(-1)
    return (faint >= _MOSTLY * present) & (energy > _TRACE)


def sampled(
    sample: Sample, faint: Tensor, cue: Tensor | None, sweeps: int | None, chains: int, first: int
) -> list[Tensor]:
    """Sample each image for `sweeps`, or if that is None until it is precise. The images are numbered from `first`.

    Level 0 moves the mixers one by one, over a whole image. Each level above moves blocks too, for longer, in windows
    about the sites that are still pending.
    """
    count, _, rows, columns = faint.shape
    whole = _Window(*[(range(rows), range(columns))] * 2)
    pending = (faint if cue is None else faint | (cue > 1)).any(1)
    tolerance = _ELSEWHERE + (_NEAR_THRESHOLD - _ELSEWHERE) * faint.float()
    tolerance = tolerance.repeat_interleave(2, 2).repeat_interleave(2, 3)
    maps: list[Tensor] = []
    for level in range(_ROUNDS if sweeps is None else 2):
        jobs = defaultdict(list)
        for image, marked in enumerate(pending.cpu().numpy()):
            windows = [] if not marked.any() else [whole] if sweeps else _windows(marked, whole)
            for window in windows if level else [] if windows == [whole] else [whole]:
                jobs[window].append(image)
        # On a few sites, more chains cost next to nothing, and the warm-up of level 1 is already long enough.
        wider = min(max(level - 1, 0), _WIDENINGS) if rows * columns <= _FEW_SITES else 0
        work = sweeps or SWEEPS * _GROWTH ** (level - wider), chains * _GROWTH**wider
        for window, images in jobs.items():
            found = sample(images, _index(window.sampled), *work, level > 0)
            fineness = [x.shape[-1] // len(window.sampled[1]) for x in found]
            maps = maps or [x.new_zeros(count, 4, n * rows, n * columns) for x, n in zip(found, fineness, strict=True)]
            for everywhere, part, n in zip(maps, found, fineness, strict=True):
                corner = [axis.start for axis in window.sampled]
                everywhere[images, :, *_index(window.kept, n)] = part[..., *_index(window.kept, n, corner)]
        if maps and sweeps is None:
            response, error, *_ = maps
            too_rough = ~(error <= tolerance * response.clamp_min(_SMALL_RESPONSE))
            failing = too_rough.view(count, 4, rows, 2, columns, 2).any((1, 3, 5))
            pending = failing if level else failing | pending
            if not pending.any():
                break
    if sweeps is None and (failed := (first + pending.flatten(1).any(1).nonzero()[:, 0]).tolist()):
        raise ConvergenceError(
            f"The lattice's responses to images {failed[:20]} did not settle in {_GROWTH ** (_ROUNDS - 1)} times the "
            "usual work. Weaken the cue, or set sweeps yourself and read the result's error.",
            tuple(failed),
        )
    return maps


def _windows(pending: NDArray[np.bool_], whole: _Window) -> list[_Window]:
    """Return a window for each cluster of pending sites, or the whole image if they would cover most of it."""
    from scipy import ndimage

    clusters, _ = ndimage.label(ndimage.maximum_filter(pending, 2 * _HALO + 1, mode="constant"))
    boxes = [*zip(ndimage.find_objects(clusters), ndimage.find_objects(clusters * pending), strict=True)]
    if sum(pending[sampled].size for sampled, _ in boxes) > _MOST_COVERED * pending.size:
        return [whole]
    return [_Window(*(tuple(range(axis.start, axis.stop) for axis in box) for box in pair)) for pair in boxes]


def _index(box: tuple[range, ...], fineness: int = 1, corner: Sequence[int] = (0, 0)) -> tuple[slice, slice]:
    """Return a box's slices, in a map that begins at the site `corner` and has `fineness` values along each site."""
    down, across = (
        slice(fineness * (x.start - at), fineness * (x.stop - at)) for x, at in zip(box, corner, strict=True)
    )
    return down, across
