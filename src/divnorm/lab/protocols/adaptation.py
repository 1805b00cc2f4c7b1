"""The classic experiments on adaptation, for any model that takes [batch, time, ...].

`images` is [n, ...], in floating point and ready for the model, and each gives one trial. `layers` is as for `record`.
`blank` is a number, a colour or a frame: by default mid-grey (0.5) among pictures, and 0 among vectors. The model first
sees the blank until it is steady, or for the time `settling`. A response is the mean of a layer's units less that in
the blank alone, where units that the image suppresses count with the opposite sign. Times are in frames, or in
milliseconds if `frame_ms` is given. A layer that answers some frames late is read that much later, and its responses
carry that `lag`. An index that the responses do not determine is NaN.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm.lab.presentation import Script
from divnorm.lab.protocols.courses import recovery_time
from divnorm.lab.protocols.experiment import Blank, Experiment, blank_like, checked_images
from divnorm.lab.protocols.measurement import Measurement, contrast_index, each, ratio
from divnorm.lab.protocols.timing import Clock
from divnorm.lab.recorder import Model, Names

_BLANK, _IMAGE, _OTHER = range(3)
_TAILS = (4, 16, 64, 256, 1024)
_UNFINISHED = 0.01  # of a total response: what another tail may still add


def duration(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    durations: Sequence[float] | None = None,
    tail: float | None = None,
    blank: Blank = None,
    settling: float | None = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image for each of several `durations` (1 to 32 frames), and then blanks for a `tail`.

    By default the tail lasts until the response has ended, from 4 to 1,024 frames. Responses are by duration and
    time. Duration 0 is the blank alone. The indices:
    `summation_exponent` is the slope of the total response against duration, both in logarithms: 1 if they are
    proportional. `sustained_ratio` is the longest image's last response over its peak, which is at `time_to_peak`.
    That time is NaN if the response is still rising.
    """
    clock = Clock(frame_ms)
    lengths = clock.series("durations", durations, (1, 2, 4, 8, 16, 32))
    tails = _TAILS if tail is None else [clock.frames("tail", tail, 0, 0)]
    experiment = Experiment.prepare(model, _trials(images, blank), layers, lengths[-1], clock.settling(settling))

    def totals(x: xr.DataArray) -> xr.DataArray:
        """After the image, only what exceeds the blank's response counts."""
        parts = x.where(x.time < x.duration, x.clip(min=0).fillna(0))
        return parts.sum("time", skipna=False).isel(duration=slice(1, None))

    for after in tails:
        total = lengths[-1] + after
        shown = _shown(experiment, [[_IMAGE] * length + [_BLANK] * after for length in lengths], "duration")
        responses = xr.concat([xr.zeros_like(shown.isel(duration=[0])), shown], "duration").assign_coords(
            duration=clock.axis("duration", [0, *lengths]), time=clock.axis("time", range(total))
        )
        mean = responses.mean("trial", skipna=False)
        ends = mean.isel(duration=slice(1, None), time=xr.Variable("duration", np.add(lengths, after - 1)), drop=True)
        lingers = (after * ends > _UNFINISHED * abs(totals(mean))).any("duration") & (tail is None)
        is_endless = responses.unsteady & (
            experiment.settled.start.seed is None
        )  # noise cancels, but a rhythm does not
        if not (lingers & ~is_endless).any():
            break

    def held(x: xr.DataArray) -> xr.DataArray:
        return x.isel(duration=-1, time=slice(lengths[-1]), drop=True)

    def over_peak(x: xr.DataArray) -> xr.DataArray:
        return ratio(held(x), held(x).max("time", skipna=False)).rename("response over its peak")

    def exponent(x: xr.DataArray) -> xr.DataArray:
        sums = totals(x).where(~lingers)
        centred = np.log(sums.duration) - np.log(sums.duration).mean()
        return (centred * np.log(sums.where(sums > 0))).sum("duration", skipna=False) / (centred**2).sum()

    definitions = {
        "summation_exponent": exponent,
        "sustained_ratio": lambda x: over_peak(x).isel(time=-1, drop=True),
        "time_to_peak": lambda x: each(_time_to_peak, over_peak(x), "time"),
    }
    return Measurement("Stimulus duration", responses, over_peak, definitions, neutral=1, times=["time_to_peak"])


