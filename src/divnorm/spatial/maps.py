"""A model's answers all over an image, computed a tile at a time."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.nn import functional

from divnorm.errors import ConvergenceError
from divnorm.spatial.attention import Cues, listed
from divnorm.spatial.estimation import Responses
from divnorm.spatial.filters import ORIENTATIONS, SIZE
from divnorm.spatial.lattice import Lattice, sites
from divnorm.spatial.model import SpatialModel
from divnorm.spatial.sampling import choose, generator_for
from divnorm.spatial.third_order.encoder import Amortized

Progress = Callable[[float], None]
_Tile = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""The y and the x of a tile's locations -> maps [4, y, x] by name."""

_HALO = 8  # sites. What lies further off moves a response by less than its Monte Carlo error.
_CHECKED = 100


def patches_at(image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """[n, 21, 21] about those pixels. The image is mirrored at its edges."""
    offsets = torch.arange(SIZE, device=y.device) - SIZE // 2
    return _mirrored(image, (y[:, None] + offsets)[:, :, None], (x[:, None] + offsets)[:, None])


def exact_maps(model: SpatialModel, image: Tensor, stride: int, progress: Progress, **options: Any) -> xr.Dataset:
    """Each patch is inferred on its own, with the same random numbers, so the tiles leave no trace."""

    def tile(y: Tensor, x: Tensor) -> dict[str, Tensor]:
        places = torch.cartesian_prod(y, x)
        try:
            found = model.estimate(patches_at(image, *places.T), gates=True, **options)
        except ConvergenceError as error:
            row, column = places[error.stimuli[0]].tolist()
            raise ConvergenceError(
                f"The patch at x = {column}, y = {row} did not converge. Try another seed or stride."
            ) from error
        value, errors = (part.T.unflatten(1, (len(y), len(x))) for part in (_with_gates(found), found.error))
        return {**_named(value), "error": errors}

    y, x = _every(stride, image)
    return _tiled(tile, y, x, 24, progress)


def preview_maps(amortized: Amortized, image: Tensor, stride: int, progress: Progress, **options: Any) -> xr.Dataset:
    """Its attributes give its error against exact inference, at locations drawn in proportion to their salience."""
    kernels, half = amortized.model._front_end().kernels.float(), SIZE // 2

    def tile(y: Tensor, x: Tensor) -> dict[str, Tensor]:
        rows, columns = (torch.arange(int(axis[0]) - half, int(axis[-1]) + half + 1) for axis in (y, x))
        # The filters ignore a constant. Removing one first makes that exact for a blank.
        pixels = (_mirrored(image, rows[:, None], columns) - image[0, 0]).to(kernels.device)
        k = functional.conv2d(pixels[None, None], kernels[:, None], stride=stride)[0].flatten(1).T
        return _named(amortized(k).T.unflatten(1, (len(y), len(x))))

    y, x = _every(stride, image)
    maps = _tiled(tile, y, x, 80, progress)
    salience, generator = torch.from_numpy(maps.salience.values), generator_for(0)
    down = choose(salience.sum(1) + 1e-30, _CHECKED, generator)
    across = choose(salience[down] + 1e-30, 1, generator)[:, 0]
    exact = _with_gates(amortized.model.estimate(patches_at(image, y[down], x[across]), gates=True, **options))
    guessed = np.concatenate(
        [maps[name].values[:, down.numpy(), across.numpy()] for name in ("response", "gate") if name in maps]
    )
    return maps.assign_attrs(errors(torch.from_numpy(guessed.T), exact.cpu(), amortized.model.response_scale))


def errors(guessed: Tensor, exact: Tensor, scale: float) -> dict[str, float]:
    """For [n, 4 + gates]. A response's error is relative to it, or to a tenth of a typical one if that is more."""
    difference = (guessed - exact).abs()
    relative = difference[:, :4] / exact[:, :4].clamp_min(0.1 * scale)
    return {
        "median_error": float(relative.median()),
        "95th_percentile_error": float(relative.quantile(0.95)),
        "mean_gate_error": float(difference[:, 4:].mean()),
    }


def lattice_maps(
    lattice: Lattice, image: Tensor, progress: Progress, *, cue: Cues = None, relevance: Cues = None, **options: Any
) -> xr.Dataset:
    """Each tile is inferred with a halo around it. A site's gate is the mean of those to its neighbours in space."""

    def tile(y: Tensor, x: Tensor) -> dict[str, Tensor]:
        reach = _HALO * sites.SITE
        rows, columns = (slice(max(int(axis[0]) - 1 - reach, 0), int(axis[-1]) + 2 + reach) for axis in (y, x))
        cued, relevant = ([one.seen_from(columns.start, rows.start) for one in listed(x)] for x in (cue, relevance))
        found = lattice.infer(image[rows, columns], cue=cued, relevance=relevant, **options)
        around = found.gate_right, found.gate_right.shift(column=1), found.gate_below, found.gate_below.shift(row=1)
        found["gate"] = xr.concat(around, "side").mean("side")
        inside = {"y": y.numpy() - rows.start, "x": x.numpy() - columns.start}
        found = found.sel({**inside, "row": inside["y"], "column": inside["x"]}, method="nearest")
        names = "response", "error", "gate", *(["attention"] if cued or relevant else [])
        return {name: torch.from_numpy(found[name].values) for name in names}

    y, x = (torch.from_numpy(sites.positions(side)) for side in image.shape)
    return _tiled(tile, y, x, 200, progress)


def _with_gates(found: Responses) -> Tensor:
    return found.value if found.gates is None else torch.cat([found.value, found.gates], 1)


def _named(values: Tensor) -> dict[str, Tensor]:
    """Gates have a map only if there is one for each orientation."""
    return {"response": values[:4], **({"gate": values[4:]} if len(values) == 8 else {})}


def _every(stride: int, image: Tensor) -> list[Tensor]:
    return [torch.arange((min(stride, side) - 1) // 2, side, stride) for side in image.shape]


def _mirrored(image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    bottom, right = (side - 1 for side in image.shape)
    return image[bottom - (bottom - y.abs()).abs(), right - (right - x.abs()).abs()]


def _tiled(tile: _Tile, y: Tensor, x: Tensor, side: int, progress: Progress) -> xr.Dataset:
    maps: dict[str, Tensor] = {}
    corners = list(product(range(0, len(y), side), range(0, len(x), side)))
    for number, (top, left) in enumerate(corners, start=1):
        rows, columns = slice(top, top + side), slice(left, left + side)
        for name, values in tile(y[rows], x[columns]).items():
            if name not in maps:
                maps[name] = torch.empty(4, len(y), len(x), dtype=torch.float32)
            maps[name][:, rows, columns] = values
        progress(number / len(corners))
    variables = {name: (("orientation", "y", "x"), values.numpy()) for name, values in maps.items()}
    dataset = xr.Dataset(variables, {"orientation": list(ORIENTATIONS), "y": y.numpy(), "x": x.numpy()})
    return dataset.assign(salience=(("y", "x"), maps["response"].amax(0).numpy()))
