"""Find where in the image a layer's units look. All measurement of receptive fields is here.

`receptive_fields` traces the geometry of every unit at once. It fills a row or a column of the image with NaN, which
every sum and pool passes on whatever its weights, and the units that turn NaN are those that see it.

Behind attention or a global pool, every unit sees the whole image, so geometry gives no centre. To aim a stimulus at
one unit of any network, `effective_field` therefore weighs each pixel by its influence on that unit.
"""

from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from divnorm._hooks import Carry, Respond, Tap, TapMemory, attach_taps, fork_rng, restoring_attributes, suspend_taps
from divnorm.devices import as_tensor, broadcasts_to, device_of
from divnorm.lab.recorder import Recorder, SequenceModel
from divnorm.temporal.base import check_sequence
from divnorm.temporal.names import LayerNames, mechanisms_in

MaskLike = ArrayLike | slice | tuple[slice | EllipsisType | int, ...]
"""A part of an array is given as a boolean mask, or as slices of its last axes."""

_MAX_COLOURS = 4
_MIN_WIDTH = 3


class _PixelRange(NamedTuple):
    """The first and last pixel that each unit sees along one axis of the image. For a blind unit, first > last."""

    first: Tensor
    last: Tensor
    extent: int
    """The image has this many pixels along the axis."""


def receptive_fields(
    model: SequenceModel, frames: Tensor, regions: Mapping[str, MaskLike], layers: LayerNames | None = None
) -> dict[str, dict[str, Tensor]]:
    """Find the units of each layer whose receptive fields are centred in each region of the image.

    The answer follows from the network's geometry alone, whatever its weights. A unit that sees the image from edge to
    edge has no centre, and is in no region.

    Parameters
    ----------
    model : callable
        A network that takes `[batch, time, ...]`.
    frames : torch.Tensor
        Any input to the model, `[batch, time, ..., height, width]`. Only its shape matters.
    regions : dict
        The regions by name, each as a boolean mask `[height, width]` or a pair of slices. For frames that are vectors,
        a region is a mask `[length]` or one slice.
    layers : str or list of str, optional
        The names or patterns of the layers, as for `record`. By default they are the mechanisms.

    Returns
    -------
    dict
        For each layer and then each region, a boolean mask with the shape of one frame of the layer's output. The
        interventions accept these masks.

    Raises
    ------
    ValueError
        If an operation before a layer drops NaN, as `x > 0` does, since the fields are traced with NaN.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> import divnorm as dn
    >>> network = dn.Sequential(torch.nn.Conv2d(1, 1, 3, stride=2), dn.Additive())
    >>> fields = dn.lab.receptive_fields(network, torch.zeros(1, 1, 1, 5, 9), {"left": np.s_[:, :4]})
    >>> fields["1"]["left"].int().tolist()
    [[[1, 1, 0, 0], [1, 1, 0, 0]]]
    """
    fields, unreached = trace_fields(model, frames, regions, layers)
    if unreached:
        raise ValueError(
            f"Receptive fields are found by passing NaN through the model, and none reached the layer {unreached[0]}. "
            "An operation before it drops NaN, as x > 0 does. Add 0 * x to that operation's result."
        )
    return fields


def trace_fields(
    model: SequenceModel, frames: Tensor, regions: Mapping[str, MaskLike], layers: LayerNames | None
) -> tuple[dict[str, dict[str, Tensor]], list[str]]:
    """Return each layer's masks of the units centred in each region, as `receptive_fields` does.

    Fields are traced by passing NaN through the model, so the layers that no NaN reached are returned too.
    """
    check_sequence(frames)
    if not regions or frames.dim() < 3:
        raise ValueError("Give at least one region by name, and frames that have an axis for it.")
    if frames.dim() == 5 and frames.shape[-1] == 3 and min(frames.shape[2:4]) > _MAX_COLOURS:
        raise ValueError(
            f"Regions lie on the last two axes, and frames of shape {list(frames.shape[2:])} have their colours "
            "there. Use a model that takes [channels, height, width]."
        )
    image_shape = frames.shape[2:][-2:]
    masks = {name: as_mask(region, image_shape, f"The region {name}").cpu() for name, region in regions.items()}
    recorder = Recorder(model, layers, None)
    bypasses = [Tap(layer.module, around=_bypass) for layer in mechanisms_in(recorder.module)]
    with (
        suspend_taps(),
        attach_taps(bypasses),
        recorder.running(),
        fork_rng(device_of(recorder.module)),
        restoring_attributes(recorder.module),  # Otherwise a running mean in the model would stay NaN.
    ):
        by_axis = [_trace_axis(recorder, frames, axis) for axis in range(-len(image_shape), 0)]
    fields = {layer: _centred_in(masks, [ranges[layer] for ranges in by_axis]) for layer in by_axis[0]}
    return fields, [layer for layer, (first, last, _) in by_axis[0].items() if (first > last).all()]


def _bypass(respond: Respond, memory: TapMemory, drive: Tensor, carry: Carry) -> Tensor:
    """Pass a mechanism's input on unchanged, so that its pool does not widen the receptive fields."""
    return drive