def _time_to_peak(times: np.ndarray, over_peak: np.ndarray) -> float:
    (peaks,) = np.nonzero(over_peak[:-1] >= 1 - 1e-5)
    return float(times[peaks[0]]) if len(peaks) else math.nan


def repetition(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    duration: float | None = None,
    gaps: Sequence[float] | None = None,
    subtract_first: bool = False,
    blank: Blank = None,
    settling: float | None = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image twice, for `duration` (8 frames) each, with `gaps` (1 to 64 frames) between.

    Responses are to the second showing: when `repeated`, and when `rested` by blanks alone. `suppression` is 1 less
    their ratio at the shortest gap. `recovery_time` is the time in which the effect falls from its largest to 1/e of
    that. For an exponential recovery it is the time constant, at any gaps. For another it is infinite if no gap is
    long enough.

    `subtract_first` takes away what the first showing alone leaves at that time, as is usual for slow signals. In a
    deep network, that would count its afterimage as suppression.
    """
    clock = Clock(frame_ms)
    length, pauses = clock.frames("duration", duration, 8), clock.series("gaps", gaps, (1, 2, 4, 8, 16, 32, 64), 0)
    experiment = Experiment.prepare(model, _trials(images, blank), layers, length, clock.settling(settling))
    cases = [(_IMAGE, _IMAGE), (_BLANK, _IMAGE), *([(_IMAGE, _BLANK)] if subtract_first else [])]
    scripts = [[first] * length + [_BLANK] * gap + [second] * length for (first, second), gap in product(cases, pauses)]
    shown = _shown(experiment, scripts, "gap", last=length)
    both, second, *first = (shown.isel(gap=slice(x, x + len(pauses))) for x in range(0, len(scripts), len(pauses)))
    conditions = {"repeated": both - first[0] if first else both, "rested": second}
    responses = _by_condition(conditions).mean("time", skipna=False).assign_coords(gap=clock.axis("gap", pauses))

    def curve(x: xr.DataArray) -> xr.DataArray:
        return ratio(_of(x, "repeated"), _of(x, "rested")).rename("repeated over rested response")

    definitions = {
        "suppression": lambda x: 1 - curve(x).isel(gap=0, drop=True),
        "recovery_time": lambda x: each(recovery_time, curve(x), "gap"),
    }
    return Measurement("Repetition and recovery", responses, curve, definitions, neutral=1, times=["recovery_time"])


def alternation(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    duration: float | None = None,
    gap: float | None = None,
    blank: Blank = None,
    settling: float | None = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image for `duration` (8 frames), a `gap` (4 frames) after itself or after the next of the `images`.

    Responses are by time in the second showing, when `repeated` and when `alternated`.
    `repetition_index` is (alternated - repeated) / (alternated + repeated).
    """
    clock = Clock(frame_ms)
    length, pause = clock.frames("duration", duration, 8), clock.frames("gap", gap, 4, 0)
    scripts = [[first] * length + [_BLANK] * pause + [_IMAGE] * length for first in (_IMAGE, _OTHER)]
    experiment = Experiment.prepare(model, _trials(images, blank, 2), layers, length, clock.settling(settling))
    shown = _shown(experiment, scripts, "condition", last=length)
    responses = shown.assign_coords(condition=["repeated", "alternated"], time=clock.axis("time", range(length)))

    def index(x: xr.DataArray) -> xr.DataArray:
        return contrast_index(*(_of(x, name).mean("time", skipna=False) for name in ("alternated", "repeated")))

    return Measurement(
        "Repetition against alternation",
        responses,
        lambda x: ratio(_of(x, "repeated"), _of(x, "alternated")).rename("repeated over alternated response"),
        {"repetition_index": index},
        neutral=1,
    )


def oddball(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    rarity: int | None = None,
    deviants: int = 4,
    duration: float | None = None,
    gap: float | None = None,
    blank: Blank = None,
    settling: float | None = None,
    frame_ms: float | None = None,
    seed: int = 0,
) -> Measurement:
    """An image as a rare `deviant` among another, as the common `standard`, and as a `control` among equally rare ones.

    One showing in `rarity` (8, or as many as there are images) is the deviant. Each lasts `duration` (2 frames), with a
    `gap` (1 frame) after it. After a first block of `rarity` showings, `deviants` more blocks are measured, with the
    image at the same moments in all three runs. With d, s and c its responses, `ssa_index` is (d - s) / (d + s),
    `repetition_suppression` is (c - s) / (c + s), and `deviance_detection` is (d - c) / (d + c).
    """
    clock, rng = Clock(frame_ms), np.random.default_rng(seed)
    length, pause = clock.frames("duration", duration, 2), clock.frames("gap", gap, 1, 0)
    rarity = max(min(len(images), 8), 3) if rarity is None else rarity
    if rarity < 3 or deviants < 1 or rarity % 1 or deviants % 1:
        raise ValueError(f"rarity and deviants must be whole numbers from 3 and from 1, not {rarity} and {deviants}.")
    rarity, deviants = int(rarity), int(deviants)
    blocks = np.arange(deviants + 1)
    places = rng.integers(2, rarity, size=len(blocks))  # so that two standards come before each
    among_equals = np.concatenate([np.insert(_OTHER + rng.permutation(rarity - 1), at, _IMAGE) for at in places])
    moments = blocks * rarity + places
    as_deviant, as_standard = np.full_like(among_equals, _OTHER), np.full_like(among_equals, _IMAGE)
    as_deviant[moments], as_standard[blocks * rarity] = _IMAGE, _OTHER

    runs = {"standard": as_standard, "control": among_equals, "deviant": as_deviant}
    scripts = [[int(x) for image in run for x in [image] * length + [_BLANK] * pause] for run in runs.values()]
    experiment = Experiment.prepare(model, _trials(images, blank, rarity), layers, length, clock.settling(settling))
    shown = _shown(experiment, scripts, "condition")
    frames = (moments[1:, None] * (length + pause) + np.arange(length)).ravel()
    responses = shown.isel(time=frames).mean("time", skipna=False).assign_coords(condition=list(runs))
    return Measurement(
        "Oddball",
        responses,
        lambda x: ratio(x, _of(x, "control")).rename("response over the control's"),
        {
            "ssa_index": lambda x: contrast_index(_of(x, "deviant"), _of(x, "standard")),
            "repetition_suppression": lambda x: contrast_index(_of(x, "control"), _of(x, "standard")),
            "deviance_detection": lambda x: contrast_index(_of(x, "deviant"), _of(x, "control")),
        },
        neutral=1,
    )


def _trials(images: Tensor, blank: Blank, needed: int = 1) -> Tensor:
    """For each image: the blank, the image, and those that follow it."""
    images = checked_images(images)
    blanks = blank_like(images, blank)
    if len(images) < needed:
        raise ValueError(f"This protocol needs at least {needed} different images, and got {len(images)}.")
    return torch.stack([blanks, *(images.roll(-shift, 0) for shift in range(needed))], 1)


def _shown(experiment: Experiment, scripts: Sequence[Script], axis: str, last: int = 0) -> xr.DataArray:
    """By (layer, trial, script, time), in each script's `last` frames or in all. NaN follows a script's end."""
    shown, trials = experiment.responses(scripts), len(experiment.images)
    values = np.full((len(shown[0]), trials, len(scripts), last or max(map(len, scripts))), np.nan)
    for number, recording in enumerate(shown):
        courses = torch.stack(list(recording.values()))[..., -last:]
        values[:, :, number, : courses.shape[-1]] = courses.numpy()
    labels = {**experiment.layer_labels, "trial": np.arange(trials)}
    return xr.DataArray(values, labels, ["layer", "trial", axis, "time"], "response")


def _by_condition(conditions: dict[str, xr.DataArray]) -> xr.DataArray:
    joined = xr.concat(list(conditions.values()), "condition").assign_coords(condition=list(conditions))
    return joined.transpose("layer", "trial", ...)


def _of(responses: xr.DataArray, condition: str) -> xr.DataArray:
    return responses.sel(condition=condition, drop=True)
