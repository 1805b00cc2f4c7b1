"""The measurements of the study of novel objects: accuracy on the task and its probes, and the networks' activity."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product

import numpy as np
import pandas as pd
from torch import Tensor

from divnorm import lab
from divnorm.report.progress import track_items
from divnorm.stimuli import (
    LabelledImages,
    NovelObjectTask,
    OneObjectProbe,
    TwoObjectProbe,
    batches,
    quadrant_mask,
    scenes,
)
from divnorm.studies.models import ADAPTING_MODELS, Networks
from divnorm.studies.object_study import ACTIVITY_IMAGES, LAYERS
from divnorm.studies.recipes import CONTRASTS, ONSETS, PROBE_IMAGES
from divnorm.studies.scores import accuracy_by, score_frames
from divnorm.temporal import Sequential

FAINT = CONTRASTS[0]
FULL = CONTRASTS[-1]
FIRST_LAYER = LAYERS[0]
STANDARD_ONSET = 5
"""The second object appears at this frame in the tests that do not vary its onset."""


def measure_all(networks: Networks, images: LabelledImages, seed: int) -> dict[str, pd.DataFrame]:
    """Run every test of the study of novel objects on some networks, and return the tables by name.

    All networks are scored for accuracy, and the adapting ones also have their activity recorded.
    """
    adapting = {name: networks[name] for name in ADAPTING_MODELS}
    probe_images = images[:PROBE_IMAGES]
    task = score_frames(networks, NovelObjectTask(images), seed, "The task")
    alone = score_frames(networks, OneObjectProbe(probe_images), seed, "One object")
    by_onset = pd.concat(
        score_frames(networks, TwoObjectProbe(probe_images, onset=t), seed, f"Onset {t}").assign(onset=t)
        for t in ONSETS
    )
    by_contrast = pd.concat(
        score_frames(adapting, OneObjectProbe(probe_images, contrast=c), seed, f"Contrast {c}").assign(contrast=c)
        for c in CONTRASTS
    )
    tables = {
        "by-frame": accuracy_by(task, "frame"),
        "by-objects": accuracy_by(task, "objects"),
        "one-object": accuracy_by(alone, "frame"),
        "two-objects": accuracy_by(by_onset, "onset", "frame"),
        "by-contrast": accuracy_by(by_contrast, "contrast", "frame"),
    }
    recordings = {
        "activity": _record_activity,
        "fading-maps": _record_fading,
        "fields": _record_fields,
        "swap": _record_swap,
        "feature-maps": _record_feature_maps,
    }
    for table, record in track_items(recordings, "Recording"):
        by_model = {name: pd.concat(record(network, images, seed)) for name, network in adapting.items()}
        tables[table] = pd.concat(by_model, names=["model"]).reset_index("model").reset_index(drop=True)
    return tables


def _record_activity(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Yield the first layer's mean for one object at each contrast, relative to the first frame at full contrast."""
    courses = {}
    for contrast in CONTRASTS:
        probe = OneObjectProbe(images[:ACTIVITY_IMAGES], contrast=contrast)
        courses[contrast] = lab.record(network, probe, FIRST_LAYER, reduce="mean", seed=seed)[FIRST_LAYER].mean("batch")
    for contrast, course in courses.items():
        yield pd.DataFrame({"contrast": contrast, "frame": course.time, "activity": course / courses[FULL][0].item()})


