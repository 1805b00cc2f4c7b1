"""The classic grating experiments, for any model that maps images [n, height, width] to [n] or [n, units].

Each protocol builds its displays, shows them, and averages over phase, as a drifting grating would. The `grating`
sets the image's size and the unit's preferred frequency and orientation. By default it is a `Unit`'s preferred
one, and for any other model `CENTRE`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm.lab.unit import Unit
from divnorm.stimuli.gratings import Grating, display
from divnorm.temporal import evaluating

Model = Callable[[Tensor], Any]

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
    unit: int = 0,
) -> xr.DataArray:
    """Responses by (contrast, diameter) of a disc. By default 42 diameters lead up to the image's width."""
    return measure(model, size_displays(_or_preferred(grating, model), diameters, contrasts), unit)


def surround_orientation(
    model: Model, centre: Grating | None = None, *, orientations: Sequence[float] = range(-90, 91, 15), unit: int = 0
) -> xr.DataArray:
    """Responses by the orientation of an annulus, relative to the centre, over five phases of each.

    The annulus has the centre's contrast, and reaches from its edge to the image's. The attribute `centre_alone`
    is the response without it.
    """
    centre = _or_preferred(centre, model)
    responses = measure(model, surround_displays(centre, orientations), unit)
    alone = measure(model, _displays(lambda phase: [replace(centre, phase=phase)], phase=PHASES), unit)
    return responses.assign_attrs(centre_alone=float(alone))


def contrast_response(
    model: Model, grating: Grating | None = None, *, contrasts: Sequence[float] = CONTRASTS, unit: int = 0
) -> xr.DataArray:
    """Responses by contrast."""
    grating = _or_preferred(grating, model)
    return size_tuning(model, grating, diameters=[grating.diameter], contrasts=contrasts, unit=unit).squeeze("diameter")


def cross_orientation(
    model: Model,
    grating: Grating | None = None,
    *,
    contrasts: Sequence[float] = CONTRASTS[:-1],
    masks: Sequence[float] = (0, 0.06, 0.25, 0.5),
    unit: int = 0,
) -> xr.DataArray:
    """Responses by (mask, contrast), where an orthogonal grating of the mask's contrast is added to the test."""

    grating = _or_preferred(grating, model)

    def plaid(mask: float, contrast: float, phase: float) -> list[Grating]:
        test = replace(grating, contrast=contrast, phase=phase)
        return [test, replace(test, contrast=mask, orientation=grating.orientation + 90, phase=2 * phase)]

    return measure(model, _displays(plaid, mask=masks, contrast=contrasts, phase=PHASES), unit)


def size_displays(grating: Grating, diameters: Sequence[float] | None, contrasts: Sequence[float]) -> xr.DataArray:
    sizes = np.arange(1, 43) * grating.size / 42 if diameters is None else diameters
    return _displays(lambda **levels: [replace(grating, **levels)], contrast=contrasts, diameter=sizes, phase=PHASES)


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


def measure(model: Model, displays: xr.DataArray, unit: int = 0) -> xr.DataArray:
    """One unit's responses to labelled images (..., phase, y, x), averaged over phase."""
    images, responses = torch.from_numpy(displays.values).flatten(0, -3), []
    with evaluating(model):
        for part in images.split(max(1, _PIXELS_AT_A_TIME // images[0].numel())):
            output = torch.as_tensor(model(part)).cpu().double()
            if output.dim() not in (1, 2) or len(output) != len(part):
                raise ValueError(
                    f"The model must give [n] or [n, units] for n = {len(part)} images, not {list(output.shape)}."
                )
            responses.append(output.reshape(len(part), -1)[:, unit])
    layout = displays.isel(y=0, x=0)
    return (
        layout.copy(data=torch.cat(responses).view(layout.shape).numpy()).mean("phase", skipna=False).rename("response")
    )


def _or_preferred(grating: Grating | None, model: Model) -> Grating:
    return grating or (model.preferred if isinstance(model, Unit) else CENTRE)


def _displays(gratings: Callable[..., list[Grating]], **levels: Any) -> xr.DataArray:
    """The display for every combination of the levels."""
    levels = {name: [float(value) for value in values] for name, values in levels.items()}
    images = torch.stack(
        [display(*gratings(**dict(zip(levels, one, strict=True)))) for one in product(*levels.values())]
    )
    return xr.DataArray(images.unflatten(0, [*map(len, levels.values())]).numpy(), levels, [*levels, "y", "x"])
