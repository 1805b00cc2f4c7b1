"""The drawings that the studies of networks share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor, nn

from divnorm.report import plots
from divnorm.studies.models import MODELS
from divnorm.temporal import Mechanism

CHANCE = 10  # percent


def part(figure: SubFigure, title: str) -> SubFigure:
    figure.suptitle(title, x=0.01, ha="left", size="large")
    return figure


def network(axes: Axes, layers: nn.Sequential, marks: Mapping[int, str] | None = None) -> None:
    """A box for each stage, top down. `marks` are words beside the activations, which are counted from 0."""
    stages: list[str] = []
    activations = []
    for layer, after in pairwise(layers):
        if isinstance(layer, nn.Conv2d):
            size, pool = "×".join(map(str, layer.kernel_size)), "Max-pool, c" if stages else "C"
            stages += [f"{pool}onvolution {size}, {layer.out_channels} maps"]
            stages += ["ReLU, adaptation" if isinstance(after, Mechanism) else "ReLU"]
            activations.append(len(stages) - 1)
    stages.append("Dropout, linear 1024, linear 10")

    axes.set(xlim=(-1, 1), ylim=(len(stages) - 0.5, -0.5))
    axes.axis("off")
    arrow = {"arrowstyle": "->", "color": plots.GREY, "shrinkA": 0, "shrinkB": 0}
    for place, stage in enumerate(stages):
        adapts = "adaptation" in stage
        box = {"boxstyle": "round,pad=0.25", "facecolor": "#CFE6F5" if adapts else "0.95", "edgecolor": plots.GREY}
        label = axes.text(0, place, stage, ha="center", va="center", bbox=box, size="small")
        if place:
            axes.annotate("", (0, place - 0.26), (0, place - 0.74), arrowprops=arrow)
        if adapts:
            loop = {**arrow, "color": plots.BLUE, "connectionstyle": "arc3,rad=1.8"}
            axes.annotate("", (-0.04, 0), (-0.04, 1), xycoords=label, arrowprops=loop)
        if place in activations and (mark := (marks or {}).get(activations.index(place))):
            axes.annotate(f"◀ {mark}", (1.06, 0.5), xycoords=label, va="center", color=plots.ORANGE, size="small")


def filmstrip(grid: Sequence[Axes], pictures: Tensor | Any, titles: Sequence[str] = (), **options: Any) -> None:
    """Pictures [n, height, width] or [n, channels, height, width], on one scale that starts at 0."""
    pictures = np.asarray(pictures)
    options = {"cmap": "magma", "vmax": float(np.quantile(pictures, 0.999)) or 1.0, **options}
    for number, (axes, picture) in enumerate(zip(grid, pictures, strict=True)):
        axes.imshow(
            np.moveaxis(picture, 0, -1) if picture.ndim == 3 else picture, vmin=0, interpolation="nearest", **options
        )
        axes.set(xticks=[], yticks=[], frame_on=False)
        if titles:
            axes.set_title(titles[number], loc="center", size="small")


def band(axes: Axes, rows: pd.DataFrame, x: str, y: str, colour: Any, **options: Any) -> None:
    """A line with its interval, where the table has one."""
    axes.plot(rows[x], rows[y], color=colour, **options)
    if "low" in rows:
        axes.fill_between(rows[x], rows.low, rows.high, color=colour, alpha=0.2, linewidth=0)


def by_model(axes: Axes, table: pd.DataFrame, x: str, y: str = "percent", **options: Any) -> None:
    for name, rows in table.groupby("model", sort=False):
        band(axes, rows, x, y, MODELS[name].colour, **{"label": MODELS[name].label, **options})


def accuracy_axes(axes: Axes, title: str, xlabel: str = "Frame") -> None:
    axes.axhline(CHANCE, color="black", linestyle=":", linewidth=0.8)
    axes.set(title=title, xlabel=xlabel, ylabel="Accuracy (%)", ylim=(0, 100))
    axes.locator_params("x", integer=True, nbins=5)


def blank_figure(height: float) -> Figure:
    return plots.NotebookFigure(figsize=(10, height), layout="constrained")