def _record_fading(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Yield the mean of each first-layer feature map at the first and the last frame of a lone object."""
    probe = OneObjectProbe(images[:ACTIVITY_IMAGES], contrast=FULL)
    maps = lab.record(network, probe, FIRST_LAYER, reduce="channels", seed=seed)[FIRST_LAYER].mean("batch").values
    yield pd.DataFrame({"map": range(maps.shape[1]), "first_frame": maps[0], "last_frame": maps[-1]})


def _record_fields(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Yield the mean activity in each object's receptive field, for each onset and contrast of the second object.

    The first object has full contrast, and activity is relative to its field's at frame 0.
    """
    regions = _object_regions(images)
    for onset, contrast in [*product(ONSETS, [FULL]), *product([STANDARD_ONSET], CONTRASTS[:-1])]:
        probe = TwoObjectProbe(images[:ACTIVITY_IMAGES], onset=onset, contrasts=(FULL, contrast))
        means = lab.record(network, probe, FIRST_LAYER, regions=regions, seed=seed)[FIRST_LAYER].mean("batch")
        table = (means / means.values[0, 0]).to_dataframe("activity").reset_index()
        yield table.rename(columns={"time": "frame", "region": "object"}).assign(onset=onset, contrast=contrast)


def _record_swap(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Yield how often a network names the old and the new of two objects, by frame, with and without a swap.

    The swap exchanges the magnitudes of the first layer's responses to the two. Only objects of different classes
    count. Both have full contrast, so their magnitudes differ by adaptation alone.
    """
    for onset, swapped in product(ONSETS, (False, True)):
        probe = TwoObjectProbe(images[:PROBE_IMAGES], onset=onset, contrasts=(FULL, FULL))
        frames, targets = next(batches(probe, len(probe.images), seed))
        labels = targets.numpy()
        classes_differ = labels[:, 0] != labels[:, -1]
        with swap_magnitudes(network, probe) if swapped else nullcontext():
            answers = lab.record(network, frames, "output")["output"].values.argmax(-1)
        for name, label in ("first", labels[:, :1]), ("second", labels[:, -1:]):
            percent = 100 * (answers == label)[classes_differ].mean(0)
            levels = {"onset": onset, "swapped": swapped, "object": name}
            yield pd.DataFrame({**levels, "frame": range(probe.time), "percent": percent})


def _record_feature_maps(network: Sequential, images: LabelledImages, seed: int) -> Iterator[pd.DataFrame]:
    """Yield each feature map's mean for each class at the first frame, at the lowest and at the highest contrast."""
    shown = images[:PROBE_IMAGES]
    for contrast in FAINT, FULL:
        probe = OneObjectProbe(shown, 1, contrast=contrast)
        for depth, activity in enumerate(lab.record(network, probe, LAYERS, reduce="channels", seed=seed).values()):
            means = pd.DataFrame(activity.values[:, 0]).groupby(shown.labels).mean()
            table = means.rename_axis(index="label", columns="map").stack().rename("activity").reset_index()
            yield table.assign(contrast=contrast, layer=depth)


def _object_regions(images: LabelledImages) -> dict[str, Tensor]:
    """Return masks of the quadrants in which a two-object probe shows its first and its second object."""
    shape = [2 * extent for extent in images.pixels.shape[2:]]
    return {"first": quadrant_mask(scenes.TOP_LEFT, shape), "second": quadrant_mask(scenes.BOTTOM_RIGHT, shape)}


def object_fields(network: Sequential, probe: TwoObjectProbe) -> dict[str, Tensor]:
    """Return masks of the first-layer units that are centred on the `first` and on the `second` object."""
    frames = next(batches(probe, 1)).frames
    return lab.receptive_fields(network, frames, _object_regions(probe.images), FIRST_LAYER)[FIRST_LAYER]


def swap_magnitudes(network: Sequential, probe: TwoObjectProbe) -> AbstractContextManager[None]:
    """Return a context in which the first layer's responses to the two objects of `probe` exchange their magnitudes.

    The swap starts at the frame in which the second object appears.
    """
    fields = object_fields(network, probe)
    return lab.swap(network, FIRST_LAYER, fields["first"], fields["second"], start=probe.onset)


def class_profiles(feature_maps: pd.DataFrame, model: str, layer: int) -> list[np.ndarray]:
    """Return how far each class drives each map beyond the average class, as `[classes, maps]` for each contrast."""
    by_contrast = feature_maps[(feature_maps.model == model) & (feature_maps.layer == layer)].groupby("contrast")
    tables = (rows.pivot(index="label", columns="map", values="activity").to_numpy() for _, rows in by_contrast)
    return [means - means.mean(0) for means in tables]


def profile_correlations(feature_maps: pd.DataFrame, model: str) -> list[float]:
    """Return, for each layer, how far a class drives the same feature maps at low and at high contrast.

    That is the correlation over maps between the two contrasts' `class_profiles`, averaged over classes.
    """
    correlations = []
    for layer in range(len(LAYERS)):
        faint, full = map(pd.DataFrame, class_profiles(feature_maps, model, layer))
        with np.errstate(all="ignore"):  # A dead layer has no correlation.
            correlations.append(float(faint.corrwith(full, axis=1).mean()))
    return correlations
