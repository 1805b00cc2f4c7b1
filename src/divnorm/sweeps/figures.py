"""The figures of one study in a sweep. Each table has a column `model`, and `models` gives those to draw."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from divnorm.report import plots
from divnorm.sweeps.tables import ACCURACY, GAIN, LAYER

MOST_CURVES, MOST_ROWS = 8, 30
_LONGEST_LABEL = 40

Styles = dict[str, dict[str, Any]]


def styles(models: Sequence[str], baseline: str) -> Styles:
    """Each model looks the same in every figure."""
    colours = plots.BLUE, plots.ORANGE, plots.GREEN, plots.PINK, plots.PURPLE
    looks = cycle([{"color": x, "linestyle": dash} for dash in ("-", "--", ":") for x in colours])
    return {name: {"color": plots.GREY, "linestyle": "-"} if name == baseline else next(looks) for name in models}


def single_conditions(results: pd.DataFrame, summary: pd.DataFrame, models: Styles) -> Figure:
    """A panel for each condition that has no levels, and one for the gain on the first."""
    first, *others = summary[summary.level.isna()].condition.unique()
    panels = [(ACCURACY, first), *[(GAIN, first)] * bool((summary.measure == GAIN).any())]
    panels += [(ACCURACY, condition) for condition in others]
    figure, grid = plots.panels(1, len(panels), 1.1 + 0.32 * len(models), sharey=True)
    for axes, (measure, condition) in zip(grid, panels, strict=True):
        own = (x[(x.measure == measure) & (x.condition == condition)] for x in (results, summary))
        _dots(axes, *own, models=models)
        axes.set(title=condition.capitalize(), xlabel="Accuracy (%)")
        if measure == GAIN:
            axes.axvline(0, color=plots.GREY, linewidth=0.8, zorder=0)
            axes.set(title=f"Gain on the {condition}", xlabel="Points over no adaptation")
    return figure


def curves(summary: pd.DataFrame, models: Styles) -> Figure:
    """A panel for each condition that has levels."""
    conditions = list(summary[(summary.measure == ACCURACY) & summary.level.notna()].groupby("condition", sort=False))
    columns = 3 if len(conditions) > 4 else min(len(conditions), 2)
    rows = math.ceil(len(conditions) / columns)
    figure, grid = plots.panels(rows, columns, 0.5 + 2.6 * rows, sharey=True)
    for axes, (condition, table) in zip(grid, conditions, strict=False):
        for name, style in models.items():
            own = table[table.model == name].sort_values("level")
            axes.plot(own.level, own["mean"], marker="o", markersize=3, label=_short(name), **style)
            axes.fill_between(own.level, own.low, own.high, color=style["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel=condition.capitalize(), ylim=(0, 100))
        if (table.level % 1 == 0).all():
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in grid[::columns]:
        axes.set_ylabel("Accuracy (%)")
    for axes in grid[len(conditions) :]:
        axes.remove()
    plots.legend(figure, grid[0])
    return figure


def parameters(results: pd.DataFrame, summary: pd.DataFrame, models: Styles) -> Figure:
    """For each mechanism a row of panels, one for each of its parameters."""
    results, summary = (x[(x.condition == LAYER) & x.model.isin(models)] for x in (results, summary))
    kinds = [own for _, own in summary.groupby("mechanism", sort=False)]
    heights = [0.75 + 0.26 * len(own.groupby(["model", "level"])) for own in kinds]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(kinds), 1, squeeze=False, height_ratios=heights).flat
    for part, own in zip(parts, kinds, strict=True):
        rows = {_row(name, depth): models[name] for name, depth in zip(own.model, own.level, strict=True)}
        grid = part.subplots(1, own.measure.nunique(), squeeze=False, sharey=True).flat
        for axes, measure in zip(grid, own.measure.unique(), strict=True):
            tables = (x[x.measure == measure] for x in (results, summary))
            _dots(axes, *(x.assign(model=list(map(_row, x.model, x.level))) for x in tables), models=rows)
            axes.set_title(measure)
            axes.locator_params("x", nbins=4)
    return figure


def training(table: pd.DataFrame, models: Styles) -> Figure:
    figure, grid = plots.panels(1, 2, 3.3)
    titles = {"loss": "Training loss", "accuracy": "Training accuracy (%)"}
    for axes, (column, title) in zip(grid, titles.items(), strict=True):
        for name, style in models.items():
            course = table[table.model == name].groupby("epoch")[column].agg(["mean", "min", "max"])
            axes.plot(course["mean"], label=_short(name), marker="o" if len(course) < 3 else None, **style)
            axes.fill_between(course.index, course["min"], course["max"], color=style["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel="Epoch", ylabel=title, xlim=0)
    plots.legend(figure, grid[0])
    return figure


def _dots(axes: Axes, results: pd.DataFrame, summary: pd.DataFrame, *, models: Styles) -> None:
    """A row for each model: its seeds, their mean and its interval."""
    for row, (name, style) in enumerate(models.items()):
        seeds, own = results.value[results.model == name], summary[summary.model == name]
        axes.plot(seeds, [row] * len(seeds), "|", color=style["color"], markersize=11, alpha=0.6)
        axes.hlines([row] * len(own), own.low, own.high, color=style["color"], linewidth=1.5)
        axes.plot(own["mean"], [row] * len(own), "o", color=style["color"], markersize=5.5)
    axes.set_yticks(range(len(models)), map(_short, models))
    axes.set_ylim(len(models) - 0.5, -0.5)
    axes.ticklabel_format(axis="x", useOffset=False)


def _row(model: str, depth: float) -> str:
    return f"{model}: layer {depth:.0f}" if "+" in model.rpartition(" ")[2] else model


def _short(label: str) -> str:
    """Its two ends. Matplotlib would leave a label that starts with an underscore out of a legend."""
    half = _LONGEST_LABEL // 2
    label = label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
    return f" {label}" if label.startswith("_") else label
