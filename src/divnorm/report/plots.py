"""The colours, style and layout that all figures share. Nothing here changes pyplot's state or the user's settings."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from divnorm.errors import ArgumentError

# Blue, orange, green and pink are from Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#D55E00"
GREEN = "#009E73"
PINK = "#CC79A7"
PURPLE = "#56429B"
GREY = "#666666"

DOTTED: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 0.8}
"""This is the style of a reference line, such as chance or zero."""
REPORT_WIDTH = 10  # inches
_MAX_LEGEND_ENTRIES = 8

AxesLike = Axes | Sequence[Axes] | NDArray[np.object_]
"""The `ax` argument of a `plot` method is one `Axes`, or a sequence or array with one for each panel."""


class NotebookFigure(Figure):
    """A figure that shows as a picture in a fresh notebook, where a plain one shows only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with style():
            self.savefig(picture, format="png")
        return picture.getvalue()


def style() -> AbstractContextManager[None]:
    """Return a context manager within which figures are drawn and saved in divnorm's style."""
    settings = {
        "font.size": 9.5,
        "axes.titlesize": 10.5,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "lines.markersize": 4,
        "text.parse_math": False,  # A label from a user's file stays text.
        "pdf.fonttype": 42,
    }
    return matplotlib.style.context(["default", settings])


def panels(
    rows: int, columns: int, height: float, *, ax: AxesLike | None = None, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `rows * columns` axes, in reading order.

    Without `ax`, this makes a `NotebookFigure` as wide as a report and `height` inches tall, and passes `options` to
    its `subplots`. A method `plot(ax=None)` passes its `ax` on, and then gets the user's own axes and their figure.
    """
    if ax is None:
        figure = NotebookFigure(figsize=(REPORT_WIDTH, height), layout="constrained")
        return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    grid = list(np.asarray(ax, dtype=object).flat)
    if not all(isinstance(axes, Axes) for axes in grid):
        raise TypeError(f"`ax` must be a matplotlib Axes or a sequence of them, not {ax!r}.")
    if len(grid) != rows * columns:
        raise ArgumentError(f"`ax` must hold one Axes for each panel, which is {rows * columns}, not {len(grid)}.")
    return cast(Figure, grid[0].figure.figure), grid  # The second step leads from a subfigure to the whole figure.


def legend(figure: Figure, axes: Axes) -> None:
    """Add a legend for the labelled lines in `axes`. Of many lines, it lists a few that are evenly spaced.

    The legend goes above one of divnorm's figures. In a user's figure it goes inside the axes, since the rest of that
    figure may show something else.
    """
    handles, labels = axes.get_legend_handles_labels()
    shown = np.unique(np.linspace(0, len(labels) - 1, _MAX_LEGEND_ENTRIES).round().astype(int))
    entries = [handles[i] for i in shown], [labels[i] for i in shown]
    if isinstance(figure, NotebookFigure):
        columns = max(1, 110 // (max(map(len, labels)) + 7))  # About 110 characters fit across, and a key takes 7.
        figure.legend(*entries, loc="outside upper center", ncols=columns)
    else:
        axes.legend(*entries, fontsize="small")


def depth_colours(layers: int) -> list[ColorType]:
    """Return a colour for each layer of a network, from dark for the first to light for the last."""
    return list(matplotlib.colormaps["viridis"](np.linspace(0.05, 0.85, layers)))
