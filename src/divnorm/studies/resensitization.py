"""The study of whether a task in which objects are replaced teaches a network to recover (Lange 2023, chapter 4)."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.stimuli import LabelledImages, ReplacementTask, scenes
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING_MODELS, MODELS, Networks, Tables, about_model
from divnorm.studies.object_study import (
    LAYERS,
    NetworkSet,
    ObjectOptions,
    ObjectStudy,
    draw_task,
    training_figure,
    training_table,
)
from divnorm.studies.recipes import DISTURBANCES, PROBE_IMAGES
from divnorm.studies.scores import accuracy_by, mean_where, score_frames
from divnorm.temporal import Sequential

NEW_TASK = "replacement"
ORIGINAL_TASK = "novel-object"
RECOVERY_GAPS = (0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96)
RECOVERY_IMAGES = 32
AFTEREFFECT_GAPS = (0, 2, 6, 16)
AFTEREFFECT_IMAGES = 500
ADAPTER_FRAMES = 10
CONTRAST = 0.7
_TWINS = "Dashed lines and pale bars are the networks from the original task."
_ADAPTER_PLACES = {"same": scenes.TOP_LEFT, "other": scenes.BOTTOM_RIGHT}


class Resensitization(ObjectStudy):
    """The study that asks whether networks recover from adaptation sooner if their task reuses the objects' places.

    It compares networks trained on that replacement task with twins trained on the novel-object task.
    """

    recipe_name = "resensitization"
    budget_source = "the default"

    def __init__(self, options: ObjectOptions) -> None:
        super().__init__(options)
        # Recovery times drift with training, so the twins must have had the same number of steps.
        twin_recipe = replace(self.recipe, task=ORIGINAL_TASK)
        self.twins = self.add_networks(NetworkSet("resensitization-original", twin_recipe, ADAPTING_MODELS))

    def measure(self) -> list[Findings]:
        """Test accuracy, recovery and aftereffects in the networks from both tasks, and return the report's section."""
        tables = _measure({NEW_TASK: self.networks, ORIGINAL_TASK: self.twins}, self.data.test, self.seed)
        tables["training"] = training_table(self.networks)
        findings = Findings(
            title="Resensitization",
            summary="In the novel-object task a place is never used twice, so nothing rewards recovering from "
            "adaptation. Here objects leave, and others take their place. The tests compare networks trained on the "
            "two tasks, and look for the aftereffect that adaptation leaves behind. Lange (2023) proposes such a task "
            "in chapter 4.",
            method={
                **self.method(),
                "Twins": f"The networks from the original task were trained on {self.describe_budget(self.twins)}.",
                "Task": "A sequence has 40 frames and 10 objects. There is no noise in training.",
            },
            figures=self._figures(tables),
            tables=tables,
            claims=[claim for model in ADAPTING_MODELS for claim in about_model(model, _claims(tables, model))],
        )
        return [findings]

    def _figures(self, tables: Tables) -> list[CaptionedFigure]:
        """Return the study's figures, in the order of its report."""
        return [
            CaptionedFigure(
                "replacement-task",
                "The task and the network",
                "Every other frame of one sequence is shown. The answer is the class of the newest object.",
                draw_task(ReplacementTask(self.data.test), self.networks["additive"], self.data, self.seed),
            ),
            _accuracy_figure(tables),
            _recovery_figure(tables),
            training_figure(tables["training"]),
        ]


