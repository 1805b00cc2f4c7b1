"""The classic grating experiments, for any model that maps images [n, height, width] to [n] or [n, units].

Each protocol builds its displays, shows them, and averages over phase, as a drifting grating would. It subtracts the
response to mid-grey, which the result keeps as its attribute `blank`. The `grating` sets the image's size and the
unit's preferred frequency and orientation. By default it is a `Unit`'s preferred one, and for any other model
`CENTRE`. `unit` is a column of the model's output. A list of them gives the result a first axis of units.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm._hooks.isolation import keeping_generators
from divnorm.devices import as_tensor, device_of
from divnorm.lab.protocols.courses import ROUNDING
from divnorm.lab.protocols.unit import Unit
from divnorm.stimuli.gratings import Grating, display
from divnorm.temporal import Temporal, evaluating

Model = Callable[[Tensor], Any]
Units = int | Sequence[int]

PHASES = (0, 72, 144, 216, 288)
CONTRASTS = (0, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.12, 0.25, 0.5, 1)
CENTRE = Grating(diameter=11, contrast=0.3)
"""It covers the centre filters, and a part of the surround's."""
_PIXELS_AT_A_TIME = 1 << 21


def size_tuning(
    model: Model,
    grating: Grating | None = None,
    *,
    diameters: Sequence[float] | None = None,
    contrasts: Sequence[float] = (1.0, 0.1),
    unit: Units = 0,
) -> xr.DataArray:
    """Responses by (contrast, diameter) of a disc. By default 42 diameters lead up to the image's width."""
    return measure(model, size_displays(_or_preferred(grating, model), diameters, contrasts), unit)


def surround_orientation(
    model: Model, centre: Grating | None = None, *, orientations: Sequence[float] = range(-90, 91, 15), unit: Units = 0
) -> xr.DataArray:
    """Responses by the orientation of an annulus, relative to the centre, over five phases of each.

    The annulus has the centre's contrast, and reaches from its edge to the image's. The attribute `centre_alone`
    is the response without it.
    """
    centre = _or_preferred(centre, model)
    responses = measure(model, surround_displays(centre, orientations), unit)
    alone = measure(model, _displays(lambda phase: [replace(centre, phase=phase)], phase=PHASES), unit)
    return responses.assign_attrs(centre_alone=alone.values if alone.ndim else float(alone))


def contrast_response(
    model: Model, grating: Grating | None = None, *, contrasts: Sequence[float] = CONTRASTS, unit: Units = 0
) -> xr.DataArray:
    """Responses by contrast."""
    grating = _or_preferred(grating, model)
    return measure(model, _discs(grating, [grating.diameter], contrasts), unit).squeeze("diameter")


def cross_orientation(
    model: Model,
    grating: Grating | None = None,
    *,
    contrasts: Sequence[float] = CONTRASTS[:-1],
    masks: Sequence[float] = (0, 0.06, 0.25, 0.5),
    unit: Units = 0,
) -> xr.DataArray:
    """Responses by (mask, contrast), where an orthogonal grating of the mask's contrast is added to the test."""

    grating = _or_preferred(grating, model)

    def plaid(mask: float, contrast: float, phase: float) -> list[Grating]:
        test = replace(grating, contrast=contrast, phase=phase)
        return [test, replace(test, contrast=mask, orientation=grating.orientation + 90, phase=2 * phase)]

    return measure(model, _displays(plaid, mask=masks, contrast=contrasts, phase=PHASES), unit)


def size_displays(grating: Grating, diameters: Sequence[float] | None, contrasts: Sequence[float]) -> xr.DataArray:
    sizes = np.arange(1, 43) * grating.size / 42 if diameters is None else diameters
    if any(grating.size < x < math.inf for x in _levels("diameter", sizes)):
        raise ValueError(
            f"A disc cannot be wider than the image's {grating.size} pixels. Give a larger Grating or smaller discs."
        )
    return _discs(grating, sizes, contrasts)


def _discs(grating: Grating, diameters: Any, contrasts: Sequence[float]) -> xr.DataArray:
    return _displays(
        lambda **levels: [replace(grating, **levels)], contrast=contrasts, diameter=diameters, phase=PHASES
    )


