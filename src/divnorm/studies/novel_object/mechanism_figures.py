"""The panels of the thesis's Figure 3.3, and the check on feature maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import Dataset, OneObjectProbe, TwoObjectProbe, batches
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING, MODELS
from divnorm.studies.novel_object import measurements
from divnorm.studies.novel_object.measurements import CONTRASTS, FIRST, LATE_ONSET, ONSETS
from divnorm.studies.object_networks import LAYERS, Networks

Tables = Mapping[str, pd.DataFrame]
_OBJECTS = {"first": plots.PINK, "second": plots.GREEN}
_TIMES = [0, 1, 2, 4, 8, 19]


def plates(networks: Networks, tables: Tables, data: Dataset, seed: int) -> list[CaptionedFigure]:
    pair = TwoObjectProbe(data.test, onset=LATE_ONSET, contrasts=(1.0, 1.0))
    return [
        CaptionedFigure(
            "novel-object-fading",
            "A lone object fades (Figure 3.3a, b)",
            "a: The first-layer map that varies most over space, on one scale for each model. b: The mean over the "
            "layer at full contrast, with the first frame as 1.",
            _fading(networks, tables["activity"], data, seed),
        ),
        CaptionedFigure(
            "novel-object-fields",
            "Each object's receptive field (Figure 3.3c)",
            "Left: the first-layer units that are centred on each object. Right: their mean, with the first "
            "object's at frame 0 as 1. The second comes at frame 2, 5 or 15. Both have full contrast.",
            _fields(networks, tables["fields"], pair, seed),
        ),
        CaptionedFigure(
            "novel-object-swap",
            "Swapping the magnitudes (Figure 3.3d)",
            f"Left: frame {LATE_ONSET}, before and after each field is scaled to the other's mean, map by map. "
            "Right: how "
            "often the answer is each object's class, from the second one's onset, for objects of different classes "
            "at full contrast.",
            _swap(networks, tables["swap"], pair, seed),
        ),
        CaptionedFigure(
            "novel-object-contrast",
            "Contrast (Figure 3.3e–g)",
            f"Activity is the first layer's, with the first frame at full contrast as 1. g: A second object comes "
            f"at frame {LATE_ONSET}. The lines in colour are its field, and the dashed one is the first object's.",
            _contrast(tables),
        ),
        CaptionedFigure(
            "novel-object-feature-maps",
            "Do all contrasts use the same feature maps? (section 3.3.3)",
            "Left and middle: how far each class drives each map of the last convolution beyond the average class, on "
            "a scale of each panel's own. Right: the correlation of such a row between the contrasts, by layer.",
            _feature_maps(tables["feature-maps"], data),
        ),
    ]


def _liveliest(maps: np.ndarray) -> int:
    """The channel of [time, channels, height, width] that varies most over space, once the first flash is over."""
    return int(maps[4:].std((2, 3)).mean(0).argmax())


def _fading(networks: Networks, activity: pd.DataFrame, data: Dataset, seed: int) -> Figure:
    figure = diagrams.blank_figure(3.2)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(2.2, 1)).flat
    frames = next(batches(OneObjectProbe(data.test, contrast=1.0), 1, seed)).frames
    for row, name in zip(diagrams.part(left, "a  One feature map").subplots(2, len(_TIMES)), ADAPTING, strict=True):
        maps = lab.record(networks[name], frames, FIRST)[FIRST].values[0]
        diagrams.filmstrip(row, maps[_TIMES, _liveliest(maps)], [f"Frame {t}" for t in _TIMES])
        row[0].set_ylabel(MODELS[name].label)
    axes = diagrams.part(right, "b  The whole layer").subplots()
    diagrams.by_model(axes, activity[activity.contrast == 1], "frame", "activity")
    _activity_axes(axes).legend()
    return figure


def _fields(networks: Networks, table: pd.DataFrame, probe: TwoObjectProbe, seed: int) -> Figure:
    figure, (picture, *grid) = plots.panels(1, 3, height=3.3, width_ratios=(2, 3, 3))
    frames = next(batches(probe, 1, seed)).frames
    fields = lab.receptive_fields(networks["additive"], frames, measurements.regions(probe.images), FIRST)[FIRST]
    diagrams.filmstrip([picture], frames[:1, -1], cmap="gray", vmax=1)
    for name, units in fields.items():
        margin = (frames.shape[-1] - units.shape[-1]) // 2  # each unit is drawn at the centre of what it sees
        shade = np.ma.masked_equal(np.pad(units[0].numpy(), margin), 0)
        picture.imshow(shade, cmap=ListedColormap([_OBJECTS[name]]), alpha=0.35, interpolation="nearest")
    picture.set_title("c  The two fields")
    dashes = dict(zip(ONSETS, ("-", "--", ":"), strict=True))
    for axes, model in zip(grid, ADAPTING, strict=True):
        own = table[(table.model == model) & (table.contrast == 1)]
        for (onset, name), rows in own.groupby(["onset", "object"]):
            label = f"Second, from frame {onset}" if name == "second" else "First object" * bool(onset == ONSETS[0])
            axes.plot(rows.frame, rows.activity, color=_OBJECTS[name], linestyle=dashes[onset], label=label)
        _activity_axes(axes, MODELS[model].label)
    plots.legend(figure, grid[0])
    return figure


def _swap(networks: Networks, table: pd.DataFrame, probe: TwoObjectProbe, seed: int) -> Figure:
    figure, grid = plots.panels(2, 5, height=4.8, width_ratios=(1, 1, 1.2, 1.2, 1.2))
    frames = next(batches(probe, 1, seed)).frames
    for model, row in zip(ADAPTING, (grid[:5], grid[5:]), strict=True):
        before = lab.record(networks[model], frames, FIRST)[FIRST].values[0]
        with measurements.swap_fields(networks[model], probe):
            after = lab.record(networks[model], frames, FIRST)[FIRST].values[0]
        maps = [x[probe.onset, _liveliest(before)] for x in (before, after)]
        diagrams.filmstrip(row[:2], maps, ["As it is", "Swapped"])
        row[0].set_ylabel(MODELS[model].label)
        for axes, onset in zip(row[2:], ONSETS, strict=True):
            own = table[(table.model == model) & (table.onset == onset) & (table.frame >= onset)]
            for (swapped, name), rows in own.groupby(["swapped", "object"]):
                label = f"{name.capitalize()} object{', swapped' if swapped else ''}"
                axes.plot(rows.frame, rows.percent, "-" if swapped else "--", color=_OBJECTS[name], label=label)
            diagrams.accuracy_axes(axes, f"Onset {onset}")
            axes.set(xlim=(0, 19), ylabel="Named (%)" if onset == ONSETS[0] else "")
    plots.legend(figure, grid[2])
    return figure


def _contrast(tables: Tables) -> Figure:
    figure, grid = plots.panels(2, 3, height=5.8)
    for model, (accuracy, alone, paired) in zip(ADAPTING, (grid[:3], grid[3:]), strict=True):
        label, fields = MODELS[model].label, tables["fields"].query("model == @model and onset == @LATE_ONSET")
        for contrast, colour in zip(CONTRASTS, plots.depth_colours(len(CONTRASTS))[::-1], strict=True):
            levels = "model == @model and contrast == @contrast"
            diagrams.band(
                accuracy,
                tables["by-contrast"].query(levels),
                "frame",
                "percent",
                colour,
                label=f"Contrast {contrast:g}",
            )
            diagrams.band(alone, tables["activity"].query(levels), "frame", "activity", colour)
            diagrams.band(paired, fields.query(f"{levels} and object == 'second'"), "frame", "activity", colour)
        diagrams.band(
            paired, fields.query("contrast == 1 and object == 'first'"), "frame", "activity", "black", linestyle="--"
        )
        diagrams.accuracy_axes(accuracy, f"e  {label}: one object")
        _activity_axes(alone, f"f  {label}: one object")
        _activity_axes(paired, f"g  {label}: a second object")
    plots.legend(figure, grid[0])
    return figure


def _feature_maps(table: pd.DataFrame, data: Dataset) -> Figure:
    figure = diagrams.blank_figure(4.6)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(3, 1)).flat
    summary, classes = right.subplots(), [data.classes[label] for label in sorted(table.label.unique())]
    for model, row in zip(ADAPTING, left.subplots(2, 2, sharey=True, sharex=True), strict=True):
        profiles = measurements.class_profiles(table, model, len(LAYERS) - 1)
        for axes, profile, contrast in zip(row, profiles, (CONTRASTS[0], CONTRASTS[-1]), strict=True):
            top = np.abs(profile).max() or 1
            axes.imshow(profile, cmap="RdBu_r", vmin=-top, vmax=top, aspect="auto", interpolation="nearest")
            axes.set_yticks(range(len(classes)), classes, size="x-small")
            axes.set(title=f"{MODELS[model].label}, contrast {contrast:g}", xlabel="Feature map")
            axes.label_outer()
        alike = [measurements.profile_correlation(table, model, layer) for layer in range(len(LAYERS))]
        summary.plot(alike, "o-", color=MODELS[model].colour, label=MODELS[model].label)
    summary.set(
        title="Between the contrasts", xlabel="Layer", ylabel="Correlation", ylim=(0, 1.02), xticks=range(len(LAYERS))
    )
    summary.legend()
    return figure


def _activity_axes(axes: Axes, title: str = "") -> Any:
    axes.set(title=title, xlabel="Frame", ylabel="Activity", ylim=(0, None), xticks=range(0, 20, 5))
    return axes
