"""The study of adaptation in every layer, for objects that never look the same twice (Lange 2023, Figure 3.4)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.stimuli import TASKS, OneObjectProbe, SceneTask
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING_MODELS, MODELS, Audits, Networks, Tables, about_model
from divnorm.studies.object_study import (
    ACTIVITY_IMAGES,
    LATE_FRAMES,
    LAYERS,
    ObjectOptions,
    ObjectStudy,
    busiest_sequence,
    draw_task,
    four_object_claims,
    training_figure,
    training_table,
)
from divnorm.studies.recipes import Recipe
from divnorm.studies.scores import accuracy_by, mean_where, score_frames
from divnorm.temporal import Sequential

_NOTABLE_FALL = 5  # percent
_DRAWN_FRAMES = range(0, 20, 2)


@dataclass(frozen=True, kw_only=True)
class DepthOptions(ObjectOptions):
    """The options of the study of adaptation in every layer.

    Parameters
    ----------
    cumulative : bool
        Let the augmentations build up over a sequence. This needs retrained networks.
    """

    cumulative: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cumulative:
            self._require_retraining("cumulative")

    def adjust(self, recipe: Recipe) -> Recipe:
        return super().adjust(replace(recipe, task="augmented-cumulative") if self.cumulative else recipe)


class AdaptationDepth(ObjectStudy):
    """The study that asks whether responses to moving objects fade more in a network's later layers.

    It also asks whether those layers adapt themselves, or inherit the fading from their input.
    """

    options_type = DepthOptions
    recipe_name = "adaptation-depth"

    def measure(self) -> list[Findings]:
        """Measure accuracy on moving objects and how each layer's activity fades, and return the report's section."""
        task = TASKS[self.recipe.task](self.data.test)
        frames = score_frames(self.networks, task, self.seed)
        probe = replace(task, task=OneObjectProbe(self.data.test[:ACTIVITY_IMAGES]))
        audits = Audits(self.networks, task, self.seed)
        tables = {
            "by-frame": accuracy_by(frames, "frame"),
            "by-objects": accuracy_by(frames, "objects"),
            "activity": pd.concat(_measure_activity(self.networks, probe, self.seed), ignore_index=True),
            "audit": audits.table(),
            "training": training_table(self.networks),
        }
        if task.augmentation.cumulative:
            augmentations = "They build up over a sequence, as the thesis says."
        else:
            augmentations = "They are applied to the clean object at each frame, as in Lange's experiments."
        findings = Findings(
            title="Adaptation in depth",
            summary="The network must name the newest of four objects. Every object moves, turns and flickers, so no "
            "unit in the first layer sees the same thing twice, and every convolution adapts. The tests ask whether "
            "later layers fade more, and whether they do so themselves or only inherit it. The study follows Lange "
            "(2023), section 3.3.4.",
            method={
                **self.method(),
                "Augmentations": f"All seven augmentations are used. {augmentations}",
                "Layers": "Layers count from 0, as in the thesis. The audits call them by their modules' names, which "
                f"are {', '.join(LAYERS)}.",
            },
            figures=self._figures(task, tables),
            tables=tables,
            claims=[claim for model in ADAPTING_MODELS for claim in about_model(model, _claims(tables, model))],
            remarks=audits.remarks(),
        )
        return [findings]

    def _figures(self, task: SceneTask, tables: Tables) -> list[CaptionedFigure]:
        """Return the study's figures, in the order of its report."""
        return [
            CaptionedFigure(
                "depth-task",
                "The task and the network (Figure 3.4a, b)",
                "At each frame, every object is rotated, moved, scaled, sheared, made noisy, and changed in brightness "
                "and contrast. Each adaptation layer has parameters of its own.",
                draw_task(task, self.networks["additive"], self.data, self.seed),
            ),
            _accuracy_figure(tables),
            _maps_figure(self.networks, task, self.seed),
            _activity_figure(self.networks["additive"], tables["activity"]),
            training_figure(tables["training"]),
        ]


def _measure_activity(networks: Networks, probe: SceneTask, seed: int) -> Iterator[pd.DataFrame]:
    """Yield a table of mean activity by frame for each network and layer, relative to the first frame.

    In rows marked `clamped`, the layer before is held at its first frame's magnitude, so no fading is inherited.
    """
    for name, network in networks.items():
        for depth, course in enumerate(_relative_activity(network, probe, seed)):
            yield course.assign(model=name, layer=depth, clamped=False)
            if depth == 0 and name in ADAPTING_MODELS:  # The first layer's input never fades, so it needs no clamp.
                yield course.assign(model=name, layer=depth, clamped=True)
        if name in ADAPTING_MODELS:
            for depth in range(1, len(LAYERS)):
                with lab.clamp(network, LAYERS[depth - 1]):
                    course = _relative_activity(network, probe, seed)[depth]
                yield course.assign(model=name, layer=depth, clamped=True)


def _relative_activity(network: Sequential, probe: SceneTask, seed: int) -> list[pd.DataFrame]:
    """Return each layer's mean activity by frame, divided by that of the first frame, or NaN if that is silent."""
    recording = lab.record(network, probe, LAYERS, reduce="mean", seed=seed)
    courses = (recording[layer].mean("batch") for layer in LAYERS)
    return [pd.DataFrame({"frame": mean.time, "activity": mean / mean.where(mean > 0)[0]}) for mean in courses]


