"""The panels of the thesis's Figure 3.1, and the course of training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import nn

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, NoiseTask, batches
from divnorm.studies import diagrams
from divnorm.studies.models import MODELS
from divnorm.studies.noise_suppression.measurements import HIGH, LOW, PUBLISHED, Networks, feature_maps
from divnorm.training.loop import STEPS_PER_ROW


def plates(networks: Networks, tables: Mapping[str, pd.DataFrame], data: Dataset, seed: int) -> list[CaptionedFigure]:
    return [
        CaptionedFigure(
            "noise-task",
            "The task and the network (Figure 3.1a, b)",
            "a: One test image at both training contrasts. The adapter and the test frame share their noise. "
            "b: Only the adaptation layer carries anything from frame to frame. The class is read at the last.",
            _task(networks["additive"], data, seed),
        ),
        CaptionedFigure(
            "noise-accuracy",
            "Accuracy (Figure 3.1c–h)",
            "Bars and bands are 95% intervals, and the dotted line is chance. d: Training used the shaded "
            "contrasts. e–h: Both training contrasts, mixed; dashed lines are accuracy in the training noise, "
            "whose variance is 0.083. g: The test frame's noise is rolled along both axes. h: It is drawn anew.",
            _accuracy(tables["accuracy"]),
        ),
        CaptionedFigure(
            "noise-feature-maps",
            "First-layer feature maps (Figure 3.1i)",
            "All feature maps at the test frame of one low-contrast sequence, after adaptation. The test frame "
            "is the same left and right; only the adapter differs. Each model has one square-root colour scale.",
            _feature_maps(networks, data, seed),
        ),
        CaptionedFigure(
            "noise-training",
            "What the mechanisms learned (section 3.2)",
            "After a silent blank, the additive layer subtracts its response to the adapter with the weight "
            "α(1−α)β. At 1, the noise cancels. Dashed lines are the values that the thesis gives for CIFAR-10.",
            _training(tables["training"]),
        ),
    ]


def _task(network: nn.Sequential, data: Dataset, seed: int) -> Figure:
    figure = diagrams.blank_figure(4)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(3, 2)).flat
    diagrams.part(left, f"a  A sequence (class: {data.classes[data.test.labels[0]]})")
    for row, contrast in zip(left.subplots(2, 3), (HIGH, LOW), strict=True):
        frames = next(batches(NoiseTask(data.test, (contrast,)), 1, seed)).frames[0]
        diagrams.filmstrip(row, frames, ("Adapter", "Blank", f"Test, contrast {contrast:g}"), cmap="gray", vmax=1)
    diagrams.network(diagrams.part(right, "b  The network").subplots(), network)
    return figure


def _accuracy(table: pd.DataFrame) -> Figure:
    table = table.assign(**{column: 100 * table[column] for column in ("accuracy", "low", "high")})
    figure, (c, d, e, f, g, h) = plots.panels(2, 3, height=6.2, sharey=True)

    trained = table[(table.test == "contrast") & table.level.isin([LOW, HIGH])]
    _bars(c, trained, [f"Low ({LOW:g})", f"High ({HIGH:g})"])
    c.set(title="c  Trained contrasts", xlabel="Contrast", ylabel="Accuracy (%)", ylim=(0, 100))
    _lines(d, table, "contrast", title="d  Unseen contrasts", xlabel="Contrast")
    for contrast in LOW, HIGH:
        d.axvspan(contrast - 0.04, contrast + 0.04, color="0.92", linewidth=0, zorder=0)
    _lines(e, table, "variance", title="e  Gaussian noise", xlabel="Variance", xscale="log")
    e.set_xticks([0.01, 0.04, 0.16, 0.64], labels=["0.01", "0.04", "0.16", "0.64"])
    e.minorticks_off()
    _lines(f, table, "mean", title="f  Offset Gaussian noise", xlabel="Mean", ylabel="Accuracy (%)")
    _lines(g, table, "shift", title="g  Shifted noise", xlabel="Shift (px)", xticks=[0, 1, 2, 4, 6, 16])
    for row in table[table.test == "training"].itertuples():
        for axes in e, f, g:
            axes.axhline(row.accuracy, color=MODELS[row.model].colour, linestyle="--", linewidth=0.8)
    _bars(h, table[table.test.isin(["training", "fresh"])], ["Repeated", "Fresh"])
    h.set(title="h  Fresh noise", xlabel="Noise in the test frame")

    for axes in figure.axes:
        axes.axhline(diagrams.CHANCE, color="black", linestyle=":", linewidth=0.8)
    plots.legend(figure, c)
    return figure


def _bars(axes: Axes, table: pd.DataFrame, groups: list[str]) -> None:
    models = table.groupby("model", sort=False)
    width, places = 0.8 / len(models), np.arange(len(groups))
    for number, (name, rows) in enumerate(models):
        axes.bar(
            places + (number + 0.5) * width - 0.4,
            rows.accuracy,
            width,
            yerr=[rows.accuracy - rows.low, rows.high - rows.accuracy],
            color=MODELS[name].colour,
            label=MODELS[name].label,
        )
    axes.set_xticks(places, groups)


def _lines(axes: Axes, table: pd.DataFrame, test: str, **settings: Any) -> None:
    for name, rows in table[table.test == test].groupby("model", sort=False):
        axes.plot(rows.level, rows.accuracy, "o-", color=MODELS[name].colour)
        axes.fill_between(rows.level, rows.low, rows.high, color=MODELS[name].colour, alpha=0.25, linewidth=0)
    axes.set(**settings)


def _feature_maps(networks: Networks, data: Dataset, seed: int) -> Figure:
    repeated, fresh = (next(batches(NoiseTask(data.test, (LOW,)), 1, seed + i)).frames for i in (0, 1))
    fresh[:, 2] = repeated[:, 2]
    names = [name for name in networks if name != "none"]
    figure, grid = plots.panels(len(names), 2, height=2.6 * len(names))
    for name, pair in zip(names, zip(grid[::2], grid[1::2], strict=True), strict=True):
        maps = [feature_maps(networks[name], frames)[0, -1].numpy() for frames in (repeated, fresh)]
        top = float(np.quantile(maps, 0.999)) or 1.0
        for axes, own, noise in zip(pair, maps, ("repeated", "fresh"), strict=True):
            framed = np.pad(own, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)
            mosaic = np.block([list(row) for row in framed.reshape(4, -1, *framed.shape[1:])])
            image = axes.imshow(mosaic, cmap="magma", norm=PowerNorm(0.5, 0, top), interpolation="nearest")
            axes.set_title(f"{MODELS[name].label}: {noise} noise")
            axes.axis("off")
        figure.colorbar(image, ax=list(pair), shrink=0.8, extend="max", label="Response")
    return figure


def _training(table: pd.DataFrame) -> Figure:
    titles = {
        "loss": "Training loss",
        "alpha": "α",
        "beta": "β",
        "weight": "Subtraction weight α(1−α)β",
        "k": "K",
        "sigma": "σ",
    }
    is_whole = (table.step % STEPS_PER_ROW == 0) | (table.step < STEPS_PER_ROW)  # a short last row is noisy
    table = table[(table.quantity != "loss") | is_whole]
    figure, grid = plots.panels(2, 3, height=5, sharex=True)
    for axes, (quantity, title) in zip(grid, titles.items(), strict=True):
        for name, rows in table[table.quantity == quantity].groupby("model", sort=False):
            axes.plot(rows.epoch, rows.value, color=MODELS[name].colour, label=MODELS[name].label, linewidth=1.2)
        if quantity in PUBLISHED:
            axes.axhline(PUBLISHED[quantity], color=MODELS["additive"].colour, linestyle="--", linewidth=0.8)
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        axes.set_title(title)
    for axes in grid[3:]:
        axes.set_xlabel("Epoch")
    plots.legend(figure, grid[0])
    return figure
