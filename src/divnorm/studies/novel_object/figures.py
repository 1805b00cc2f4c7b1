"""The figures of the study of novel objects, which are the thesis's Figures 3.2 and 3.3 and a check on feature maps."""

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from torch import Tensor

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, NovelObjectTask, OneObjectProbe, TwoObjectProbe, batches
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING_MODELS, MODELS, Networks, Tables
from divnorm.studies.novel_object import measurements
from divnorm.studies.novel_object.measurements import FAINT, FIRST_LAYER, FULL, STANDARD_ONSET
from divnorm.studies.object_study import LAYERS, draw_task, training_figure
from divnorm.studies.recipes import CONTRASTS, ONSETS
from divnorm.temporal import Sequential

_OBJECT_COLOURS = {"first": plots.PINK, "second": plots.GREEN}
_DRAWN_FRAMES = [0, 1, 2, 4, 8, 19]


def draw_figures(networks: Networks, tables: Tables, data: Dataset, seed: int) -> list[CaptionedFigure]:
    """Return the study's figures, in the order of its report."""
    pair = TwoObjectProbe(data.test, onset=STANDARD_ONSET, contrasts=(FULL, FULL))
    return [
        CaptionedFigure(
            "novel-object-task",
            "The task and the network (Figure 3.2a, b)",
            "The answer is the class of the newest object. Only the adaptation layer carries anything between frames.",
            draw_task(NovelObjectTask(data.test), networks["additive"], data, seed),
        ),
        _accuracy_figure(tables),
        _fading_figure(networks, tables["activity"], data, seed),
        _fields_figure(networks["additive"], tables["fields"], pair, seed),
        _swap_figure(networks, tables["swap"], pair, seed),
        _contrast_figure(tables),
        _feature_maps_figure(tables["feature-maps"], data),
        training_figure(tables["training"]),
    ]


def _first_layer_maps(network: Sequential, frames: Tensor) -> np.ndarray:
    """Return the first layer's responses to a batch of one sequence, as `[time, maps, y, x]`."""
    return lab.record(network, frames, FIRST_LAYER)[FIRST_LAYER].values[0]


def _most_varied_map(maps: np.ndarray) -> int:
    """Return which of the maps `[time, maps, y, x]` varies most over space, once the onset transient is over."""
    return int(maps[4:].std((2, 3)).mean(0).argmax())


def _accuracy_figure(tables: Tables) -> CaptionedFigure:
    """Draw accuracy on the task, on one object, and on two objects for each onset of the second."""
    figure, (by_frame, by_objects, alone, *by_onset) = plots.panels(2, 3, height=6)
    diagrams.plot_by_model(by_frame, tables["by-frame"], "frame")
    diagrams.format_accuracy_axes(by_frame, "c  The task")
    diagrams.plot_by_model(by_objects, tables["by-objects"], "objects", marker="o")
    diagrams.format_accuracy_axes(by_objects, "c  The task", "Objects in sight")
    diagrams.plot_by_model(alone, tables["one-object"], "frame")
    diagrams.format_accuracy_axes(alone, "d  One object")
    for axes, onset in zip(by_onset, ONSETS, strict=True):
        diagrams.plot_by_model(axes, tables["two-objects"].query("onset == @onset"), "frame")
        axes.axvline(onset, color="black", linestyle="--", linewidth=0.8)
        diagrams.format_accuracy_axes(axes, f"e  A second object at frame {onset}")
    plots.legend(figure, by_frame)
    caption = (
        "Bands are 95% intervals, and the dotted line is chance. Panels c show the task by frame and by the number of "
        "objects in sight. In d, one object stays in view. In e, a second object comes at the dashed line, and is "
        "the answer from then on."
    )
    return CaptionedFigure("novel-object-accuracy", "Accuracy (Figure 3.2c–e)", caption, figure)


