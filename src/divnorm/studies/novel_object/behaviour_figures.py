"""The panels of the thesis's Figure 3.2."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, NovelObjectTask
from divnorm.studies import diagrams
from divnorm.studies.novel_object.measurements import ONSETS
from divnorm.studies.object_figures import task_and_network
from divnorm.studies.object_networks import Networks


def plates(networks: Networks, tables: Mapping[str, pd.DataFrame], data: Dataset, seed: int) -> list[CaptionedFigure]:
    return [
        CaptionedFigure(
            "novel-object-task",
            "The task and the network (Figure 3.2a, b)",
            "The answer is the class of the newest object. Only the adaptation layer carries anything between frames.",
            task_and_network(NovelObjectTask(data.test), networks["additive"], data, seed),
        ),
        CaptionedFigure(
            "novel-object-accuracy",
            "Accuracy (Figure 3.2c–e)",
            "Bands are 95% intervals, and the dotted line is chance. c: By frame, and by the objects in sight. "
            "d: One object, which stays. e: A second object comes at the dashed line, and is the answer from then on.",
            _accuracy(tables),
        ),
    ]


def _accuracy(tables: Mapping[str, pd.DataFrame]) -> Figure:
    figure, (frames, objects, alone, *pairs) = plots.panels(2, 3, height=6)
    diagrams.by_model(frames, tables["by-frame"], "frame")
    diagrams.accuracy_axes(frames, "c  The task")
    diagrams.by_model(objects, tables["by-objects"], "objects", marker="o")
    diagrams.accuracy_axes(objects, "c  The task", "Objects in sight")
    diagrams.by_model(alone, tables["one-object"], "frame")
    diagrams.accuracy_axes(alone, "d  One object")
    for axes, onset in zip(pairs, ONSETS, strict=True):
        diagrams.by_model(axes, tables["two-objects"].query("onset == @onset"), "frame")
        axes.axvline(onset, color="black", linestyle="--", linewidth=0.8)
        diagrams.accuracy_axes(axes, f"e  A second object at frame {onset}")
    plots.legend(figure, frames)
    return figure
