"""Maps as pictures."""

import io
import math
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn import functional

from divnorm.lab import plots

_COLOURS = {"response": "magma", "salience": "magma", "gate": "gray", "attention": "viridis"}
_LABELS = {"response": "Response", "salience": "Salience", "gate": "Gates (dark is closed)", "attention": "Attention"}
_MOST_DRAWN = 700  # pixels along a panel


def pictures(maps: xr.Dataset) -> Iterator[tuple[str, bytes]]:
    """Each map as a PNG with one pixel for each location, and its name."""
    for name in (name for name in _COLOURS if name in maps):
        top, layers = _top(maps, name), {name: maps[name]}
        if "orientation" in maps[name].dims:
            layers = {f"{name}-{angle}": maps[name].sel(orientation=angle) for angle in maps.orientation.values}
        for label, values in layers.items():
            picture = Image.fromarray((values.values * (255 / top) + 0.5).clip(0, 255).astype(np.uint8))
            picture.putpalette(matplotlib.colormaps[_COLOURS[name]](np.arange(256), bytes=True)[:, :3].tobytes())
            picture.save(file := io.BytesIO(), "png", compress_level=1)
            yield label, file.getvalue()


def overview(image: Tensor, maps: xr.Dataset) -> Figure:
    """The image with its salience and gates, and below those the same by orientation."""
    names = [name for name in ("response", "gate", "attention") if name in maps]
    figure, axes = _panels(1 + len(names), 4, image)
    photograph(axes[0], image)
    for panel, name in zip(axes[1:4], ["salience", *names[1:]], strict=False):
        draw(panel, maps, name, bar=True)
    for panel in axes[1 + len(names) : 4]:
        panel.set_visible(False)
    for number, panel in enumerate(axes[4:]):
        draw(panel, maps, names[number // 4], orientation=int(maps.orientation[number % 4]))
    figure.suptitle(description(maps), size="medium", x=0.01, ha="left")
    return figure


def description(maps: xr.Dataset) -> str:
    step = np.diff(maps.x).max(initial=1)
    where = f"{maps.sizes['x']} × {maps.sizes['y']} locations, {step:.3g} px apart"
    if maps.method != "preview":
        return f"{maps.method.capitalize()} inference at {where}"
    return (
        f"Preview at {where}. Its error against exact inference is {maps.median_error:.1%} at the median, "
        f"and {maps.attrs['95th_percentile_error']:.1%} at the 95th percentile"
    )


def photograph(panel: Any, image: Tensor, title: str = "Image") -> None:
    _show(panel, image, (-0.5, image.shape[1] - 0.5, image.shape[0] - 0.5, -0.5), "gray", 1, title)


def draw(panel: Any, maps: xr.Dataset, name: str, *, orientation: int | None = None, bar: bool = False) -> None:
    """One orientation of a map, or the mean over them."""
    values, title = maps[name], _LABELS[name]
    if orientation is not None:
        values, title = values.sel(orientation=orientation), f"{name.capitalize()}, {orientation}°"
    elif "orientation" in values.dims:
        values = values.mean("orientation", skipna=False)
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