def _measure(by_task: Mapping[str, Networks], images: LabelledImages, seed: int) -> dict[str, pd.DataFrame]:
    """Test the networks from each training task, and return tables whose column `trained_on` names that task."""
    parts = defaultdict(list)
    for task, networks in by_task.items():
        for name, rows in _measure_networks(networks, images, seed, f"Trained on {task}"):
            parts[name].append(rows.assign(trained_on=task))
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def _measure_networks(
    networks: Networks, images: LabelledImages, seed: int, label: str
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Measure accuracy, recovery and the aftereffect, and yield each group of rows with the name of its table."""
    clean = score_frames(networks, ReplacementTask(images), seed, label)
    yield "accuracy", accuracy_by(clean.assign(condition="clean"), "condition")
    for condition, changes in DISTURBANCES.items():
        frames = score_frames(networks, ReplacementTask(images[:PROBE_IMAGES], **changes), seed, condition)
        yield "accuracy", accuracy_by(frames.assign(condition=condition), "condition")
    yield "by-idle", accuracy_by(clean, "idle")

    objects = scenes.still_frames(images[:RECOVERY_IMAGES], scenes.TOP_LEFT, CONTRAST)
    for name, network in networks.items():
        recovery = lab.repetition(network, objects, LAYERS[0], duration=ADAPTER_FRAMES, gaps=RECOVERY_GAPS)
        yield "recovery", recovery.curve.to_dataframe().reset_index().assign(model=name)
        yield "recovery-time", recovery.indices.loc["recovery_time"].reset_index().assign(model=name)
        yield "aftereffect", _measure_aftereffect(network, images, seed).assign(model=name)


def _measure_aftereffect(network: Sequential, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Return the bias away from an adapter's class and its 95% interval, for each gap and each place of the adapter.

    The test is an even blend of two images from classes A and B, and the adapter is a third image from one of them.
    The bias is how much more often the network prefers B to A after an adapter of A than after one of B, in points.
    """
    rng = np.random.default_rng(seed)
    labels = images.labels
    indices = np.arange(len(labels))
    a = indices[:AFTEREFFECT_IMAGES]
    b = np.array([rng.choice(indices[labels != labels[i]]) for i in a])
    adapter_a, adapter_b = (
        [rng.choice(indices[(labels == labels[i]) & (indices != i)]) for i in blended] for blended in (a, b)
    )

    def frames_of(pixels: np.ndarray, quadrant: int) -> Tensor:
        return scenes.still_frames(LabelledImages(pixels, labels[a]), quadrant, CONTRAST)

    test = frames_of((images.pixels[a] / 2 + images.pixels[b] / 2).round().astype(np.uint8), scenes.TOP_LEFT)
    adapters = [
        frames_of(images.pixels[adapter], quadrant)
        for quadrant, adapter in product(_ADAPTER_PLACES.values(), (adapter_a, adapter_b))
    ]
    # Each script lists the frames of one sequence, as indices into these stimuli.
    stimuli = torch.stack([*adapters, torch.full_like(test, scenes.BACKGROUND), test], 1)
    blank_index = len(adapters)
    scripts = [
        [adapter] * ADAPTER_FRAMES + [blank_index] * gap + [blank_index + 1]
        for gap, adapter in product(AFTEREFFECT_GAPS, range(len(adapters)))
    ]
    outputs = lab.present(network, stimuli, scripts, "output", None, last=True)
    logits = np.stack([output["output"].numpy() for output in outputs])
    prefers_b = (logits[:, a, labels[b]] > logits[:, a, labels[a]]).reshape(-1, 2, len(a))

    rows = []
    for (gap, place), (after_a, after_b) in zip(product(AFTEREFFECT_GAPS, _ADAPTER_PLACES), prefers_b, strict=True):
        shifts = 100 * (after_a.astype(float) - after_b.astype(float))
        bias = shifts.mean()
        margin = 1.96 * shifts.std(ddof=1) / len(shifts) ** 0.5
        rows.append({"gap": gap, "place": place, "bias": bias, "low": bias - margin, "high": bias + margin})
    return pd.DataFrame(rows)


def _claims(tables: Tables, model: str) -> Iterator[Claim]:
    """Yield the claims that a network trained on replaced objects recovers sooner, and shows an aftereffect."""
    clean = tables["accuracy"].query("condition == 'clean'")
    accuracy = mean_where(clean, model=model, trained_on=NEW_TASK)
    gain = accuracy - mean_where(clean, model="none", trained_on=NEW_TASK)
    yield Claim("gain", "beats the one without adaptation on the new task.", "Gain, points", gain, low=25)
    lead = accuracy - mean_where(clean, model=model, trained_on=ORIGINAL_TASK)
    yield Claim("pays", "beats its twin from the original task.", "Lead, points", lead, low=0)

    time = mean_where(tables["recovery-time"], "value", model=model, trained_on=NEW_TASK)
    twin_time = mean_where(tables["recovery-time"], "value", model=model, trained_on=ORIGINAL_TASK)
    quantity = "Recovery time over that from the original task"
    yield Claim(
        "recovers", "learns to recover sooner.", quantity, time / twin_time if twin_time else math.nan, high=0.9
    )

    bias = tables["aftereffect"].query("model == @model and trained_on == @NEW_TASK and gap == 2").set_index("place")
    statement = "is biased away from the class of an adapter that stood in the same place."
    yield Claim(
        "aftereffect", statement, "Bias away from it, lower end of the interval, points", bias.low["same"], low=1
    )
    statement = "shows a larger aftereffect in the adapter's place than in another."
    difference = bias.bias["same"] - bias.bias["other"]
    yield Claim("local", statement, "Less the bias from another place, points", difference, low=1)


def _plot_with_twins(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    """Plot `y` against `x` for each network, solid if it learned the replacement task and dashed if the original one.

    The original one is the novel-object task, in which no object ever leaves.
    """
    diagrams.plot_by_model(axes, table[table.trained_on == NEW_TASK], x, y, marker="o")
    diagrams.plot_by_model(axes, table[table.trained_on == ORIGINAL_TASK], x, y, linestyle="--", label=None)


def _accuracy_figure(tables: Tables) -> CaptionedFigure:
    """Draw accuracy in each condition, and by how long the newest object's place had been empty."""
    figure, (overall, by_idle) = plots.panels(1, 2, height=3.6)
    networks = dict(list(tables["accuracy"].groupby(["model", "trained_on"])))
    order = [key for key in product(MODELS, (NEW_TASK, ORIGINAL_TASK)) if key in networks]
    for series, (name, task) in enumerate(order):
        alpha = 1 if task == NEW_TASK else 0.4
        rows = networks[name, task]
        diagrams.plot_bars(overall, rows, "percent", series, len(order), color=MODELS[name].colour, alpha=alpha)
    diagrams.format_accuracy_axes(overall, "Overall", "")
    overall.set_xticks(range(len(rows)), rows.condition.str.capitalize())

    reused = tables["by-idle"].idle.between(0, ReplacementTask.longest_gap)
    _plot_with_twins(by_idle, tables["by-idle"][reused], "idle", "percent")
    diagrams.format_accuracy_axes(by_idle, "In a used place", "Frames for which the place was empty")
    plots.legend(figure, by_idle)
    caption = (
        f"{_TWINS} No network was trained with the noise (SD 0.05) or the drifting contrast (log SD 0.3) of the left "
        "panel. Both have a correlation of 0.9 between frames. The right panel scores the objects that come to a "
        "place that was used before."
    )
    return CaptionedFigure("replacement-accuracy", "Accuracy on the new task", caption, figure)


def _recovery_figure(tables: Tables) -> CaptionedFigure:
    """Draw the recovery of the response and the decay of the aftereffect, by the length of the blank."""
    figure, (recovery, same, other) = plots.panels(1, 3, height=3.6)
    _plot_with_twins(recovery, tables["recovery"], "gap", "value")
    recovery.set(title="Recovery", xlabel="Blank frames", ylabel="Repeated over rested response")
    aftereffect = tables["aftereffect"]
    for axes, place, title in (same, "same", "Adapter in the same place"), (other, "other", "Adapter in another place"):
        _plot_with_twins(axes, aftereffect[aftereffect.place == place], "gap", "bias")
        axes.set(title=title, xlabel="Blank frames", ylabel="Bias (points)")
    other.sharey(same)
    same.autoscale()
    plots.legend(figure, recovery)
    caption = (
        f"{_TWINS} The left panel shows the first layer's response to an object that it saw earlier, for "
        f"{ADAPTER_FRAMES} frames. In the other two, an object of one class is followed by a blend of other images "
        "from that class and from a second class. The bias is how much more often the network then prefers the second "
        "class, so a positive bias means repulsion."
    )
    return CaptionedFigure("replacement-recovery", "Recovery and the aftereffect", caption, figure)
