"""The panels of the thesis's Figure 3.4."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, SceneTask
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING, MODELS
from divnorm.studies.object_figures import busiest_sequence, task_and_network
from divnorm.studies.object_networks import LAYERS, Networks

_TIMES = range(0, 20, 2)


def plates(
    networks: Networks, tables: Mapping[str, pd.DataFrame], task: SceneTask, data: Dataset, seed: int
) -> list[CaptionedFigure]:
    return [
        CaptionedFigure(
            "depth-task",
            "The task and the network (Figure 3.4a, b)",
            "At each frame, every object is rotated, moved, scaled, sheared, made noisy, and changed in brightness "
            "and contrast. Each adaptation layer has parameters of its own.",
            task_and_network(task, networks["additive"], data, seed),
        ),
        CaptionedFigure(
            "depth-accuracy",
            "Accuracy (Figure 3.4c)",
            "Bands are 95% intervals, and the dotted line is chance.",
            _accuracy(tables),
        ),
        CaptionedFigure(
            "depth-maps",
            "One feature map of each layer (Figure 3.4d)",
            "The map that varies most over space, after adaptation. Each row has one scale.",
            _maps(networks, task, seed),
        ),
        CaptionedFigure(
            "depth-activity",
            "Activity by layer (Figure 3.4e–h)",
            "One augmented object. Activity is a layer's mean, with its first frame as 1. g, h: Each layer in turn is "
            "rescaled to its first frame's magnitude, and the next is recorded. What still falls is its own doing.",
            _activity(networks, tables["activity"]),
        ),
    ]


def _accuracy(tables: Mapping[str, pd.DataFrame]) -> Figure:
    figure, (frames, objects) = plots.panels(1, 2, height=3.4)
    diagrams.by_model(frames, tables["by-frame"], "frame")
    diagrams.accuracy_axes(frames, "c  By frame")
    diagrams.by_model(objects, tables["by-objects"], "objects", marker="o")
    diagrams.accuracy_axes(objects, "c  By the objects in sight", "Objects")
    plots.legend(figure, frames)
    return figure


def _maps(networks: Networks, task: SceneTask, seed: int) -> Figure:
    frames = busiest_sequence(task, seed).frames
    figure = diagrams.blank_figure(9)
    first, *rows = figure.subplots(1 + len(ADAPTING) * len(LAYERS), len(_TIMES))
    diagrams.filmstrip(first, frames[_TIMES], [f"Frame {t}" for t in _TIMES], cmap="gray", vmax=1)
    first[0].set_ylabel("Input")
    for name in ADAPTING:
        for depth, recorded in enumerate(lab.record(networks[name], frames[None], LAYERS).values()):
            maps, row = recorded.values[0], rows.pop(0)
            diagrams.filmstrip(row, maps[_TIMES, maps.std((2, 3)).mean(0).argmax()])
            row[0].set_ylabel(f"{MODELS[name].label}\nlayer {depth}", size="small")
    return figure


def _activity(networks: Networks, table: pd.DataFrame) -> Figure:
    figure, grid = plots.panels(2, 3, height=6.8)
    marks = dict.fromkeys(range(len(LAYERS)), "record"), {1: "clamp", 2: "record"}
    for clamped, (drawing, *others), titles in (False, grid[:3], "ef"), (True, grid[3:], "gh"):
        diagrams.network(drawing, networks["additive"], marks[clamped])
        drawing.set_title(f"{titles[0]}  {'The clamp, for layer 2' if clamped else 'Every layer is recorded'}")
        for axes, name in zip(others, ADAPTING, strict=True):
            own = table[(table.model == name) & (table.clamped == clamped)]
            for (layer, rows), colour in zip(own.groupby("layer"), plots.depth_colours(len(LAYERS)), strict=True):
                axes.plot(rows.frame, rows.activity, color=colour, label=f"Layer {layer}")
            axes.axhline(1, color="black", linestyle=":", linewidth=0.8)
            title = f"{titles[1]}  {MODELS[name].label}{', input clamped' * clamped}"
            axes.set(title=title, xlabel="Frame", ylabel="Activity", ylim=(0, None), xticks=range(0, 20, 5))
    plots.legend(figure, grid[1])
    return figure
