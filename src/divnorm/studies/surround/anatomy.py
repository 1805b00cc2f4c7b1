"""Figures of the third-order model itself: its graph, its filters, its gates and what it learned."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from divnorm.fitting.images import RECIPES
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.spatial.filters import ORIENTATIONS

_COLOURS = dict(zip(ORIENTATIONS, (plots.BLUE, plots.GREEN, plots.ORANGE, plots.PINK), strict=True))


def model(fitted: Any) -> CaptionedFigure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False).flat
    _graph(left.subplots())
    kernels = fitted.filters.kernels.numpy()
    limit = np.abs(kernels).max()
    for number, (angle, column) in enumerate(zip(ORIENTATIONS, right.subplots(3, 4).T, strict=True)):
        surround = kernels[8 + 16 * number : 24 + 16 * number : 2]
        strongest = np.take_along_axis(surround, np.abs(surround).argmax(0)[None], 0)[0]
        images = {
            "Centre, even": kernels[2 * number],
            "Centre, odd": kernels[2 * number + 1],
            "Surround, even": strongest,
        }
        for axes, (name, image) in zip(column, images.items(), strict=True):
            axes.imshow(image, cmap="gray", vmin=-limit, vmax=limit, interpolation="nearest")
            axes.set(xticks=[], yticks=[], ylabel=None if number else name, frame_on=False)
        column[0].set_title(f"{angle}°", loc="center")
    caption = (
        "Left: coefficients k are a mixer v times Gaussian variables g. Each square is a third-order factor, by which "
        "the gate w ties the centre to one surround group. Right: the filters on a 21 px patch, which peak at "
        f"{fitted.filters.peak_frequency:.2f} cycle/px."
    )
    return CaptionedFigure("surround-model", "The model (Figure 1C)", caption, figure)


def _graph(axes: Axes) -> None:
    nodes = {"v": (0, 3), "g": (0.9, 2), "k": (0, 1), "vᵢ": (4, 3), "gᵢ": (3.1, 2), "kᵢ": (4, 1), "wᵢ": (2, 2.5)}
    for end, start in ("k", "v"), ("k", "g"), ("kᵢ", "vᵢ"), ("kᵢ", "gᵢ"):
        axes.annotate("", nodes[end], nodes[start], arrowprops={"arrowstyle": "->", "shrinkB": 14})
    for factor, ends in ((2, 3.3), ("v", "vᵢ", "wᵢ")), ((2, 1.7), ("g", "gᵢ", "wᵢ")):
        for end in ends:
            axes.plot(*zip(factor, nodes[end], strict=True), color=plots.BLUE)
        axes.plot(*factor, "s", color=plots.BLUE, markersize=9)
    for name, place in nodes.items():
        axes.plot(
            *place, "o", markersize=26, color="0.85" if name[0] == "k" else "white", markeredgecolor="black", zorder=4
        )
        axes.text(*place, name, ha="center", va="center", fontsize="large", zorder=5)
    axes.add_patch(Rectangle((1.45, 0.35), 3.1, 3.3, fill=False, edgecolor=plots.GREY))
    axes.text(0, 0.48, "Centre", ha="center")
    axes.text(4.45, 0.48, "Surround group i, × 4", ha="right")
    axes.set(xlim=(-0.6, 4.8), ylim=(0.2, 3.8))
    axes.axis("off")


def gates(fitted: Any, table: pd.DataFrame) -> CaptionedFigure:
    figure, grid = plots.panels(2, 3, height=5)
    for name, row in ("third-order", grid[:2]), ("mgsm", grid[3:5]):
        for axes, protocol, label in zip(
            row, ("size", "surround"), ("Diameter (px)", "Surround orientation (°)"), strict=True
        ):
            for gate, rows in table[(table.model == name) & (table.protocol == protocol)].groupby("gate"):
                axes.plot(rows.level, rows.share, "o-", color=_COLOURS[gate], label=f"{gate}°")
            axes.set(xlabel=label, ylim=(-0.03, 1.03))
        row[0].set(title=RECIPES[name].label, ylabel="Posterior share")
        row[1].set_xticks(range(-90, 91, 45))
    _, w = fitted.density().prior.sample(4000, torch.Generator().manual_seed(0))
    grid[2].hist(w.log10().flatten().numpy(), 50, density=True, color=plots.GREY)
    grid[2].set(title="Gates under the prior", xlabel="log₁₀ w", ylabel="Density")
    grid[5].legend(*grid[0].get_legend_handles_labels(), title="Surround group", loc="center")
    grid[5].axis("off")
    caption = (
        "The share of each surround group in the centre's normalization, for the vertical gratings above: π in the "
        "third-order model, and the responsibility in the MGSM."
    )
    return CaptionedFigure("surround-gates", "The gates", caption, figure)


def correlations(table: pd.DataFrame) -> CaptionedFigure:
    figure, grid = plots.panels(1, 4, height=2.8)
    for axes, (gate, rows) in zip(grid, table.groupby("gate"), strict=True):
        along = 0.22 * np.array([-math.sin(math.radians(gate)), math.cos(math.radians(gate))])
        axes.plot(*np.array([-along, along]).T, color="black", linewidth=4)
        for row in rows.itertuples():
            place = np.array([math.cos(math.radians(row.direction)), math.sin(math.radians(row.direction))])
            axes.plot(
                *np.array([place - along, place + along]).T,
                color=_COLOURS[gate],
                linewidth=10 * row.correlation,
                solid_capstyle="butt",
            )
            axes.text(
                1.55 * place[0], 1.55 * place[1], f"{row.correlation:.2f}", ha="center", va="center", fontsize="small"
            )
        axes.set(title=f"Gate {gate}°", xlim=(-1.9, 1.9), ylim=(-1.9, 1.9), aspect="equal")
        axes.axis("off")
    caption = (
        "With one gate on and the others shut, the canonical correlation of g between the centre pair of that "
        "orientation (black) and the pair at each surround position. "
        "The fit ties quarter turns and mirror images. Overlap between filters accounts for a part of each."
    )
    return CaptionedFigure("surround-correlations", "Learned correlations", caption, figure)
