"""Which units can see a part of the image.

The part is filled with NaN, which every sum and pool passes on whatever its weights. So the answer follows from the
geometry alone, in any architecture.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from divnorm.lab.recorder import Model, Names, Recorder
from divnorm.temporal import taps
from divnorm.temporal.base import check_sequence
from divnorm.temporal.carry import Carry
from divnorm.temporal.names import mechanisms_in


def receptive_fields(
    model: Model, frames: Tensor, regions: Mapping[str, Any], layers: Names = None
) -> dict[str, dict[str, Tensor]]:
    """For each layer and region, a mask of the units that see some of that region and none of the others.

    Args:
        frames: Any input, [batch, time, ...]. Only its shape matters.
        regions: Boolean masks over a frame, such as [height, width], or tuples of slices for its last axes.
    """
    check_sequence(frames)
    if not regions:
        raise ValueError("regions is empty. Give at least one name with its mask.")
    marked = torch.zeros(len(regions), 1, *frames.shape[2:], dtype=torch.result_type(frames, 0.5))
    for frame, (name, region) in zip(marked[:, 0], regions.items(), strict=True):
        frame.masked_fill_(mask_of(region, frame.shape, f"The region {name}"), torch.nan)

    recorder = Recorder(model, layers, None)
    bypasses = [taps.Tap(x.module, around=lambda _, __, drive, ___: drive) for x in mechanisms_in(recorder.module)]
    with taps.suspended(), taps.attached(bypasses), recorder.running():
        seen = {layer: x[:, 0].isnan() for layer, x in recorder.play(marked, Carry(wanted=False)).items()}
    return {layer: dict(zip(regions, sees & (sees.sum(0) == 1), strict=True)) for layer, sees in seen.items()}


def mask_of(part: Any, shape: torch.Size, subject: str) -> Tensor:
    """A mask of this shape, from one that broadcasts to it or from slices of its last axes."""
    if isinstance(part, slice) or (isinstance(part, tuple) and all(isinstance(x, slice) for x in part)):
        mask = torch.zeros(shape, dtype=torch.bool)
        mask[(..., *(part if isinstance(part, tuple) else [part]))] = True
        return mask
    mask = torch.as_tensor(part)
    fits = mask.dim() <= len(shape) and all(x in (1, y) for x, y in zip(mask.shape[::-1], shape[::-1], strict=False))
    if mask.dtype != torch.bool or not fits:
        raise ValueError(
            f"{subject} must be a boolean mask that broadcasts to {list(shape)}, or a tuple of slices, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask.expand(shape)
