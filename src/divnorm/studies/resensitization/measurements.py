"""The study's tests, each giving a tidy table."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from divnorm import lab
from divnorm.stimuli import LabelledImages, ReplacementTask, scenes
from divnorm.studies.object_networks import LAYERS, PROBE_IMAGES, Networks
from divnorm.studies.object_scores import accuracy_by, answers
from divnorm.temporal import Sequential

NEW, ORIGINAL = "replacement", "novel-object"
CONDITIONS: dict[str, Any] = {"noise": {"noise": 0.05}, "contrast drift": {"contrast_drift": 0.3}}
RECOVERY_GAPS = (0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96)
AFTEREFFECT_GAPS = (0, 2, 6, 16)
ADAPTER_FRAMES, CONTRAST = 10, 0.7
_RECOVERY_IMAGES, _AFTEREFFECT_IMAGES = 32, 500


def tables(networks: Mapping[str, Networks], images: LabelledImages, seed: int) -> dict[str, pd.DataFrame]:
    found: dict[str, list[pd.DataFrame]] = {
        x: [] for x in ("accuracy", "by-idle", "recovery", "recovery-time", "aftereffect")
    }
    for trained_on, own in networks.items():
        clean = answers(own, ReplacementTask(images), seed, f"Trained on {trained_on}")
        others = [
            answers(own, ReplacementTask(images[:PROBE_IMAGES], **x), seed, name).assign(condition=name)
            for name, x in CONDITIONS.items()
        ]
        parts = {
            "accuracy": [accuracy_by(x, "condition") for x in (clean.assign(condition="clean"), *others)],
            "by-idle": [accuracy_by(clean, "idle")],
        }
        for name, network in own.items():
            recovery = recovery_of(network, images)
            measured = {
                "recovery": recovery.curve.to_dataframe().reset_index(),
                "recovery-time": recovery.indices.loc["recovery_time"].reset_index(),
                "aftereffect": pd.DataFrame(aftereffect(network, images, seed)),
            }
            for table, rows in measured.items():
                parts.setdefault(table, []).append(rows.assign(model=name))
        for table, pieces in parts.items():
            found[table] += [rows.assign(trained_on=trained_on) for rows in pieces]
    return {name: pd.concat(own, ignore_index=True) for name, own in found.items()}


def recovery_of(network: Sequential, images: LabelledImages) -> lab.Measurement:
    frames = scenes.still(images[:_RECOVERY_IMAGES], scenes.TOP_LEFT, CONTRAST)
    return lab.repetition(network, frames, LAYERS[0], duration=ADAPTER_FRAMES, gaps=RECOVERY_GAPS)


def aftereffect(network: Sequential, images: LabelledImages, seed: int) -> Iterator[dict[str, float | str]]:
    """The test is an even blend of two images from classes A and B, and the adapter is a third image from one of them.

    The bias is how much more often the network prefers B to A after an adapter of A than after one of B, in points.
    """
    rng, labels = np.random.default_rng(seed), images.labels
    first = np.arange(min(len(images), _AFTEREFFECT_IMAGES))
    second = np.array([rng.choice(np.flatnonzero(labels != labels[x])) for x in first])
    others = [
        [rng.choice(np.flatnonzero((labels == labels[x]) & (np.arange(len(labels)) != x))) for x in own]
        for own in (first, second)
    ]
    blends = ((images.pixels[first] / 2 + images.pixels[second] / 2).round()).astype(np.uint8)

    def still(pixels: np.ndarray, quadrant: int) -> Tensor:
        return scenes.still(LabelledImages(pixels, labels[first]), quadrant, CONTRAST)

    places = {"same": scenes.TOP_LEFT, "other": scenes.BOTTOM_RIGHT}
    test = still(blends, scenes.TOP_LEFT)
    adapters = [still(images.pixels[own], quadrant) for quadrant in places.values() for own in others]
    shown = torch.stack([*adapters, torch.full_like(test, scenes.BACKGROUND), test], 1)
    blank, probe = len(adapters), len(adapters) + 1
    scripts = [[x] * ADAPTER_FRAMES + [blank] * gap + [probe] for gap in AFTEREFFECT_GAPS for x in range(len(adapters))]
    logits = np.stack([x["output"].numpy() for x in lab.present(network, shown, scripts, "output", None, last=True)])
    prefers_second = (logits[:, first, labels[second]] > logits[:, first, labels[first]]).reshape(-1, 2, len(first))
    for (gap, place), (after_first, after_second) in zip(
        product(AFTEREFFECT_GAPS, places), prefers_second, strict=True
    ):
        shifts = 100.0 * after_first - 100.0 * after_second
        bias, margin = shifts.mean(), 1.96 * shifts.std(ddof=1) / len(shifts) ** 0.5
        yield {"gap": gap, "place": place, "bias": bias, "low": bias - margin, "high": bias + margin}