def surround_displays(centre: Grating, orientations: Sequence[float]) -> xr.DataArray:
    if not centre.diameter < centre.size:
        raise ValueError(f"The centre's diameter must be under the image's {centre.size} pixels, to leave a surround.")
    annulus = replace(centre, hole=centre.diameter, diameter=centre.size)

    pairs = list(product(PHASES, PHASES))

    def both(orientation: float, phase: float) -> list[Grating]:
        inner, outer = pairs[int(phase)]
        return [
            replace(centre, phase=inner),
            replace(annulus, orientation=centre.orientation + orientation, phase=outer),
        ]

    return _displays(both, orientation=orientations, phase=range(len(pairs)))


def measure(model: Model, displays: xr.DataArray, unit: Units = 0) -> xr.DataArray:
    """Return the responses to labelled images (..., phase, y, x), averaged over phase, less that to mid-grey."""
    if isinstance(model, Temporal):
        raise TypeError("This model takes sequences. To show it gratings, choose one of its units with lab.Unit.")
    chosen = as_tensor(unit)
    if chosen.dim() > 1 or chosen.is_floating_point() or chosen.dtype == torch.bool or not chosen.numel():
        raise ValueError(f"unit must be the number of a column of the model's output, or a list of them, not {unit}.")
    images, columns = as_tensor(displays.values).flatten(0, -3), chosen.flatten().tolist()
    grey = torch.full_like(images[:1], 0.5)
    if isinstance(model, Unit):  # it adapts to the blank at each call, and makes batches of its own
        device, parts = device_of(model.model), [torch.cat([images, grey])]
        model = model.activity
    else:
        device, parts = device_of(model), [*images.split(max(1, _PIXELS_AT_A_TIME // images[0].numel())), grey]
    with keeping_generators(device):
        activity = np.concatenate([_respond(model, part, columns) for part in parts])
    shown, blank = activity[:-1], activity[-1]
    if not np.isfinite(blank).all():
        raise ValueError("The model's response to mid-grey is not finite, so it cannot be subtracted. Make it finite.")

    layout = displays.isel(y=0, x=0).expand_dims(unit=columns)
    responses = layout.copy(data=(shown - blank).T.reshape(layout.shape)).mean("phase", skipna=False)
    # The phases of a linear unit cancel, but for rounding. A rectified unit is linear for faint or small gratings.
    sizes = layout.copy(data=np.abs(shown).T.reshape(layout.shape)).max("phase", skipna=False)
    is_linear = np.abs(responses.values.reshape(len(columns), -1)).max(1) <= ROUNDING * np.abs(shown).max(0)
    is_rounding = (abs(responses) <= ROUNDING * sizes) | xr.Variable("unit", is_linear)
    responses = responses.where(~is_rounding, 0).rename("response")
    if chosen.dim():
        return responses.assign_attrs(blank=blank)
    return responses.isel(unit=0, drop=True).assign_attrs(blank=float(blank[0]))


def _respond(model: Model, images: Tensor, columns: list[int]) -> np.ndarray:
    """Return [images, columns]."""
    with evaluating(model):
        output = as_tensor(model(images)).detach().cpu().double()
    if output.dim() not in (1, 2) or len(output) != len(images):
        raise ValueError(
            f"The model must give [n] or [n, units] for n = {len(images)} images, not {list(output.shape)}."
        )
    output = output.reshape(len(images), -1)
    if not all(-output.shape[1] <= column < output.shape[1] for column in columns):
        raise ValueError(f"The model has units 0 to {output.shape[1] - 1}, not {', '.join(map(str, columns))}.")
    return output[:, columns].numpy()


def _or_preferred(grating: Grating | None, model: Model) -> Grating:
    if not isinstance(grating, Grating | None):
        raise TypeError(f"The second argument must be a Grating, not {grating!r}. Give other settings by name.")
    return grating or (model.preferred if isinstance(model, Unit) else CENTRE)


def _levels(name: str, values: Any) -> list[float]:
    levels: list[float] = as_tensor(values, torch.float64, "cpu").flatten().tolist()
    if not levels:
        raise ValueError(f"Give at least one {name}.")
    return levels


def _displays(gratings: Callable[..., list[Grating]], **levels: Any) -> xr.DataArray:
    """The display for every combination of the levels."""
    levels = {name: _levels(name, values) for name, values in levels.items()}
    images = torch.stack(
        [display(*gratings(**dict(zip(levels, one, strict=True)))) for one in product(*levels.values())]
    )
    return xr.DataArray(images.unflatten(0, [*map(len, levels.values())]).numpy(), levels, [*levels, "y", "x"])
