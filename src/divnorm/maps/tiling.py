"""A model's answers all over an image, computed a tile at a time."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn import functional

from divnorm.errors import ConvergenceError
from divnorm.spatial.attention import Cues, listed
from divnorm.spatial.estimation import Responses
from divnorm.spatial.filters import SIZE
from divnorm.spatial.lattice import Lattice, sites
from divnorm.spatial.model import SpatialModel
from divnorm.spatial.sampling import choose, generator_for
from divnorm.spatial.third_order.encoder import Amortized

Progress = Callable[[float], None]
_Tile = Callable[[Tensor, Tensor], dict[str, Tensor]]
"""The y and the x of a tile's locations -> maps [layers, y, x] by name."""

_HALO = 8  # sites. What lies further off moves a response by less than its Monte Carlo error.
_CHECKED = 100
_MOST_ERROR, _MOST_GATE_ERROR = 0.1, 0.05  # of a preview that passes its check
_SQUARE, _SUSPECTS = 8, 100  # a preview's least familiar location is checked in up to this many squares of this side
_REACH = 2  # locations, within which the neighbours of one that is wrong are checked too
_MOST_MENDED = 10_000  # locations. With more, exact inference at its usual stride is as quick.
_BRIEFLY: dict[str, Any] = {"tolerance": 0.03, "max_draws": 10_000}


