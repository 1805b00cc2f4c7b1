"""How much sampling each image needs. A faint stimulus on a blank needs far more than a photograph does."""

from collections.abc import Callable

import torch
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

Sample = Callable[[Tensor, int, int, bool], list[Tensor]]
"""(coefficients, sweeps, chains, whether to shift blocks) -> maps by image, beginning with responses and errors."""


def near_threshold(y: Tensor) -> Tensor:
    """Mark the sites, [images, orientations, rows, columns], that hold something amid sites below the noise."""
    energy = y.square().mean(1)
    below = functional.pad(torch.stack([energy < 1, energy >= 0]).float(), [_WINDOW // 2] * 4)
    faint, present = below.unfold(3, _WINDOW, 1).sum(-1).unfold(4, _WINDOW, 1).sum(-1)
    return (faint >= _MOSTLY * present) & (energy > _TRACE)


def sampled(
    sample: Sample, k: Tensor, faint: Tensor, cue: Tensor | None, sweeps: int | None, chains: int, first: int
) -> list[Tensor]:
    """Sample each image for `sweeps`, or if that is None until it is precise. The images are numbered from `first`.

    An image's level says how: 0 moves the mixers one by one, and each level above moves blocks too, for longer.
    """
    is_stiff = cue is not None and float(cue.max()) > 1
    levels = (faint.flatten(1).any(1) | is_stiff).long()
    tolerance = _ELSEWHERE + (_NEAR_THRESHOLD - _ELSEWHERE) * faint.float()
    tolerance = tolerance.repeat_interleave(2, 2).repeat_interleave(2, 3)
    maps: list[Tensor] = []
    for level in range(_ROUNDS):
        if not len(which := (levels == level).nonzero()[:, 0]):
            continue
        # On a few sites, more chains cost next to nothing, and the warm-up of level 1 is already long enough.
        wider = min(max(level - 1, 0), _WIDENINGS) if faint[0, 0].numel() <= _FEW_SITES else 0
        found = sample(k[which], sweeps or SWEEPS * _GROWTH ** (level - wider), chains * _GROWTH**wider, level > 0)
        maps = maps or [x.new_empty(len(k), *x.shape[1:]) for x in found]
        for whole, part in zip(maps, found, strict=True):
            whole[which] = part
        if sweeps is None:
            response, error, *_ = found
            levels[which] += ~(error <= tolerance[which] * response.clamp_min(_SMALL_RESPONSE)).flatten(1).all(1)
    if failed := (first + (levels == _ROUNDS).nonzero()[:, 0]).tolist():
        raise ConvergenceError(
            f"The lattice's responses to images {failed[:20]} did not settle in {_GROWTH ** (_ROUNDS - 1)} times the "
            "usual work. Weaken the cue, or set sweeps yourself and read the result's error.",
            tuple(failed),
        )
    return maps
