"""Maps as pictures."""

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib
import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn import functional

from divnorm.report import plots

_COLOURS = {"response": "magma", "salience": "magma", "gate": "gray", "attention": "viridis"}
_LABELS = {"response": "Response", "salience": "Salience", "gate": "Gates (dark is closed)", "attention": "Attention"}
_COLUMNS = 4
_MOST_DRAWN = 700  # pixels along a panel


def pictures(maps: xr.Dataset) -> Iterator[tuple[str, bytes]]:
    """Each map as a PNG with one pixel for each location, and its name."""
    for name in (name for name in _COLOURS if name in maps):
        top, layers = _top(maps, name), maps[name].values.reshape(-1, maps.sizes["y"], maps.sizes["x"])
        for label, values in zip(_layer_names(maps, name), layers, strict=True):
            picture = Image.fromarray((values * (255 / top) + 0.5).clip(0, 255).astype(np.uint8))
            picture.putpalette(matplotlib.colormaps[_COLOURS[name]](np.arange(256), bytes=True)[:, :3].tobytes())
            picture.save(file := io.BytesIO(), "png", compress_level=1)
            yield label, file.getvalue()


def picture_names(arrays: Mapping[Any, Any]) -> list[str]:
    """Return the names that `pictures` gives, for maps or for their stored arrays."""
    return [label for name in _COLOURS if name in arrays for label in _layer_names(arrays, name)]


def _layer_names(arrays: Mapping[Any, Any], name: str) -> list[str]:
    return (
        [name] if name == "salience" else [f"{name}-{x.replace(' ', '-').rstrip('°')}" for x in _labels(arrays, name)]
    )


def _labels(arrays: Mapping[Any, Any], name: str) -> list[str]:
    """Return a label for each layer of a map: its orientation, if that tells it from the others."""
    if name == "gate" and "group" in arrays:
        return [f"group {number}" for number in np.asarray(arrays["group"])]
    angles = np.asarray(arrays["orientation"])
    labels = [f"{angle:.4g}°" for angle in angles]
    if np.isfinite(angles).all() and len(set(labels)) == len(labels):
        return labels
    return [f"pair {number}" for number in range(len(angles))]


def overview(image: Tensor, maps: xr.Dataset) -> Figure:
    """The image with its salience and gates, and below those the same by orientation."""
    names = [name for name in ("response", "gate", "attention") if name in maps]
    rows = [math.ceil(len(maps[name]) / _COLUMNS) for name in names]
    figure, axes = _panels(1 + sum(rows), _COLUMNS, image)
    draw_image(axes[0], image)
    for panel, name in zip(axes[1:], ["salience", *names[1:]], strict=False):
        draw_map(panel, maps, name, bar=True)
    for number, name in enumerate(names):
        for layer in range(len(maps[name])):
            draw_map(axes[_COLUMNS * (1 + sum(rows[:number])) + layer], maps, name, layer=layer)
    for panel in axes:
        panel.set_visible(bool(panel.images))
    figure.suptitle(describe_maps(maps), size="medium", x=0.01, ha="left")
    return figure


def describe_maps(maps: xr.Dataset) -> str:
    step = np.diff(maps.x).max(initial=1)
    where = f"{maps.sizes['x']} × {maps.sizes['y']} locations, {step:.3g} px apart"
    if maps.method != "preview":
        reason = ", since the preview failed its check on this image" if "median_error" in maps.attrs else ""
        return f"{maps.method.capitalize()} inference at {where}{reason}"
    return (
        f"Preview at {where}. Its error against exact inference is {maps.median_error:.1%} at the median, "
        f"and {maps.attrs['95th_percentile_error']:.1%} at the 95th percentile"
        + (f". Locations mended by the sampler: {mended:,}" if (mended := maps.attrs.get("mended_locations")) else "")
    )


def draw_image(panel: Any, image: Tensor, title: str = "Image") -> None:
    _show(panel, image, (-0.5, image.shape[1] - 0.5, image.shape[0] - 0.5, -0.5), "gray", 1, title)


def draw_map(panel: Any, maps: xr.Dataset, name: str, *, layer: int | None = None, bar: bool = False) -> None:
    """Draw the layer of a map that has this index, or the mean of its layers."""
    values, title = maps[name], _LABELS[name]
    if layer is not None:
        values, title = values[layer], f"{name.capitalize()}, {_labels(maps, name)[layer]}"
    elif values.ndim == 3:
        values = values.mean(values.dims[:1], skipna=False)
    x, y, half = maps.x.values, maps.y.values, np.diff(maps.x).max(initial=1) / 2
    extent = x[0] - half, x[-1] + half, y[-1] + half, y[0] - half
    drawn = _show(panel, torch.from_numpy(values.values), extent, _COLOURS[name], _top(maps, name), title)
    if bar:
        panel.figure.colorbar(drawn, panel.inset_axes((0.1, -0.07, 0.8, 0.04)), orientation="horizontal")


def _show(panel: Any, values: Tensor, extent: tuple[float, ...], colours: str, top: float, title: str) -> Any:
    shrunk = functional.avg_pool2d(values[None], math.ceil(max(values.shape) / _MOST_DRAWN), ceil_mode=True)[0]
    panel.set(title=title, xticks=[], yticks=[], frame_on=False)
    return panel.imshow(shrunk.numpy(), colours, vmin=0, vmax=top, extent=extent)


def _panels(rows: int, columns: int, image: Tensor) -> tuple[Figure, list[Any]]:
    tall = min(max(image.shape[0] / image.shape[1], 0.3), 1.6)
    return plots.panels(rows, columns, height=rows * (9.6 / columns * tall + 0.35) + 0.7)


def _top(maps: xr.Dataset, name: str) -> float:
    """The value that gets the brightest colour. Responses share that of salience."""
    if name in ("gate", "attention"):
        return 1.0
    salience = maps.salience.values.ravel()
    return float(np.quantile(salience[:: 1 + len(salience) // 1_000_003], 0.999)) or float(salience.max()) or 1.0


description = describe_maps  # SHIM
draw = draw_map  # SHIM
photograph = draw_image  # SHIM
