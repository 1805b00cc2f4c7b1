"""Where in the image each unit looks.

A row or a column of the image is filled with NaN, which every sum and pool passes on whatever its weights. The units
that turn NaN are those that see it. So the answer follows from the geometry alone, in any architecture.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.isolation import keeping_generators, keeping_state
from divnorm.devices import as_tensor, device_of
from divnorm.lab.recorder import Model, Names, Recorder
from divnorm.temporal.base import check_sequence
from divnorm.temporal.names import mechanisms_in

_MOST_COLOURS = 4


def receptive_fields(
    model: Model, frames: Tensor, regions: Mapping[str, Any], layers: Names = None
) -> dict[str, dict[str, Tensor]]:
    """For each layer and region, a mask of the units whose receptive fields are centred in it.

    A unit that sees the image from edge to edge has no centre, and is in no region.

    Args:
        frames: Any input, [batch, time, ...]. Only its shape matters.
        regions: Boolean masks [height, width], or pairs of slices. For frames that are vectors, [length].
    """
    fields, unreached = trace_fields(model, frames, regions, layers)
    if unreached:
        raise ValueError(
            f"Receptive fields are found by passing NaN through the model, and none reached the layer {unreached[0]}. "
            "An operation before it drops NaN, as x > 0 does. Add 0 * x to that operation's result."
        )
    return fields


def trace_fields(
    model: Model, frames: Tensor, regions: Mapping[str, Any], layers: Names
) -> tuple[dict[str, dict[str, Tensor]], list[str]]:
    """Return the masks, and the layers whose masks are empty because no NaN reached them."""
    check_sequence(frames)
    if not regions or frames.dim() < 3:
        raise ValueError("Give at least one region by name, and frames that have an axis for it.")
    if frames.dim() == 5 and frames.shape[-1] == 3 and min(frames.shape[2:4]) > _MOST_COLOURS:
        raise ValueError(
            f"Regions lie on the last two axes, and frames of shape {list(frames.shape[2:])} have their colours "
            "there. Use a model that takes [channels, height, width]."
        )
    image = frames.shape[2:][-2:]
    masks = {name: as_mask(region, image, f"The region {name}").cpu() for name, region in regions.items()}
    recorder = Recorder(model, layers, None)
    bypasses = [taps.Tap(x.module, around=lambda _, __, drive, ___: drive) for x in mechanisms_in(recorder.module)]
    with (
        taps.suspended(),
        taps.attached(bypasses),
        recorder.running(),
        keeping_generators(device_of(recorder.module)),
        keeping_state(recorder.module),  # or a running mean in it would stay NaN
    ):
        spans = [_spans(recorder, frames, axis) for axis in range(-len(image), 0)]

    fields = {}
    for layer in spans[0]:
        own = [(*along[layer], extent) for along, extent in zip(spans, image, strict=True)]
        has_centre = torch.stack([(first <= last) & (last - first < max(n - 1, 1)) for first, last, n in own]).all(0)
        # A centre that falls between two pixels must have both in the region.
        doubled = [(_twice_centre(first, last, n), n) for first, last, n in own]
        centres = [tuple(((x + up) // 2).clamp(0, n - 1) for x, n in doubled) for up in (0, 1)]
        fields[layer] = {name: has_centre & mask[centres[0]] & mask[centres[1]] for name, mask in masks.items()}
    return fields, [layer for layer, (first, last) in spans[0].items() if (first > last).all()]


def _twice_centre(first: Tensor, last: Tensor, extent: int) -> Tensor:
    """On a regular map, the ends of the fields that the padding cuts short are extrapolated from the others.

    Elsewhere, such a field is taken to be as wide as the widest.
    """
    lost = (last - first).max() - (last - first)
    centre = first + last + lost * ((last == extent - 1).int() - (first == 0).int())
    ranges = [int((centre.amax(axis) - centre.amin(axis)).max()) for axis in range(centre.dim())]
    if not any(ranges):
        return centre
    axis = ranges.index(max(ranges))  # that of the map which follows this axis of the image
    first, last = first.movedim(axis, -1), last.movedim(axis, -1)
    shifts = first.diff().maximum(last.diff()).amax(-1, keepdim=True) * torch.arange(first.shape[-1], device="cpu")
    start = shifts + (first - shifts).amin(-1, keepdim=True)
    end = shifts + (last - shifts).amax(-1, keepdim=True)
    fits = (start.maximum(first[..., :1]) == first) & (end.minimum(last[..., -1:]) == last)
    return (start + end).where(fits.all(-1, keepdim=True), centre.movedim(axis, -1)).movedim(-1, axis)


def _spans(recorder: Recorder, frames: Tensor, axis: int) -> dict[str, tuple[Tensor, Tensor]]:
    """The first and last pixel along an axis that each unit sees. The first is the larger if it sees none."""
    extent = frames.shape[axis]
    dtype = frames.dtype if frames.is_floating_point() else torch.float32  # integers have no NaN
    spans: dict[str, tuple[Tensor, Tensor]] = {}
    for lines in torch.arange(extent).split(recorder.shape_of_chunks(frames[0, 0].numel(), 1)[0]):
        marked = torch.zeros(len(lines), 1, *frames.shape[2:], dtype=dtype)
        marked.movedim(axis, 1)[torch.arange(len(lines)), lines] = torch.nan
        for layer, responses in recorder.play(marked, Carry(wanted=False)).items():
            sees, line = responses[:, 0].isnan(), lines.int().view(-1, *[1] * (responses.dim() - 2))
            first, last = (extent - (sees * (extent - line)).amax(0)), (sees * (line + 1)).amax(0) - 1
            before = spans.get(layer, (first, last))
            spans[layer] = first.minimum(before[0]), last.maximum(before[1])
    return spans


def as_mask(part: Any, shape: torch.Size, subject: str) -> Tensor:
    """A mask of this shape, from one that broadcasts to it or from slices of its last axes."""
    if isinstance(part, slice) or (isinstance(part, tuple) and all(isinstance(x, slice) or x is ... for x in part)):
        mask = torch.zeros(shape, dtype=torch.bool)
        index = part if isinstance(part, tuple) else (part,)
        mask[index if ... in index else (..., *index)] = True
        if not mask.any():
            raise ValueError(f"{subject} is empty: the slices {part} take nothing from the shape {list(shape)}.")
        return mask
    mask = as_tensor(part)
    if mask.dtype != torch.bool or not broadcasts_to(mask, shape):
        raise ValueError(
            f"{subject} must be a boolean mask that broadcasts to {list(shape)}, or a tuple of slices, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask.expand(shape)


def broadcasts_to(x: Tensor, shape: torch.Size) -> bool:
    return x.dim() <= len(shape) and all(own in (1, n) for own, n in zip(x.shape[::-1], shape[::-1], strict=False))


mask_of = as_mask  # SHIM