def _claims(tables: Tables, model: str) -> Iterator[Claim]:
    """Yield Lange's (2023) claims about one adapting network: it stays accurate, and its later layers fade more."""
    yield from four_object_claims(tables["by-objects"], model)
    first, late = (mean_where(tables["by-frame"], model=model, frame=frames) for frames in (0, LATE_FRAMES))
    yield Claim("stable", "keeps its accuracy over frames.", "Loss by frames 15 to 19, points", first - late, high=10)

    falls = _falls(tables["activity"], model, clamped=False)
    quantity = "Their mean fall less layer 0's, points"
    yield Claim("later-layers", "fades further in its later layers.", quantity, np.mean(falls[1:]) - falls[0], low=0)
    quantity = "Least step in the fall, points"
    yield Claim("every-step", "fades more in each layer than in the one before.", quantity, np.diff(falls).min(), low=0)
    quantity = "Fall with the layer before clamped, %"
    for layer, fall in enumerate(_falls(tables["activity"], model, clamped=True)):
        if layer < 2:
            yield Claim(f"layer-{layer}", f"adapts in layer {layer} itself.", quantity, fall, low=_NOTABLE_FALL)
        else:
            yield Claim(f"layer-{layer}", f"only inherits fading in layer {layer}.", quantity, fall, high=_NOTABLE_FALL)


def _falls(activity: pd.DataFrame, model: str, *, clamped: bool) -> list[float]:
    """Return the percentage by which each layer's activity falls from the first frame to the last five."""
    return [
        100 * (1 - mean_where(activity, "activity", model=model, layer=layer, clamped=clamped, frame=LATE_FRAMES))
        for layer in range(len(LAYERS))
    ]


def _accuracy_figure(tables: Tables) -> CaptionedFigure:
    """Draw accuracy by frame and by the number of objects in sight."""
    figure, (by_frame, by_objects) = plots.panels(1, 2, height=3.4)
    diagrams.plot_by_model(by_frame, tables["by-frame"], "frame")
    diagrams.format_accuracy_axes(by_frame, "c  By frame")
    diagrams.plot_by_model(by_objects, tables["by-objects"], "objects", marker="o")
    diagrams.format_accuracy_axes(by_objects, "c  By the objects in sight", "Objects")
    plots.legend(figure, by_frame)
    caption = "Bands are 95% intervals, and the dotted line is chance."
    return CaptionedFigure("depth-accuracy", "Accuracy (Figure 3.4c)", caption, figure)


def _maps_figure(networks: Networks, task: SceneTask, seed: int) -> CaptionedFigure:
    """Draw one sequence, and under it one feature map from each layer of each adapting network."""
    frames = busiest_sequence(task, seed).frames
    figure = diagrams.blank_figure(9)
    top, *rows = figure.subplots(1 + len(ADAPTING_MODELS) * len(LAYERS), len(_DRAWN_FRAMES))
    diagrams.draw_pictures(top, frames[_DRAWN_FRAMES], [f"Frame {t}" for t in _DRAWN_FRAMES], cmap="gray", vmax=1)
    top[0].set_ylabel("Input")
    for name in ADAPTING_MODELS:
        for depth, activity in enumerate(lab.record(networks[name], frames[None], LAYERS).values()):
            maps = activity.values[0]
            row = rows.pop(0)
            diagrams.draw_pictures(row, maps[_DRAWN_FRAMES, maps.std((2, 3)).mean(0).argmax()])
            row[0].set_ylabel(f"{MODELS[name].label}\nlayer {depth}", size="small")
    caption = "Each row shows, on one colour scale, the layer's map that varies most over space after adaptation."
    return CaptionedFigure("depth-maps", "One feature map of each layer (Figure 3.4d)", caption, figure)


def _activity_figure(network: Sequential, table: pd.DataFrame) -> CaptionedFigure:
    """Draw each layer's mean activity by frame, as it is in the top row, and with its input clamped in the bottom row.

    The clamp holds the layer before at its first frame's magnitude, so any fading that remains is the layer's own.
    """
    figure, grid = plots.panels(2, 3, height=6.8)
    diagrams.draw_network(grid[0], network, dict.fromkeys(range(len(LAYERS)), "record"))
    grid[0].set_title("e  Every layer is recorded")
    diagrams.draw_network(grid[3], network, {1: "clamp", 2: "record"})
    grid[3].set_title("g  The clamp, for layer 2")
    for clamped, row, title in (False, grid[1:3], "f  {}"), (True, grid[4:], "h  {}, input clamped"):
        for axes, name in zip(row, ADAPTING_MODELS, strict=True):
            layers = table[(table.model == name) & (table.clamped == clamped)].groupby("layer")
            for (layer, rows), colour in zip(layers, plots.depth_colours(len(LAYERS)), strict=True):
                axes.plot(rows.frame, rows.activity, color=colour, label=f"Layer {layer}")
            axes.axhline(1, **plots.DOTTED)
            diagrams.format_activity_axes(axes, title.format(MODELS[name].label))
    plots.legend(figure, grid[1])
    caption = (
        "The networks see one augmented object. Activity is a layer's mean, relative to its first frame. In g and h, "
        "each layer in turn is clamped to the magnitude of its first frame while the next is recorded, so any fall "
        "that remains is not inherited."
    )
    return CaptionedFigure("depth-activity", "Activity by layer (Figure 3.4e–h)", caption, figure)
