"""Tuning curves of the models and of recorded cells."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from divnorm.fitting.images import RECIPES
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.studies.surround.fits import MAIN
from divnorm.studies.surround.measurements import HIGH, LOW

Tables = Mapping[str, pd.DataFrame]
COLOURS = {"third-order": plots.BLUE, "mgsm": plots.ORANGE, "gsm": plots.GREEN}
_ANGLES = {"xlabel": "Surround orientation (°)", "xticks": range(-90, 91, 45)}


def tuning(
    tables: Tables, violins: Mapping[tuple[str, str], dict[float, Any]], cells: pd.DataFrame | None
) -> CaptionedFigure:
    figure, grid = plots.panels(2, 3, height=6, sharey="row")
    for name, above, below in zip(MAIN, grid[:3], grid[3:], strict=True):
        colour = COLOURS[name]
        for number, (size, surround) in enumerate(
            zip(_by_seed(tables["size"], name), _by_seed(tables["surround"], name), strict=True)
        ):
            high, low = (size[size.contrast == contrast] for contrast in (HIGH, LOW))
            peak, alone = high.response.max(), surround.centre_alone.iloc[0]
            style: dict[str, Any] = {"color": colour, "linewidth": 0.7 if number else 1.8}
            above.plot(high.diameter, high.response / peak, **style, label=None if number else "100% contrast")
            above.plot(low.diameter, low.response / peak, "--", **style, label=None if number else "10% contrast")
            below.plot(surround.orientation, surround.response / alone, **style)
            if number == 0:
                _violins(above, violins[name, "size"], peak, 1.5, colour)
                _violins(below, violins[name, "surround"], alone, 11, colour)
                if cells is not None:
                    _overlay(above, below, cells, high.diameter[high.response.idxmax()])
        above.set(title=RECIPES[name].label, xlabel="Diameter (px)")
        above.legend(loc="upper right", fontsize="small")
        below.axhline(1, color="black", linestyle=":", linewidth=0.8)
        below.set(**_ANGLES)
    grid[0].set(ylabel="Response / peak", ylim=(0, 1.65))
    grid[3].set(ylabel="Response / centre alone", ylim=(0, None))
    caption = (
        "Above: a disc of growing size. Below: an 11 px centre at 30% contrast in an annulus, where 0° is parallel. "
        "Lines are responses, thin ones from other seeds. Violins show the central 98% of the posterior amplitude."
    )
    if cells is not None:
        caption += (
            " Grey points are the recorded cells. Their diameters are rescaled in each panel, so that each cell peaks "
            "where that model does, and the match of the peaks is therefore no result."
        )
    return CaptionedFigure("surround-tuning", "Size and surround orientation (Figure 1E)", caption, figure)


def others(tables: Tables, cells: pd.DataFrame | None) -> Iterator[CaptionedFigure]:
    if cells is not None:
        yield _recorded(cells)
    yield _masking(tables["masking"])
    if "likelihood" in tables:
        yield _comparison(tables)


def _by_seed(table: pd.DataFrame, model: str) -> list[pd.DataFrame]:
    return [rows for _, rows in table[table.model == model].groupby("seed")]


def _violins(axes: Axes, draws: dict[float, Any], scale: float, width: float, colour: str) -> None:
    central = [own[own.between(*own.quantile([0.01, 0.99]))] / scale for own in map(pd.Series, draws.values())]
    bodies: Any = axes.violinplot(central, list(draws), widths=width, showextrema=False)["bodies"]
    for body in bodies:
        body.set(facecolor=colour, alpha=0.25)


def _overlay(size: Axes, surround: Axes, cells: pd.DataFrame, best_diameter: float) -> None:
    style: dict[str, Any] = {"color": "0.35", "marker": "o", "markersize": 3, "linewidth": 0.5, "scalex": False}
    discs = cells[(cells.experiment == "size") & ~cells.condition.str.contains("annul|hole", case=False)]
    for _, curve in discs.groupby(["dataset", "condition"]):
        size.plot(curve.x * best_diameter / curve.x[curve.y.idxmax()], curve.y / curve.y.max(), **style)
    size.set_xlim(0, 22)
    for _, cell in cells[cells.experiment == "surround"].groupby("dataset"):
        is_alone = cell.condition.str.contains("only|alone", case=False)
        for _, curve in cell[~is_alone].groupby("condition"):
            surround.plot(curve.x, curve.y / (cell.y[is_alone] if is_alone.any() else curve.y).max(), **style)


def _recorded(cells: pd.DataFrame) -> CaptionedFigure:
    labels = {
        "size": "Diameter (°)",
        "surround": "Surround orientation (°)",
        "contrast": "Centre contrast (%)",
        "masking": "Test contrast (%)",
    }
    groups = [
        (kind, name, cell) for kind in labels for name, cell in cells[cells.experiment == kind].groupby("dataset")
    ]
    shown, rows = groups[:12], -(-min(len(groups), 12) // 3)
    figure, grid = plots.panels(rows, 3, height=2.8 * rows)
    for axes, (kind, name, cell) in zip(grid, shown, strict=False):
        curves = list(cell.groupby("condition"))
        lines = [axes.plot(curve.x, curve.y, "o-")[0] for _, curve in curves]
        axes.legend(lines, [condition[:30] for condition, _ in curves], fontsize="x-small", frameon=True)
        axes.set_title(name[:45], fontsize="small")
        axes.set(xlabel=labels[kind], ylabel="Response", ylim=(min(0, cell.y.min()), None))
    for axes in grid[len(shown) :]:
        axes.remove()
    caption = f"{len(shown)} of the {len(groups)} experiments in the recordings, in their own units."
    return CaptionedFigure("surround-cells", "Recorded cells (Figure 1D)", caption, figure)


def _masking(table: pd.DataFrame) -> CaptionedFigure:
    figure, grid = plots.panels(1, 3, height=3, sharey=True)
    for name, axes in zip(MAIN, grid, strict=True):
        rows = _by_seed(table[table.contrast > 0], name)[0]
        for (mask, curve), alpha in zip(rows.groupby("mask"), (1, 0.7, 0.45, 0.25), strict=True):
            response = curve.response / rows.response.max()
            axes.plot(100 * curve.contrast, response, "o-", color=COLOURS[name], alpha=alpha, label=f"Mask {mask:.0%}")
        axes.set(title=RECIPES[name].label, xlabel="Test contrast (%)", xscale="log", ylim=(0, 1.05))
        axes.set_xticks([0.3, 1, 3, 10, 30], labels=["0.3", "1", "3", "10", "30"])
    grid[0].set_ylabel("Response / peak")
    grid[0].legend(fontsize="small")
    caption = "An 11 px grating, alone and under an orthogonal mask of the same size."
    return CaptionedFigure("surround-masking", "Contrast response and cross-orientation masking", caption, figure)


def _comparison(tables: Tables) -> CaptionedFigure:
    test = tables["likelihood"].query("split == 'test'").merge(tables["indices"])
    names = [name for name in RECIPES if name in set(test.model)]
    figure, (nats, index, ratio) = plots.panels(
        1, 3, height=0.9 + 0.36 * len(names), sharey=True, width_ratios=(2, 1, 1)
    )
    for row in test.itertuples():
        place, colour = names.index(row.model), COLOURS.get(row.model, plots.GREY)
        nats.errorbar(row.over_mgsm, place, xerr=1.96 * row.error, fmt="o", color=colour)
        index.plot(row.suppression_index, place, "o", color=colour)
        ratio.plot(row.parallel_over_orthogonal, place, "o", color=colour)
    nats.set_yticks(range(len(names)), [RECIPES[name].label for name in names])
    nats.set(xlabel="Test nats a patch over the MGSM", ylim=(len(names) - 0.5, -0.5))
    nats.axvline(0, color="black", linestyle=":", linewidth=0.8)
    for axes, label, span, most in (
        (index, "Suppression index", (0.25, 0.7), 1),
        (ratio, "Parallel / orthogonal", (0, 0.8), None),
    ):
        axes.axvspan(*span, color="0.93", linewidth=0, zorder=0)
        axes.set(xlabel=label, xlim=(0, most))
    caption = (
        "One point for each seed, with 95% intervals over test images. Grey rows are variants of the third-order "
        "model, and shading is the target. Only the GSM has covariance between surround groups, whose filters overlap."
    )
    return CaptionedFigure("surround-likelihood", "Likelihood against V1 tuning", caption, figure)