def _fading_figure(networks: Networks, activity: pd.DataFrame, data: Dataset, seed: int) -> CaptionedFigure:
    """Draw one feature map of each model as a lone object fades, beside the mean of the whole layer."""
    figure, (left, right) = diagrams.split_figure(3.2, (2.2, 1), ("a  One feature map", "b  The whole layer"))
    frames = next(batches(OneObjectProbe(data.test, contrast=FULL), 1, seed)).frames
    for row, name in zip(left.subplots(2, len(_DRAWN_FRAMES)), ADAPTING_MODELS, strict=True):
        maps = _first_layer_maps(networks[name], frames)
        diagrams.draw_pictures(row, maps[_DRAWN_FRAMES, _most_varied_map(maps)], [f"Frame {t}" for t in _DRAWN_FRAMES])
        row[0].set_ylabel(MODELS[name].label)
    axes = right.subplots()
    diagrams.plot_by_model(axes, activity[activity.contrast == FULL], "frame", "activity")
    diagrams.format_activity_axes(axes)
    axes.legend()
    caption = (
        "Panel a shows the first-layer map that varies most over space, on one colour scale for each model. Panel b "
        "shows the layer's mean at full contrast, relative to the first frame."
    )
    return CaptionedFigure("novel-object-fading", "A lone object fades (Figure 3.3a, b)", caption, figure)


def _fields_figure(network: Sequential, table: pd.DataFrame, probe: TwoObjectProbe, seed: int) -> CaptionedFigure:
    """Draw the two objects' receptive fields on a frame, and each model's activity within them."""
    figure, (picture, *grid) = plots.panels(1, 3, height=3.3, width_ratios=(2, 3, 3))
    frames = next(batches(probe, 1, seed)).frames
    diagrams.draw_pictures([picture], frames[:1, -1], cmap="gray", vmax=1)
    for name, units in measurements.object_fields(network, probe).items():
        margin = (frames.shape[-1] - units.shape[-1]) // 2  # Each unit is drawn at the centre of what it sees.
        shade = np.ma.masked_equal(np.pad(units[0].numpy(), margin), 0)
        picture.imshow(shade, cmap=ListedColormap([_OBJECT_COLOURS[name]]), alpha=0.35, interpolation="nearest")
    picture.set_title("c  The two fields")

    dashes = dict(zip(ONSETS, ("-", "--", ":"), strict=True))
    labels = {(ONSETS[0], "first"): "First object"} | {(t, "second"): f"Second, from frame {t}" for t in ONSETS}
    for axes, model in zip(grid, ADAPTING_MODELS, strict=True):
        curves = table[(table.model == model) & (table.contrast == FULL)].groupby(["onset", "object"])
        for (onset, name), rows in curves:
            label = labels.get((onset, name))
            axes.plot(rows.frame, rows.activity, dashes[onset], color=_OBJECT_COLOURS[name], label=label)
        diagrams.format_activity_axes(axes, MODELS[model].label)
    plots.legend(figure, grid[0])
    caption = (
        "The picture marks the first-layer units that are centred on each object. The curves are their mean activity, "
        "relative to the first object's at frame 0. The second object comes at frame 2, 5 or 15, and both have full "
        "contrast."
    )
    return CaptionedFigure("novel-object-fields", "Each object's receptive field (Figure 3.3c)", caption, figure)


def _swap_figure(networks: Networks, table: pd.DataFrame, probe: TwoObjectProbe, seed: int) -> CaptionedFigure:
    """Draw what happens when the first layer's responses to an old and a new object exchange their magnitudes.

    The panels show a feature map before and after the swap, and how often each network names each object.
    """
    figure, grid = plots.panels(2, 5, height=4.8, width_ratios=(1, 1, 1.2, 1.2, 1.2))
    frames = next(batches(probe, 1, seed)).frames
    for model, row in zip(ADAPTING_MODELS, (grid[:5], grid[5:]), strict=True):
        before = _first_layer_maps(networks[model], frames)
        with measurements.swap_magnitudes(networks[model], probe):
            after = _first_layer_maps(networks[model], frames)
        shown = probe.onset, _most_varied_map(before)
        diagrams.draw_pictures(row[:2], [before[shown], after[shown]], ["As it is", "Swapped"])
        row[0].set_ylabel(MODELS[model].label)
        for axes, onset in zip(row[2:], ONSETS, strict=True):
            curves = table[(table.model == model) & (table.onset == onset) & (table.frame >= onset)]
            for (swapped, name), rows in curves.groupby(["swapped", "object"]):
                label = f"{name.capitalize()} object{', swapped' if swapped else ''}"
                axes.plot(rows.frame, rows.percent, "-" if swapped else "--", color=_OBJECT_COLOURS[name], label=label)
            diagrams.format_accuracy_axes(axes, f"Onset {onset}")
            axes.set(xlim=(0, 19), ylabel="Named (%)" if onset == ONSETS[0] else "")
    plots.legend(figure, grid[2])
    caption = (
        f"The pictures show frame {STANDARD_ONSET} before and after each field is scaled to the other's mean, map by "
        "map. The curves show how often the answer is each object's class, from the second one's onset. The two "
        "objects are of different classes, and have full contrast."
    )
    return CaptionedFigure("novel-object-swap", "Swapping the magnitudes (Figure 3.3d)", caption, figure)