def _trace_axis(recorder: Recorder, frames: Tensor, axis: int) -> dict[str, _PixelRange]:
    """Fill each line across one axis of the image with NaN, and return the lines that each layer's units see."""
    extent = frames.shape[axis]
    dtype = frames.dtype if frames.is_floating_point() else torch.float32  # Integers have no NaN.
    chunk_lines, _ = recorder.chunk_shape(frames[0, 0].numel(), 1)
    ranges: dict[str, _PixelRange] = {}
    for lines in torch.arange(extent, dtype=torch.int32).split(chunk_lines):
        marked = torch.zeros(len(lines), 1, *frames.shape[2:], dtype=dtype)
        marked.movedim(axis, 1)[torch.arange(len(lines)), lines] = torch.nan
        for layer, responses in recorder.play(marked, Carry(keep_state=False)).items():
            sees = responses[:, 0].isnan()
            line = lines.view(-1, *[1] * (sees.dim() - 1))
            first = line.where(sees, extent).amin(0)
            last = line.where(sees, -1).amax(0)
            if layer in ranges:
                first = first.minimum(ranges[layer].first)
                last = last.maximum(ranges[layer].last)
            ranges[layer] = _PixelRange(first, last, extent)
    return ranges


def _centred_in(masks: dict[str, Tensor], ranges: list[_PixelRange]) -> dict[str, Tensor]:
    """Return the units whose centres lie in each mask of the image, from the pixels that they see along each axis."""
    is_local = [(first <= last) & (last - first < max(extent - 1, 1)) for first, last, extent in ranges]
    has_centre = torch.stack(is_local).all(0)
    # A centre that falls between two pixels must have both in the region.
    doubled = [(_twice_centre(*pixels), pixels.extent) for pixels in ranges]
    below = tuple((centre // 2).clamp(0, extent - 1) for centre, extent in doubled)
    above = tuple(((centre + 1) // 2).clamp(0, extent - 1) for centre, extent in doubled)
    return {name: has_centre & mask[below] & mask[above] for name, mask in masks.items()}


def _twice_centre(first: Tensor, last: Tensor, extent: int) -> Tensor:
    """Return twice the centre of each field along one axis, which is a whole number of pixels.

    The image's edge cuts short a field that reaches into the padding. On a regular map, its true ends are extrapolated
    from the other fields. Elsewhere, it is taken to be as wide as the widest.
    """
    missing = (last - first).max() - (last - first)
    centre = first + last + missing.where(last == extent - 1, 0) - missing.where(first == 0, 0)
    spreads = [int((centre.amax(axis) - centre.amin(axis)).max()) for axis in range(centre.dim())]
    if not any(spreads):
        return centre
    axis = spreads.index(max(spreads))  # This axis of the map follows the axis of the image.
    first = first.movedim(axis, -1)
    last = last.movedim(axis, -1)
    stride = first.diff().maximum(last.diff()).amax(-1, keepdim=True)
    offsets = stride * torch.arange(first.shape[-1], device="cpu")
    true_first = offsets + (first - offsets).amin(-1, keepdim=True)
    true_last = offsets + (last - offsets).amax(-1, keepdim=True)
    fits = (true_first.maximum(first[..., :1]) == first) & (true_last.minimum(last[..., -1:]) == last)
    return (true_first + true_last).where(fits.all(-1, keepdim=True), centre.movedim(axis, -1)).movedim(-1, axis)


def effective_field(respond: Callable[[Tensor], Tensor], images: Tensor, layer: str) -> tuple[list[float], float]:
    """Return the centre (row and column) and the width, in pixels, of the area that influences some units of a layer.

    `respond` gives those units' activity for `images`, `[n, channels, height, width]`. A pixel's influence is the
    squared gradient of their energy, and the width is four standard deviations of that along its wider axis.
    """
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(respond(images).square().sum(), images)
    influence = gradient.double().square().sum((0, 1))
    if not influence.sum() > 0:
        raise ValueError(f"The image has no effect on {layer}. Choose another layer.")
    centre = []
    width: float = _MIN_WIDTH
    for profile in influence.sum(1) / influence.sum(), influence.sum(0) / influence.sum():
        pixels = torch.arange(len(profile), dtype=profile.dtype)
        centre.append(float(profile @ pixels))
        width = max(width, 4 * float(profile @ (pixels - centre[-1]) ** 2) ** 0.5)
    return centre, width


def as_mask(part: MaskLike, shape: torch.Size, subject: str) -> Tensor:
    """Return a boolean mask of this shape, from one that broadcasts to it or from slices of its last axes.

    An error's message starts with the `subject`, such as "The region left".
    """
    index = (part,) if isinstance(part, slice) else part
    if isinstance(index, tuple) and any(isinstance(item, slice | EllipsisType) for item in index):
        mask = torch.zeros(shape, dtype=torch.bool)
        mask[index if any(item is ... for item in index) else (..., *index)] = True
        if not mask.any():
            raise ValueError(f"{subject} is empty: the slices {part!s} take nothing from the shape {list(shape)}.")
        return mask
    mask = as_tensor(part)
    if mask.dtype != torch.bool or not broadcasts_to(mask, shape):
        raise ValueError(
            f"{subject} must be a boolean mask that broadcasts to {list(shape)}, or a tuple of slices, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask.expand(shape)
