"""The drawings that several studies share: a network, a row of pictures, curves with intervals, and training."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike
from torch import nn

from divnorm.report import plots
from divnorm.studies.models import MODELS
from divnorm.temporal import Mechanism
from divnorm.training.loop import STEPS_PER_ROW

CHANCE = 10  # percent


def blank_figure(height: float) -> Figure:
    """Return a figure without axes that is as wide as a report, and `height` inches tall."""
    return plots.NotebookFigure(figsize=(plots.REPORT_WIDTH, height), layout="constrained")


def split_figure(height: float, widths: Sequence[float], titles: Sequence[str] = ()) -> tuple[Figure, list[SubFigure]]:
    """Return a figure and its subfigures, which stand side by side with these relative widths and titles."""
    figure = blank_figure(height)
    parts = list(figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths).flat)
    for part, title in zip(parts, titles, strict=False):
        part.suptitle(title, x=0.01, ha="left", size="large")
    return figure, parts


def draw_network(axes: Axes, network: nn.Sequential, marks: Mapping[int, str] | None = None) -> None:
    """Draw a convolutional network as a column of boxes, with one for each convolution and each activation.

    `marks` maps an activation's number, counted from 0, to a word to write beside it, such as "record".
    """
    stages: list[tuple[str, str | None]] = []
    convolutions = [pair for pair in pairwise(network) if isinstance(pair[0], nn.Conv2d)]
    for depth, (convolution, activation) in enumerate(convolutions):
        operation = "Max-pool, convolution" if depth else "Convolution"
        maps, _, height, width = convolution.get_parameter("weight").shape
        stages.append((f"{operation} {height}×{width}, {maps} maps", None))
        stages.append(("ReLU, adaptation" if isinstance(activation, Mechanism) else "ReLU", (marks or {}).get(depth)))
    stages.append(("Dropout, linear 1024, linear 10", None))

    axes.set(xlim=(-1, 1), ylim=(len(stages) - 0.5, -0.5))
    axes.axis("off")
    arrow = {"arrowstyle": "->", "color": plots.GREY, "shrinkA": 0, "shrinkB": 0}
    for row, (text, mark) in enumerate(stages):
        adapts = "adaptation" in text
        box = {"boxstyle": "round,pad=0.25", "facecolor": "#CFE6F5" if adapts else "0.95", "edgecolor": plots.GREY}
        label = axes.text(0, row, text, ha="center", va="center", bbox=box, size="small")
        if row > 0:
            axes.annotate("", (0, row - 0.26), (0, row - 0.74), arrowprops=arrow)
        if adapts:
            loop = {**arrow, "color": plots.BLUE, "connectionstyle": "arc3,rad=1.8"}
            axes.annotate("", (-0.04, 0), (-0.04, 1), xycoords=label, arrowprops=loop)
        if mark:
            axes.annotate(f"◀ {mark}", (1.06, 0.5), xycoords=label, va="center", color=plots.ORANGE, size="small")


def draw_pictures(grid: Sequence[Axes], pictures: ArrayLike, titles: Sequence[str] = (), **options: Any) -> None:
    """Draw pictures `[n, height, width]` or `[n, channels, height, width]`, on one colour scale that starts at 0."""
    stack = np.asarray(pictures)
    options = {"cmap": "magma", "vmax": float(np.quantile(stack, 0.999)) or 1.0, **options}
    if stack.ndim == 4:
        stack = np.moveaxis(stack, 1, -1)
    for axes, picture in zip(grid, stack, strict=True):
        axes.imshow(picture, vmin=0, interpolation="nearest", **options)
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(title, loc="center", size="small")


def plot_curve(axes: Axes, rows: pd.DataFrame, x: str, y: str, colour: ColorType, **options: Any) -> None:
    """Plot one column against another, with a band from `low` to `high` if the table has those columns."""
    axes.plot(rows[x], rows[y], color=colour, **options)
    if "low" in rows:
        axes.fill_between(rows[x], rows.low, rows.high, color=colour, alpha=0.2, linewidth=0)


def plot_by_model(axes: Axes, table: pd.DataFrame, x: str, y: str = "percent", **options: Any) -> None:
    """Plot a curve for each model in a table, in that model's colour."""
    for name, rows in table.groupby("model", sort=False):
        plot_curve(axes, rows, x, y, MODELS[name].colour, **{"label": MODELS[name].label, **options})


def plot_bars(axes: Axes, rows: pd.DataFrame, y: str, series: int, series_count: int, **options: Any) -> None:
    """Plot one series of a grouped bar chart, with a group for each row, and error bars from `low` to `high`."""
    width = 0.8 / series_count
    positions = np.arange(len(rows)) + (series + 0.5) * width - 0.4
    axes.bar(positions, rows[y], width, yerr=[rows[y] - rows.low, rows.high - rows[y]], **options)


def format_accuracy_axes(axes: Axes, title: str, xlabel: str = "Frame") -> None:
    """Label axes that show accuracy from 0 to 100%, and mark chance."""
    axes.axhline(CHANCE, **plots.DOTTED)
    axes.set(title=title, xlabel=xlabel, ylabel="Accuracy (%)", ylim=(0, 100))
    axes.locator_params("x", integer=True, nbins=5)


def format_activity_axes(axes: Axes, title: str = "") -> None:
    """Label axes that show activity over the 20 frames of a sequence."""
    axes.set(title=title, xlabel="Frame", ylabel="Activity", ylim=(0, None), xticks=range(0, 20, 5))


def include_origin(axes: Axes) -> None:
    """Widen the limits of some axes so that both include zero."""
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()


def is_full_row(history: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows of a training history that are worth drawing.

    Each row averages a fixed number of steps. A last row with fewer is too noisy, unless it is the only one.
    """
    return (history.step % STEPS_PER_ROW == 0) | (history.step < STEPS_PER_ROW)
