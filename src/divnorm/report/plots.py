"""One look for every figure. Nothing here touches pyplot or the user's own settings."""

import io
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
GREY, BLUE, ORANGE, GREEN, PINK = "#666666", "#0072B2", "#D55E00", "#009E73", "#CC79A7"
PURPLE = "#56429B"
_MOST_LABELS = 8


class NotebookFigure(Figure):
    """A figure that a notebook shows as a picture. A plain one is shown only once pyplot has drawn something."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with style():
            self.savefig(picture, format="png")
        return picture.getvalue()


def style() -> AbstractContextManager[Any]:
    """Draw and save figures within this block."""
    settings = {
        "font.size": 9.5,
        "axes.titlesize": 10.5,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "lines.markersize": 4,
        "text.parse_math": False,  # a label from a user's file stays text
        "pdf.fonttype": 42,
    }
    return matplotlib.style.context(["default", settings])


def depth_colours(layers: int) -> list[Any]:
    """From dark for the first layer to light for the last."""
    return list(matplotlib.colormaps["viridis"](np.linspace(0.05, 0.85, layers)))


def legend(figure: Figure, axes: Axes) -> None:
    """The labels in `axes`, above the figure. Of many, only some that are evenly spaced."""
    handles, labels = axes.get_legend_handles_labels()
    kept = np.unique(np.linspace(0, len(labels) - 1, _MOST_LABELS).round().astype(int))
    columns = max(1, 110 // (max(map(len, labels)) + 7))
    figure.legend([handles[i] for i in kept], [labels[i] for i in kept], loc="outside upper center", ncols=columns)


def panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    """A figure as wide as a report, and its axes in reading order."""
    figure = NotebookFigure(figsize=(10, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)
