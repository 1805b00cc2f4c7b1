"""The classic experiments on adaptation, for any model that takes [batch, time, ...].

`images` is [n, ...], ready for the model, and each gives one trial. A response is the mean magnitude of a layer's
units. `layers` is as for `record`. `blank` is a number, a colour or a frame: by default mid-grey (0.5) among
pictures, and 0 among vectors. Times are in frames, or in milliseconds if `frame_ms` is given. A layer that answers
some frames late is read that much later, and its responses carry that `lag`.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm.lab.courses import recovery_time
from divnorm.lab.fields import broadcasts_to
from divnorm.lab.measurement import Measurement, contrast_index, each
from divnorm.lab.presentation import Script, lags, present_aligned
from divnorm.lab.recorder import Model, Names
from divnorm.lab.timing import Clock

Blank = Tensor | float | None
_BLANK, _IMAGE, _OTHER = range(3)


def duration(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    durations: Sequence[float] | None = None,
    tail: float | None = None,
    blank: Blank = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image for each of several `durations` (1 to 32 frames), and then blanks for at least `tail` (4 frames).

    Responses are by duration and time. Duration 0 is the blank alone. The indices:
    `summation_exponent` is the slope of the total response against duration, both in logarithms: 1 if they are
    proportional. `sustained_ratio` is the longest image's last response over its peak, which is at `time_to_peak`.
    """
    clock = Clock(frame_ms)
    lengths, after = clock.series("durations", durations, (1, 2, 4, 8, 16, 32)), clock.frames("tail", tail, 4, 0)
    total = lengths[-1] + after
    scripts = [[_IMAGE] * length + [_BLANK] * after for length in lengths]
    shown = _shown(model, _trials(images, blank), [[_BLANK] * total, *scripts], layers, "duration")
    responses = shown.assign_coords(
        duration=clock.axis("duration", [0, *lengths]), time=clock.axis("time", range(total))
    )

    def held(x: xr.DataArray) -> xr.DataArray:
        return x.isel(duration=-1, time=slice(lengths[-1]), drop=True)

    def exponent(x: xr.DataArray) -> xr.DataArray:
        # After the image, only what exceeds the blank's own response counts.
        lingering = (x - x.isel(duration=0, drop=True)).clip(min=0).fillna(0)
        totals = x.where(x.time < x.duration, lingering).sum("time", skipna=False).isel(duration=slice(1, None))
        centred = np.log(totals.duration) - np.log(totals.duration).mean()
        return (centred * np.log(totals)).sum("duration", skipna=False) / (centred**2).sum()

    return Measurement(
        "Stimulus duration",
        responses,
        lambda x: (held(x) / held(x).max("time")).rename("response over its peak"),
        {
            "summation_exponent": exponent,
            "sustained_ratio": lambda x: held(x).isel(time=-1, drop=True) / held(x).max("time"),
            "time_to_peak": lambda x: each(
                lambda times, y: times[np.argmax(y >= (1 - 1e-6) * y.max())], held(x), "time"
            ),
        },
        neutral=1,
    )


