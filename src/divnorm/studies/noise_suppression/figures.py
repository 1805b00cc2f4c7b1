"""The figures of the study of noise suppression, which are the thesis's Figure 3.1 and the course of training."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, NoiseTask, batches
from divnorm.studies import diagrams
from divnorm.studies.models import MODELS, Networks, Tables
from divnorm.studies.noise_suppression.measurements import PUBLISHED, feature_maps
from divnorm.studies.recipes import HIGH_CONTRAST, LOW_CONTRAST
from divnorm.temporal import Sequential


def draw_figures(networks: Networks, tables: Tables, data: Dataset, seed: int) -> list[CaptionedFigure]:
    """Return the study's figures, in the order of its report."""
    return [
        _task_figure(networks["additive"], data, seed),
        _accuracy_figure(tables["accuracy"]),
        _feature_maps_figure(networks, data, seed),
        _training_figure(tables["training"]),
    ]


def _task_figure(network: Sequential, data: Dataset, seed: int) -> CaptionedFigure:
    """Draw one sequence at both training contrasts, beside a diagram of the network."""
    titles = f"a  A sequence (class: {data.classes[data.test.labels[0]]})", "b  The network"
    figure, (left, right) = diagrams.split_figure(4, (3, 2), titles)
    for row, contrast in zip(left.subplots(2, 3), (HIGH_CONTRAST, LOW_CONTRAST), strict=True):
        frames = next(batches(NoiseTask(data.test, (contrast,)), 1, seed)).frames[0]
        diagrams.draw_pictures(row, frames, ("Adapter", "Blank", f"Test, contrast {contrast:g}"), cmap="gray", vmax=1)
    diagrams.draw_network(right.subplots(), network)
    caption = (
        "Panel a shows one test image at both training contrasts. The adapter and the test frame have the same noise. "
        "In the network, only the adaptation layer carries anything from frame to frame. The class is read at the "
        "last frame."
    )
    return CaptionedFigure("noise-task", "The task and the network (Figure 3.1a, b)", caption, figure)


def _accuracy_figure(table: pd.DataFrame) -> CaptionedFigure:
    """Draw each network's accuracy by contrast and in each kind of noise, as in Figure 3.1c–h of Lange (2023)."""
    table = table.assign(**{column: 100 * table[column] for column in ("accuracy", "low", "high")})
    figure, (c, d, e, f, g, h) = plots.panels(2, 3, height=6.2, sharey=True)

    trained = table[(table.test == "contrast") & table.level.isin([LOW_CONTRAST, HIGH_CONTRAST])]
    _plot_bars(c, trained, [f"Low ({LOW_CONTRAST:g})", f"High ({HIGH_CONTRAST:g})"])
    c.set(title="c  Trained contrasts", xlabel="Contrast", ylabel="Accuracy (%)", ylim=(0, 100))
    _plot_levels(d, table, "contrast", title="d  Unseen contrasts", xlabel="Contrast")
    for contrast in LOW_CONTRAST, HIGH_CONTRAST:
        d.axvspan(contrast - 0.04, contrast + 0.04, color="0.92", linewidth=0, zorder=0)
    _plot_levels(e, table, "variance", title="e  Gaussian noise", xlabel="Variance", xscale="log")
    e.set_xticks([0.01, 0.04, 0.16, 0.64], labels=["0.01", "0.04", "0.16", "0.64"])
    e.minorticks_off()
    _plot_levels(f, table, "mean", title="f  Offset Gaussian noise", xlabel="Mean", ylabel="Accuracy (%)")
    _plot_levels(g, table, "shift", title="g  Shifted noise", xlabel="Shift (px)", xticks=[0, 1, 2, 4, 6, 16])
    for row in table[table.test == "training"].itertuples():
        for axes in e, f, g:
            axes.axhline(row.accuracy, color=MODELS[row.model].colour, linestyle="--", linewidth=0.8)
    _plot_bars(h, table[table.test.isin(["training", "fresh"])], ["Repeated", "Fresh"])
    h.set(title="h  Fresh noise", xlabel="Noise in the test frame")

    for axes in figure.axes:
        axes.axhline(diagrams.CHANCE, **plots.DOTTED)
    plots.legend(figure, c)
    caption = (
        "Error bars and bands are 95% intervals, and the dotted line is chance. Training used the contrasts that are "
        "shaded in d, and e to h mix the two. Dashed lines are the accuracy in the training noise, whose variance is "
        "0.083. In g, the test frame's noise is rolled along both axes. In h, it is drawn anew."
    )
    return CaptionedFigure("noise-accuracy", "Accuracy (Figure 3.1c–h)", caption, figure)


