"""The figures of the study of resensitization."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, ReplacementTask
from divnorm.studies import diagrams
from divnorm.studies.models import MODELS
from divnorm.studies.object_figures import task_and_network
from divnorm.studies.object_networks import Networks
from divnorm.studies.resensitization.measurements import ADAPTER_FRAMES, NEW

Tables = Mapping[str, pd.DataFrame]
_LONGEST_IDLE = ReplacementTask.longest_gap


def plates(networks: Networks, tables: Tables, data: Dataset, seed: int) -> list[CaptionedFigure]:
    twins = "Dashed lines and pale bars are the networks from the original task."
    return [
        CaptionedFigure(
            "replacement-task",
            "The task and the network",
            "Every other frame of one sequence. The answer is the class of the newest object.",
            task_and_network(ReplacementTask(data.test), networks["additive"], data, seed),
        ),
        CaptionedFigure(
            "replacement-accuracy",
            "Accuracy on the new task",
            f"{twins} Left: No network was trained with noise (SD 0.05) or drifting contrast (log SD 0.3). "
            "Both have a correlation of 0.9 between frames. Right: Objects that come to a place that was used before.",
            _accuracy(tables),
        ),
        CaptionedFigure(
            "replacement-recovery",
            "Recovery and the aftereffect",
            f"{twins} Left: The first layer's response to an object that was shown for {ADAPTER_FRAMES} frames before. "
            "Middle and right: An object of one class, then a blend of other images from that class and a second. "
            "The bias is how much more often the network then prefers the second class. Above 0 is repulsion.",
            _recovery(tables),
        ),
    ]


def _twins(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    for trained_on, rows in table.groupby("trained_on", sort=False):
        options: dict[str, Any] = {"marker": "o"} if trained_on == NEW else {"linestyle": "--", "label": None}
        diagrams.by_model(axes, rows, x, y, **options)


def _accuracy(tables: Tables) -> Figure:
    figure, (overall, idle) = plots.panels(1, 2, height=3.6)
    groups = tables["accuracy"].groupby(["model", "trained_on"], sort=False)
    for number, (key, rows) in enumerate(sorted(groups, key=lambda group: list(MODELS).index(group[0][0]))):
        places = np.arange(len(rows)) + (number + 0.5) * 0.8 / len(groups) - 0.4
        errors = [rows.percent - rows.low, rows.high - rows.percent]
        overall.bar(
            places,
            rows.percent,
            0.8 / len(groups),
            yerr=errors,
            color=MODELS[key[0]].colour,
            alpha=1 if key[1] == NEW else 0.4,
        )
    diagrams.accuracy_axes(overall, "Overall", "")
    overall.set_xticks(range(len(rows)), rows.condition.str.capitalize())
    _twins(idle, tables["by-idle"][tables["by-idle"].idle.between(0, _LONGEST_IDLE)], "idle", "percent")
    diagrams.accuracy_axes(idle, "In a used place", "Frames for which the place was empty")
    plots.legend(figure, idle)
    return figure


def _recovery(tables: Tables) -> Figure:
    figure, (recovery, *places) = plots.panels(1, 3, height=3.6)
    _twins(recovery, tables["recovery"], "gap", "value")
    recovery.set(title="Recovery", xlabel="Blank frames", ylabel="Repeated over rested response")
    for axes, place in zip(places, ("same", "other"), strict=True):
        _twins(axes, tables["aftereffect"].query("place == @place"), "gap", "bias")
        axes.set(
            title=f"Adapter in {'the same' if place == 'same' else 'another'} place",
            xlabel="Blank frames",
            ylabel="Bias (points)",
        )
    places[1].sharey(places[0])
    places[0].autoscale()
    plots.legend(figure, recovery)
    return figure