def repetition(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    duration: float | None = None,
    gaps: Sequence[float] | None = None,
    subtract_first: bool = False,
    blank: Blank = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image twice, for `duration` (8 frames) each, with `gaps` (1 to 64 frames) between.

    Responses are to the second showing: when `repeated`, and when `rested` by blanks alone. `suppression` is 1 less
    their ratio at the shortest gap. `recovery_time` is the gap at which the effect has fallen to 1/e of its largest,
    and is infinite if no gap is long enough.

    `subtract_first` takes away what the first showing alone leaves at that time, as is usual for slow signals. In a
    deep network, that would count its afterimage as suppression.
    """
    clock = Clock(frame_ms)
    length, pauses = clock.frames("duration", duration, 8), clock.series("gaps", gaps, (1, 2, 4, 8, 16, 32, 64), 0)
    cases = product((_IMAGE, _BLANK)[: 1 + subtract_first], (_IMAGE, _BLANK), pauses)
    scripts = [[first] * length + [_BLANK] * gap + [second] * length for second, first, gap in cases]
    shown = _shown(model, _trials(images, blank), scripts, layers, "gap", last=length)
    both, second, *without = (shown.isel(gap=slice(x, x + len(pauses))) for x in range(0, len(scripts), len(pauses)))
    conditions = {"repeated": both - (without[0] - without[1]).clip(min=0) if without else both, "rested": second}
    responses = _by_condition(conditions).mean("time", skipna=False).assign_coords(gap=clock.axis("gap", pauses))

    def ratio(x: xr.DataArray) -> xr.DataArray:
        return (_of(x, "repeated") / _of(x, "rested")).rename("repeated over rested response")

    definitions = {
        "suppression": lambda x: 1 - ratio(x).isel(gap=0, drop=True),
        "recovery_time": lambda x: each(recovery_time, ratio(x), "gap"),
    }
    return Measurement("Repetition and recovery", responses, ratio, definitions, neutral=1)


def alternation(
    model: Model,
    images: Tensor,
    layers: Names = None,
    *,
    duration: float | None = None,
    gap: float | None = None,
    blank: Blank = None,
    frame_ms: float | None = None,
) -> Measurement:
    """An image for `duration` (8 frames), a `gap` (4 frames) after itself or after the next of the `images`.

    Responses are by time in the second showing, when `repeated` and when `alternated`.
    `repetition_index` is (alternated - repeated) / (alternated + repeated).
    """
    clock = Clock(frame_ms)
    length, pause = clock.frames("duration", duration, 8), clock.frames("gap", gap, 4, 0)
    scripts = [[first] * length + [_BLANK] * pause + [_IMAGE] * length for first in (_IMAGE, _OTHER)]
    shown = _shown(model, _trials(images, blank, 2), scripts, layers, "condition", last=length)
    responses = shown.assign_coords(condition=["repeated", "alternated"], time=clock.axis("time", range(length)))

    def index(x: xr.DataArray) -> xr.DataArray:
        return contrast_index(*(_of(x, name).mean("time", skipna=False) for name in ("alternated", "repeated")))

    return Measurement(
        "Repetition against alternation",
        responses,
        lambda x: (_of(x, "repeated") / _of(x, "alternated")).rename("repeated over alternated response"),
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
    if rarity < 3 or deviants < 1:
        raise ValueError(f"rarity must be at least 3 and deviants at least 1, not {rarity} and {deviants}.")
    blocks = np.arange(deviants + 1)
    places = rng.integers(2, rarity, size=len(blocks))  # so that two standards come before each
    among_equals = np.concatenate([np.insert(_OTHER + rng.permutation(rarity - 1), at, _IMAGE) for at in places])
    moments = blocks * rarity + places
    as_deviant, as_standard = np.full_like(among_equals, _OTHER), np.full_like(among_equals, _IMAGE)
    as_deviant[moments], as_standard[blocks * rarity] = _IMAGE, _OTHER

    runs = {"standard": as_standard, "control": among_equals, "deviant": as_deviant}
    scripts = [[int(x) for image in run for x in [image] * length + [_BLANK] * pause] for run in runs.values()]
    shown = _shown(model, _trials(images, blank, rarity), scripts, layers, "condition")
    frames = (moments[1:, None] * (length + pause) + np.arange(length)).ravel()
    responses = shown.isel(time=frames).mean("time", skipna=False).assign_coords(condition=list(runs))
    return Measurement(
        "Oddball",
        responses,
        lambda x: (x / _of(x, "control")).rename("response over the control's"),
        {
            "ssa_index": lambda x: contrast_index(_of(x, "deviant"), _of(x, "standard")),
            "repetition_suppression": lambda x: contrast_index(_of(x, "control"), _of(x, "standard")),
            "deviance_detection": lambda x: contrast_index(_of(x, "deviant"), _of(x, "control")),
        },
        neutral=1,
    )


def blank_like(images: Tensor, blank: Blank) -> Tensor:
    """A blank for each of the images."""
    if not isinstance(images, Tensor) or not images.is_floating_point() or images.dim() < 1 or not len(images):
        raise ValueError("images must be a floating-point tensor of shape [n, ...], with n at least 1.")
    level = (0.5 if images.dim() > 2 else 0.0) if blank is None else blank
    frame = torch.as_tensor(level).to(images)
    frame = frame[:, None, None] if frame.dim() == 1 and images.dim() == 4 else frame  # a colour
    if not broadcasts_to(frame, images.shape[1:]):
        raise ValueError(f"blank must be a number, a colour or a frame of shape {list(images.shape[1:])}.")
    return frame.expand_as(images)


def _trials(images: Tensor, blank: Blank, needed: int = 1) -> Tensor:
    """For each image: the blank, the image, and those that follow it."""
    blanks = blank_like(images, blank)
    if len(images) < needed:
        raise ValueError(f"This protocol needs at least {needed} different images, and got {len(images)}.")
    return torch.stack([blanks, *(images.roll(-shift, 0) for shift in range(needed))], 1)


def _shown(
    model: Model, images: Tensor, scripts: Sequence[Script], layers: Names, axis: str, last: int = 0
) -> xr.DataArray:
    """By (layer, trial, script, time), in each script's `last` frames or in all. NaN follows a script's end."""
    late = lags(model, images[0, _IMAGE], images[0, _BLANK], layers)
    shown = present_aligned(model, images, scripts, late, _BLANK)
    values = np.full((len(shown[0]), len(images), len(scripts), last or max(map(len, scripts))), np.nan)
    for number, recording in enumerate(shown):
        courses = torch.stack(list(recording.values()))[..., -last:]
        values[:, :, number, : courses.shape[-1]] = courses.numpy()
    labels = {"layer": list(shown[0]), "trial": np.arange(len(images)), "lag": ("layer", list(late.values()))}
    return xr.DataArray(values, labels, ["layer", "trial", axis, "time"], "response")


def _by_condition(conditions: dict[str, xr.DataArray]) -> xr.DataArray:
    joined = xr.concat(list(conditions.values()), "condition").assign_coords(condition=list(conditions))
    return joined.transpose("layer", "trial", ...)


def _of(responses: xr.DataArray, condition: str) -> xr.DataArray:
    return responses.sel(condition=condition, drop=True)