def _plot_bars(axes: Axes, table: pd.DataFrame, conditions: list[str]) -> None:
    """Plot a group of bars for each condition, with one bar for each model."""
    models = table.groupby("model", sort=False)
    for series, (name, rows) in enumerate(models):
        model = MODELS[name]
        diagrams.plot_bars(axes, rows, "accuracy", series, len(models), color=model.colour, label=model.label)
    axes.set_xticks(range(len(conditions)), conditions)


def _plot_levels(axes: Axes, table: pd.DataFrame, test: str, **settings: Any) -> None:
    """Plot each network's accuracy against the quantity that `test` varies, such as "contrast" or "variance".

    `settings` are passed to `axes.set`.
    """
    diagrams.plot_by_model(axes, table[table.test == test], "level", "accuracy", marker="o")
    axes.set(**settings)


def _feature_maps_figure(networks: Networks, data: Dataset, seed: int) -> CaptionedFigure:
    """Draw each network's first-layer maps for one noisy image, after a frame of the same noise and of other noise."""
    task = NoiseTask(data.test, (LOW_CONTRAST,))
    repeated = next(batches(task, 1, seed)).frames
    fresh = next(batches(task, 1, seed + 1)).frames
    fresh[:, -1] = repeated[:, -1]
    names = [name for name in networks if name != "none"]
    figure, grid = plots.panels(len(names), 2, height=2.6 * len(names))
    for name, left, right in zip(names, grid[::2], grid[1::2], strict=True):
        responses = [feature_maps(networks[name], frames)[0, -1].numpy() for frames in (repeated, fresh)]
        top = float(np.quantile(responses, 0.999)) or 1.0
        for axes, maps, noise in zip((left, right), responses, ("repeated", "fresh"), strict=True):
            framed = np.pad(maps, ((0, 0), (1, 1), (1, 1)), constant_values=np.nan)
            mosaic = np.block([list(row) for row in framed.reshape(4, -1, *framed.shape[1:])])
            image = axes.imshow(mosaic, cmap="magma", norm=PowerNorm(0.5, 0, top), interpolation="nearest")
            axes.set_title(f"{MODELS[name].label}: {noise} noise")
            axes.axis("off")
        figure.colorbar(image, ax=[left, right], shrink=0.8, extend="max", label="Response")
    caption = (
        "These are all the feature maps after adaptation, at the test frame of one low-contrast sequence. The test "
        "frame is the same on the left and on the right, and only the adapter differs. Each model has one square-root "
        "colour scale."
    )
    return CaptionedFigure("noise-feature-maps", "First-layer feature maps (Figure 3.1i)", caption, figure)


def _training_figure(table: pd.DataFrame) -> CaptionedFigure:
    """Draw the loss and the mechanisms' parameters over the epochs, with the published values."""
    titles = {
        "loss": "Training loss",
        "alpha": "α",
        "beta": "β",
        "weight": "Subtraction weight α(1−α)β",
        "k": "K",
        "sigma": "σ",
    }
    table = table[(table.quantity != "loss") | diagrams.is_full_row(table)]
    figure, grid = plots.panels(2, 3, height=5, sharex=True)
    for axes, (quantity, title) in zip(grid, titles.items(), strict=True):
        diagrams.plot_by_model(axes, table[table.quantity == quantity], "epoch", "value", linewidth=1.2)
        if quantity in PUBLISHED:
            axes.axhline(PUBLISHED[quantity], color=MODELS["additive"].colour, linestyle="--", linewidth=0.8)
        diagrams.include_origin(axes)
        axes.set_title(title)
    for axes in grid[3:]:
        axes.set_xlabel("Epoch")
    plots.legend(figure, grid[0])
    caption = (
        "After a silent blank, the additive layer subtracts its response to the adapter with the weight α(1−α)β. At a "
        "weight of 1, the noise cancels. Dashed lines are the values that the thesis gives for CIFAR-10."
    )
    return CaptionedFigure("noise-training", "What the mechanisms learned (section 3.2)", caption, figure)
