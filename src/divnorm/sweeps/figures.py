"""The figures of a sweep, which compare models. A model is a mechanism after a set of layers.

Each table that these functions take names it in a column `model`, and `styles` has a line style for each to draw.
"""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from divnorm.report import plots
from divnorm.sweeps.cells import model_name
from divnorm.sweeps.mechanisms import NONE

MAX_CURVES = 8
MAX_ROWS = 30
BASELINE = model_name(NONE, NONE)
_LONGEST_LABEL = 56

ModelStyles = dict[str, dict[str, Any]]
"""Each model to draw has a colour and a line style here, under its name."""


def with_model_names(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table with a column `model`, which names each row's mechanism and layers."""
    return table.assign(model=list(map(model_name, table.mechanism, table.layers)))


def most_accurate(accuracy: pd.Series, count: int) -> list[str]:
    """Return the names of at most `count` models: the one without adaptation, and the most accurate of the others.

    They keep the order that they have in the index of `accuracy`.
    """
    ranking = accuracy.sort_values(ascending=False, kind="stable").index
    kept = sorted(ranking, key=lambda model: model != BASELINE)[:count]
    return [model for model in accuracy.index if model in kept]


def model_styles(models: Sequence[str]) -> ModelStyles:
    """Return a colour and a line style for each model. The baseline is grey."""
    colours = plots.BLUE, plots.ORANGE, plots.GREEN, plots.PINK, plots.PURPLE
    styles = cycle([{"color": colour, "linestyle": dashes} for dashes in ("-", "--", ":") for colour in colours])
    return {model: {"color": plots.GREY, "linestyle": "-"} if model == BASELINE else next(styles) for model in models}


def rows_height(styles: ModelStyles) -> float:
    """Return the height in inches of a figure that has a row for each model."""
    return 1.1 + 0.32 * len(styles)


def draw_seeds(axes: Axes, results: pd.DataFrame, summary: pd.DataFrame, styles: ModelStyles) -> None:
    """Draw a row for each model, with a tick for each seed, a dot for their mean and a line for its interval."""
    for row, (model, style) in enumerate(styles.items()):
        seeds = results.value[results.model == model]
        means = summary[summary.model == model]
        axes.plot(seeds, [row] * len(seeds), "|", color=style["color"], markersize=11, alpha=0.6)
        axes.hlines([row] * len(means), means.low, means.high, color=style["color"], linewidth=1.5)
        axes.plot(means["mean"], [row] * len(means), "o", color=style["color"], markersize=5.5)
    axes.set_yticks(range(len(styles)), map(_shorten, styles))
    axes.set_ylim(len(styles) - 0.5, -0.5)
    axes.ticklabel_format(axis="x", useOffset=False)


def plot_accuracies(results: pd.DataFrame, summary: pd.DataFrame, styles: ModelStyles) -> Figure:
    """Plot each model's accuracy in each test that gives one score and not a curve, such as "fresh noise".

    A further panel shows its gain over no adaptation in the first test, which is the training task.
    """
    conditions = summary[summary.level.isna()]
    first, *others = conditions.condition.unique()
    panels = [("accuracy", condition) for condition in (first, *others)]
    if (conditions.measure == "gain").any():
        panels.insert(1, ("gain", first))
    figure, grid = plots.panels(1, len(panels), rows_height(styles), sharey=True)
    for axes, (measure, condition) in zip(grid, panels, strict=True):
        seeds, means = (x[(x.measure == measure) & (x.condition == condition)] for x in (results, summary))
        draw_seeds(axes, seeds, means, styles)
        if measure == "gain":
            axes.axvline(0, color=plots.GREY, linewidth=0.8, zorder=0)
            axes.set(title=f"Gain on the {condition}", xlabel="Points over no adaptation")
        else:
            axes.set(title=condition.capitalize(), xlabel="Accuracy (%)")
    return figure


def plot_conditions(summary: pd.DataFrame, styles: ModelStyles) -> Figure:
    """Plot each model's accuracy as a curve, with a panel for each quantity that the tests vary, such as contrast."""
    accuracies = summary[(summary.measure == "accuracy") & summary.level.notna() & (summary.condition != "layer")]
    conditions = list(accuracies.groupby("condition", sort=False))
    columns = 3 if len(conditions) > 4 else min(len(conditions), 2)
    rows = math.ceil(len(conditions) / columns)
    figure, grid = plots.panels(rows, columns, 0.5 + 2.6 * rows, sharey=True)
    for axes, (condition, table) in zip(grid, conditions, strict=False):
        for model, style in styles.items():
            curve = table[table.model == model].sort_values("level")
            axes.plot(curve.level, curve["mean"], marker="o", markersize=3, label=_shorten(model), **style)
            axes.fill_between(curve.level, curve.low, curve.high, color=style["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel=condition.capitalize(), ylim=(0, 100))
        if (table.level % 1 == 0).all():
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in grid[::columns]:
        axes.set_ylabel("Accuracy (%)")
    for axes in grid[len(conditions) :]:
        axes.remove()
    plots.legend(figure, grid[0])
    return figure


def plot_parameters(results: pd.DataFrame, summary: pd.DataFrame, styles: ModelStyles) -> Figure:
    """Plot the learned parameters, with a panel for each. Models with the same parameters share a row of panels."""
    results, summary = (_parameter_rows(table, styles) for table in (results, summary))
    parameter_names = summary.groupby("model").measure.transform(" ".join)
    groups = [table for _, table in summary.groupby(parameter_names, sort=False)]
    heights = [0.75 + 0.26 * table.model.nunique() for table in groups]
    figure = Figure(figsize=(plots.REPORT_WIDTH, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=heights).flat
    for subfigure, table in zip(subfigures, groups, strict=True):
        row_styles = dict(zip(table.model, table["style"], strict=True))
        grid = subfigure.subplots(1, table.measure.nunique(), squeeze=False, sharey=True).flat
        for axes, measure in zip(grid, table.measure.unique(), strict=True):
            draw_seeds(axes, results[results.measure == measure], table[table.measure == measure], row_styles)
            axes.set_title(measure)
            axes.locator_params("x", nbins=4)
    return figure


def _parameter_rows(table: pd.DataFrame, styles: ModelStyles) -> pd.DataFrame:
    """Return the rows of a sweep's table that hold learned parameters, for the models in `styles`, with their `style`.

    A model that adapts in several layers gets a separate name for each layer.
    """
    table = table[(table.condition == "layer") & table.model.isin(styles)]
    names = [f"{row.model}: layer {row.level:.0f}" if "+" in row.layers else row.model for row in table.itertuples()]
    return table.assign(style=[styles[model] for model in table.model], model=names)


def plot_training(training: pd.DataFrame, styles: ModelStyles) -> Figure:
    """Plot the training loss and accuracy against the epoch, as the mean and the range over seeds."""
    figure, grid = plots.panels(1, 2, 3.3)
    titles = {"loss": "Training loss", "accuracy": "Training accuracy (%)"}
    for axes, (column, title) in zip(grid, titles.items(), strict=True):
        for model, style in styles.items():
            curve = training[training.model == model].groupby("epoch")[column].agg(["mean", "min", "max"])
            axes.plot(curve["mean"], label=_shorten(model), marker="o" if len(curve) < 3 else None, **style)
            axes.fill_between(curve.index, curve["min"], curve["max"], color=style["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel="Epoch", ylabel=title, xlim=0)
    plots.legend(figure, grid[0])
    return figure


def _shorten(label: str) -> str:
    """Return a label that fits a figure, by cutting the middle out of a long one."""
    half = _LONGEST_LABEL // 2
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: half - 1]}…{label[-half:]}"
    # Matplotlib leaves a label that starts with an underscore out of a legend.
    return f" {label}" if label.startswith("_") else label