def _contrast_figure(tables: Tables) -> CaptionedFigure:
    """Draw accuracy and activity for one object, and activity for a second one, with a curve for each contrast."""
    figure, grid = plots.panels(2, 3, height=5.8)
    fields = tables["fields"][tables["fields"].onset == STANDARD_ONSET]
    colours = plots.depth_colours(len(CONTRASTS))[::-1]
    for model, (accuracy, alone, paired) in zip(ADAPTING_MODELS, (grid[:3], grid[3:]), strict=True):
        for contrast, colour in zip(CONTRASTS, colours, strict=True):
            levels = "model == @model and contrast == @contrast"
            label = f"Contrast {contrast:g}"
            diagrams.plot_curve(accuracy, tables["by-contrast"].query(levels), "frame", "percent", colour, label=label)
            diagrams.plot_curve(alone, tables["activity"].query(levels), "frame", "activity", colour)
            diagrams.plot_curve(paired, fields.query(f"{levels} and object == 'second'"), "frame", "activity", colour)
        first_object = fields.query("model == @model and contrast == 1 and object == 'first'")
        diagrams.plot_curve(paired, first_object, "frame", "activity", "black", linestyle="--")
        diagrams.format_accuracy_axes(accuracy, f"e  {MODELS[model].label}: one object")
        diagrams.format_activity_axes(alone, f"f  {MODELS[model].label}: one object")
        diagrams.format_activity_axes(paired, f"g  {MODELS[model].label}: a second object")
    plots.legend(figure, grid[0])
    caption = (
        "Activity is the first layer's, relative to the first frame at full contrast. In g, a second object comes at "
        f"frame {STANDARD_ONSET}. The coloured lines are its field, and the dashed line is the first object's."
    )
    return CaptionedFigure("novel-object-contrast", "Contrast (Figure 3.3e–g)", caption, figure)


def _feature_maps_figure(table: pd.DataFrame, data: Dataset) -> CaptionedFigure:
    """Draw how strongly each class drives each feature map of the last convolution, at low and at high contrast.

    A further panel shows how well the two contrasts correlate, in each layer.
    """
    figure, (left, right) = diagrams.split_figure(4.6, (3, 1))
    summary = right.subplots()
    classes = [data.classes[label] for label in sorted(table.label.unique())]
    for name, row in zip(ADAPTING_MODELS, left.subplots(2, 2, sharey=True, sharex=True), strict=True):
        model = MODELS[name]
        profiles = measurements.class_profiles(table, name, len(LAYERS) - 1)
        for axes, profile, contrast in zip(row, profiles, (FAINT, FULL), strict=True):
            top = np.abs(profile).max() or 1
            axes.imshow(profile, cmap="RdBu_r", vmin=-top, vmax=top, aspect="auto", interpolation="nearest")
            axes.set_yticks(range(len(classes)), classes, size="x-small")
            axes.set(title=f"{model.label}, contrast {contrast:g}", xlabel="Feature map")
            axes.label_outer()
        summary.plot(measurements.profile_correlations(table, name), "o-", color=model.colour, label=model.label)
    summary.set(title="Between the contrasts", xlabel="Layer", ylabel="Correlation", ylim=(0, 1.02))
    summary.set_xticks(range(len(LAYERS)))
    summary.legend()
    caption = (
        "The heat maps show how far each class drives each map of the last convolution beyond the average class. Each "
        "has its own colour scale. The curves show how well such a row correlates between the two contrasts, in each "
        "layer."
    )
    return CaptionedFigure(
        "novel-object-feature-maps", "Do all contrasts use the same feature maps? (section 3.3.3)", caption, figure
    )