def patches_at(image: Tensor, y: Tensor, x: Tensor, *, shape: Sequence[int] = (SIZE, SIZE)) -> Tensor:
    """[n, *shape] about those pixels. The image is mirrored at its edges."""
    down, across = (torch.arange(side, device=y.device) - side // 2 for side in shape)
    return _mirrored(image, (y[:, None] + down)[:, :, None], (x[:, None] + across)[:, None])


def exact_maps(model: SpatialModel, image: Tensor, stride: int, progress: Progress, **options: Any) -> xr.Dataset:
    """Each patch is inferred on its own, with the same random numbers, so the tiles leave no trace."""

    def tile(y: Tensor, x: Tensor) -> dict[str, Tensor]:
        places = torch.cartesian_prod(y, x)
        try:
            found = _estimate(model, image, places[:, 0], places[:, 1], options)
        except ConvergenceError as error:
            row, column = places[error.stimuli[0]].tolist()
            raise ConvergenceError(
                f"The patch at x = {column}, y = {row} did not converge. Try another seed or stride."
            ) from error
        return _layers({"response": found.value, "gate": found.gates, "error": found.error}, y, x)

    y, x = _every(stride, image)
    return _labelled(model, _tiled(tile, y, x, 24, progress), y, x)


def preview_maps(amortized: Amortized, image: Tensor, stride: int, progress: Progress, **options: Any) -> xr.Dataset:
    """Its attributes give its error against exact inference, at locations drawn in proportion to their salience.

    One that passes this check is then mended where it is wrong, at as many places as its `mended_locations` says.
    """
    model, filters = amortized.model, amortized.model._front_end()
    kernels, count = filters.kernels.float(), len(model.orientations)
    first = next(layer for layer in amortized.encoder.modules() if isinstance(layer, nn.Linear))

    def tile(y: Tensor, x: Tensor) -> dict[str, Tensor]:
        sides = zip((y, x), kernels.shape[1:], strict=True)
        rows, columns = (torch.arange(int(axis[0]), int(axis[-1]) + side) - side // 2 for axis, side in sides)
        # Treating a constant apart makes a blank's coefficients exact.
        pixels = (_mirrored(image, rows[:, None], columns) - image[0, 0]).to(kernels.device)
        k = functional.conv2d(pixels[None, None], kernels[:, None], stride=stride)[0].flatten(1).T
        inputs, alone = amortized.inputs(k + float(image[0, 0]) * filters.constant_gain.float())
        values = amortized.decode(inputs, alone)
        # The first layer whitens its inputs, so its output is long for a patch unlike those that it was fitted to.
        novelty = first(inputs).norm(dim=1, keepdim=True)
        return _layers({"response": values[:, :count], "gate": values[:, count:], "novelty": novelty}, y, x)

    y, x = _every(stride, image)
    layers = _tiled(tile, y, x, 80, progress)
    responses, gates, novelty = layers["response"], layers["gate"], layers.pop("novelty")

    def compare(down: Tensor, across: Tensor, **effort: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sampler's responses and gates at some locations, and the errors of the preview's responses."""
        exact = _estimate(model, image, y[down], x[across], options | effort)
        assert exact.gates is not None
        response = exact.value.T.to(responses)
        # A response's error is relative to it, or to a tenth of a typical one if that is more.
        relative = (responses[:, down, across] - response).abs() / response.clamp_min(0.1 * model.response_scale)
        return response, exact.gates.T.to(gates), relative

    def mend(places: Tensor) -> Tensor:
        """Put the sampler's values where the preview's are wrong, and return those of these flat indices."""
        down, across = places // len(x), places % len(x)
        try:
            response, gate, relative = compare(down, across, **_BRIEFLY)
        except ConvergenceError as error:  # such a patch can take the sampler seconds
            quick = places[~torch.isin(torch.arange(len(places)), torch.tensor(error.stimuli))]
            return mend(quick) if len(quick) else quick
        wrong = relative.amax(0) > _MOST_ERROR
        for layer, values in (responses, response), (gates, gate):
            layer[:, down[wrong], across[wrong]] = values[:, wrong]
        return places[wrong]

    salience, generator = responses.amax(0), generator_for(0)
    down = choose(salience.sum(1) + 1e-30, _CHECKED, generator)
    across = choose(salience[down] + 1e-30, 1, generator)[:, 0]
    _, gate, relative = compare(down, across)
    errors = {
        "median_error": float(relative.median()),
        "95th_percentile_error": float(relative.quantile(0.95)),
        "mean_gate_error": float((gates[:, down, across] - gate).abs().mean()),
    }
    if is_close(errors):
        errors["mended_locations"] = _mend_from(novelty, mend)
    return _labelled(model, layers, y, x).assign_attrs(errors)


def _mend_from(novelty: Tensor, mend: Callable[[Tensor], Tensor]) -> int:
    """Mend the least familiar locations, and go on around each that was wrong. Return how many were."""
    height, width = novelty.shape[1:]
    _, peaks = functional.max_pool2d(novelty, _SQUARE, ceil_mode=True, return_indices=True)
    ranks = functional.avg_pool2d(novelty, _SQUARE, ceil_mode=True).flatten().argsort(descending=True, stable=True)
    pending = seen = peaks.flatten()[ranks[: min(_SUSPECTS, len(ranks) // 10 + 1)]]
    reach, count = torch.arange(-_REACH, _REACH + 1), 0
    while len(pending) and count <= _MOST_MENDED:
        wrong = torch.cat([mend(part) for part in pending.split(512)])[:, None]
        down, across = (wrong // width + reach).clamp(0, height - 1), (wrong % width + reach).clamp(0, width - 1)
        near = (down[:, :, None] * width + across[:, None]).unique()
        pending = near[~torch.isin(near, seen)]
        seen, count = torch.cat([seen, pending]), count + len(wrong)
    return count


def is_close(errors: Mapping[Any, Any]) -> bool:
    """Return whether a preview with these attributes passes its check."""
    is_usually_right = errors["95th_percentile_error"] <= _MOST_ERROR and errors["mean_gate_error"] <= _MOST_GATE_ERROR
    return bool(is_usually_right and errors.get("mended_locations", 0) <= _MOST_MENDED)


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
    return _labelled(lattice, _tiled(tile, y, x, 200, progress), y, x)


def _estimate(model: SpatialModel, image: Tensor, y: Tensor, x: Tensor, options: dict[str, Any]) -> Responses:
    """Infer the patches about some pixels, with their gates."""
    return model.estimate(patches_at(image, y, x, shape=model._front_end().kernels.shape[1:]), gates=True, **options)


def _layers(columns: dict[str, Tensor | None], y: Tensor, x: Tensor) -> dict[str, Tensor]:
    """Turn each [locations, layers] into [layers, y, x], and leave out those that the model lacks."""
    return {name: own.T.unflatten(1, (len(y), len(x))) for name, own in columns.items() if own is not None}


def _every(stride: int, image: Tensor) -> list[Tensor]:
    return [torch.arange((min(stride, side) - 1) // 2, side, stride) for side in image.shape]


def _mirrored(image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    bottom, right = (side - 1 for side in image.shape)
    return image[bottom - (bottom - y.abs()).abs(), right - (right - x.abs()).abs()]


def _tiled(tile: _Tile, y: Tensor, x: Tensor, side: int, progress: Progress) -> dict[str, Tensor]:
    maps: dict[str, Tensor] = {}
    corners = list(product(range(0, len(y), side), range(0, len(x), side)))
    for number, (top, left) in enumerate(corners, start=1):
        rows, columns = slice(top, top + side), slice(left, left + side)
        for name, values in tile(y[rows], x[columns]).items():
            if name not in maps:
                maps[name] = torch.empty(len(values), len(y), len(x), dtype=torch.float32)
            maps[name][:, rows, columns] = values
        progress(number / len(corners))
    return maps


def _labelled(model: SpatialModel | Lattice, maps: dict[str, Tensor], y: Tensor, x: Tensor) -> xr.Dataset:
    """Gates are labelled by orientation only if each surround group has that of one response."""
    coordinates = {"orientation": np.array(model.orientations), "y": y.numpy(), "x": x.numpy()}
    axes = dict.fromkeys(maps, "orientation")
    if "gate" in maps and isinstance(model, SpatialModel) and model.gate_orientations != model.orientations:
        axes["gate"], coordinates["group"] = "group", np.arange(1, len(model.groups))
    variables = {name: ((axes[name], "y", "x"), values.numpy()) for name, values in maps.items()}
    return xr.Dataset(variables, coordinates).assign(salience=(("y", "x"), maps["response"].amax(0).numpy()))
