"""The study's tests, each giving a tidy table."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product

import numpy as np
import pandas as pd
from torch import Tensor

from divnorm import lab
from divnorm.report.progress import tracked
from divnorm.stimuli import (
    LabelledImages,
    NovelObjectTask,
    OneObjectProbe,
    TwoObjectProbe,
    batches,
    quadrant_mask,
    scenes,
)
from divnorm.studies.models import ADAPTING
from divnorm.studies.object_networks import ACTIVITY_IMAGES, LAYERS, PROBE_IMAGES, Networks
from divnorm.studies.object_scores import accuracy_by, answers
from divnorm.temporal import Sequential

ONSETS = (2, 5, 15)
CONTRASTS = (0.2, 0.4, 0.6, 0.8, 1.0)
LATE_ONSET = 5
"""That of the second object when its contrast varies."""
FIRST = LAYERS[0]


def regions(images: LabelledImages) -> dict[str, Tensor]:
    shape = [2 * extent for extent in images.pixels.shape[2:]]
    return {"first": quadrant_mask(scenes.TOP_LEFT, shape), "second": quadrant_mask(scenes.BOTTOM_RIGHT, shape)}


def tables(networks: Networks, images: LabelledImages, seed: int) -> dict[str, pd.DataFrame]:
    adapting, probes = {name: networks[name] for name in ADAPTING}, images[:PROBE_IMAGES]
    task = answers(networks, NovelObjectTask(images), seed, "The task")
    alone = answers(networks, OneObjectProbe(probes), seed, "One object")
    pairs = [answers(networks, TwoObjectProbe(probes, onset=x), seed, f"Onset {x}").assign(onset=x) for x in ONSETS]
    faint = [
        answers(adapting, OneObjectProbe(probes, contrast=x), seed, f"Contrast {x}").assign(contrast=x)
        for x in CONTRASTS
    ]
    found = {
        "by-frame": accuracy_by(task, "frame"),
        "by-objects": accuracy_by(task, "objects"),
        "one-object": accuracy_by(alone, "frame"),
        "two-objects": accuracy_by(pd.concat(pairs), "onset", "frame"),
        "by-contrast": accuracy_by(pd.concat(faint), "contrast", "frame"),
    }
    tests = {
        "activity": _activity,
        "fading-maps": _fading,
        "fields": _fields,
        "swap": _swap,
        "feature-maps": _feature_maps,
    }
    for table, test in tracked(tests, "Recording"):
        own = {name: pd.concat(test(network, images, seed)) for name, network in adapting.items()}
        found[table] = pd.concat(own, names=["model"]).reset_index("model").reset_index(drop=True)
    return found


def _activity(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """The first layer's mean for one object, over that of the first frame at full contrast."""
    probes = {c: OneObjectProbe(images[:ACTIVITY_IMAGES], contrast=c) for c in CONTRASTS}
    means = {
        c: lab.record(network, probe, FIRST, reduce="mean", seed=seed)[FIRST].mean("batch")
        for c, probe in probes.items()
    }
    for contrast, course in means.items():
        yield pd.DataFrame({"contrast": contrast, "frame": course.time, "activity": course / means[1.0][0].item()})


def _fading(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    probe = OneObjectProbe(images[:ACTIVITY_IMAGES], contrast=1.0)
    maps = lab.record(network, probe, FIRST, reduce="channels", seed=seed)[FIRST].mean("batch").values
    yield pd.DataFrame({"map": range(maps.shape[1]), "first_frame": maps[0], "last_frame": maps[-1]})


def _fields(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Means in each object's receptive field, over the first object's at frame 0. That one has full contrast."""
    for onset, contrast in [*product(ONSETS, [1.0]), *product([LATE_ONSET], CONTRASTS[:-1])]:
        probe = TwoObjectProbe(images[:ACTIVITY_IMAGES], onset=onset, contrasts=(1.0, contrast))
        means = lab.record(network, probe, FIRST, regions=regions(images), seed=seed)[FIRST].mean("batch")
        table = (means / means.values[0, 0]).to_dataframe("activity").reset_index()
        yield table.rename(columns={"time": "frame", "region": "object"}).assign(onset=onset, contrast=contrast)


def _swap(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """How often the answer is each object's class, from the second one's onset, for objects of different classes.

    Both have full contrast, so that their magnitudes differ by adaptation alone.
    """
    for onset, swapped in product(ONSETS, (False, True)):
        probe = TwoObjectProbe(images[:PROBE_IMAGES], onset=onset, contrasts=(1.0, 1.0))
        frames, targets = next(batches(probe, len(probe.images), seed))
        labels = targets.numpy()
        differ = labels[:, 0] != labels[:, -1]
        with swap_fields(network, probe) if swapped else nullcontext():
            given = lab.record(network, frames, "output")["output"].values.argmax(-1)
        for name, label in ("first", labels[:, :1]), ("second", labels[:, -1:]):
            named = 100 * (given == label)[differ].mean(0)
            levels = {"onset": onset, "swapped": swapped, "object": name}
            yield pd.DataFrame({**levels, "frame": range(probe.time), "percent": named})


def swap_fields(network: Sequential, probe: TwoObjectProbe) -> AbstractContextManager[None]:
    fields = lab.receptive_fields(network, next(batches(probe, 1)).frames, regions(probe.images), FIRST)[FIRST]
    return lab.swap(network, FIRST, fields["first"], fields["second"], start=probe.onset)


def _feature_maps(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Each map's mean for each class at the first frame, at the lowest contrast and at the highest."""
    shown = images[:PROBE_IMAGES]
    for contrast in CONTRASTS[0], CONTRASTS[-1]:
        recorded = lab.record(
            network, OneObjectProbe(shown, 1, contrast=contrast), LAYERS, reduce="channels", seed=seed
        )
        for depth, activity in enumerate(recorded.values()):
            means = pd.DataFrame(activity.values[:, 0]).groupby(shown.labels).mean()
            table = means.rename_axis(index="label", columns="map").stack().rename("activity").reset_index()
            yield table.assign(contrast=contrast, layer=depth)


def class_profiles(feature_maps: pd.DataFrame, model: str, layer: int) -> list[np.ndarray]:
    """At low and at high contrast, [classes, maps]: how far each class drives each map beyond the average class."""
    own = feature_maps[(feature_maps.model == model) & (feature_maps.layer == layer)]
    means = (
        rows.pivot(index="label", columns="map", values="activity").to_numpy() for _, rows in own.groupby("contrast")
    )
    return [x - x.mean(0) for x in means]


def profile_correlation(feature_maps: pd.DataFrame, model: str, layer: int) -> float:
    """That of a class's profiles at the two contrasts, as a mean over classes."""
    low, high = (pd.DataFrame(x) for x in class_profiles(feature_maps, model, layer))
    with np.errstate(all="ignore"):  # a dead layer has none
        return float(low.corrwith(high, axis=1).mean())
