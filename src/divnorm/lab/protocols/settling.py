"""Adapts a model to a blank, and finds how late each of its layers then answers an image.

Both take `images` as [trials, 2 or more, ...], in which image 0 is the blank and image 1 is the one to answer.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.isolation import keeping_generators
from divnorm.devices import CPU, device_of
from divnorm.errors import ConvergenceError
from divnorm.lab.presentation import Recording, Start, play
from divnorm.lab.protocols.courses import ROUNDING
from divnorm.lab.protocols.timing import MOST_FRAMES
from divnorm.lab.recorder import Model, Names, Recorder

BLANK, IMAGE = 0, 1
LONGEST_LAG = 256

_TOLERANCE = 1e-4  # of a layer's activity, from one look at the image to the next
_FIRST_LOOK, _GROWTH = 16, 1.5  # the frames of blank before the first look, and their factor for each further one
_PATIENCE = 512  # frames, after which an oscillation or a slow drift is taken to last
_SLOW_DRIFT = 1e-4  # of a layer's activity in a frame. A learned time constant can be a million frames.
_MOST_NUMBERS = 1 << 29  # in the blank frames, since a model that does not stream gets them all at once
_PROBE_TRIALS, _PROBE_FRAMES, _PROBE_UNITS = 2, 8, 1 << 16


class Settled(NamedTuple):
    start: Start
    lags: dict[str, int]
    """For each layer, the frames until it tells an image from the blank, or 0 if it never does."""
    unsteady: set[str]
    """The layers that oscillate or are noisy in the blank, or drift too slowly to wait for."""


def settle(model: Model, images: Tensor, layers: Names, frames: int | None = None, longest: int = 0) -> Settled:
    """Show the blank for some `frames`, or by default until more of it would not change the response to an image.

    A lag is looked for up to `longest` frames, or up to `LONGEST_LAG` if that is more.
    """
    recorder = Recorder(model, layers, _some_units)
    start = Start(images[0, BLANK], seed=_seed_if_noisy(recorder, images))
    lags = _lags(Recorder(model, [layer.name for layer in recorder.layers], _signature), images, start, longest)
    recorder = Recorder(model, list(lags), _some_units)
    unsteady: set[str] = set()
    if frames is None:
        start, unsteady = _until_steady(recorder, images, start, lags)
    else:
        start = _extended(recorder, start, frames)
    if start.frames and (steady := [name for name in lags if name not in unsteady]):  # a trough would pass for a lag
        lags |= _lags(Recorder(model, steady, _signature), images, start, longest)
    return Settled(start, lags, unsteady)


def _seed_if_noisy(recorder: Recorder, images: Tensor) -> int | None:
    """Return a seed that follows from torch's own, if the layers answer an image differently each time."""
    start = Start(images[0, BLANK])
    one, other = (play(recorder, images[:1], [[IMAGE] * _PROBE_FRAMES], start._replace(seed=x))[0] for x in range(2))
    with keeping_generators(CPU):
        return int(torch.randint(2**32, (), device=CPU)) if _changed(one, other, ROUNDING) else None


def _until_steady(recorder: Recorder, images: Tensor, start: Start, lags: dict[str, int]) -> tuple[Start, set[str]]:
    """The response to an image is watched, since a layer that is silent in the blank shows nothing of what adapts."""
    script = [IMAGE] * (max(lags.values()) + _PROBE_FRAMES)

    def look(start: Start) -> Recording:
        (activities,) = play(recorder, images[:_PROBE_TRIALS], [script], start)
        if broken := [name for name, activity in activities.items() if not activity.abs().sum().isfinite()]:
            raise ConvergenceError(
                f"The layer {broken[0]} is not finite after {start.frames:,} blank frames, so it cannot adapt to the "
                "blank. Make the model stable, or choose a blank that does not drive it."
            )
        return activities

    before = look(start)
    velocities: Recording = {}
    lasting: set[str] = set()
    for frames in _durations(images[0, BLANK].numel()):
        later = _extended(recorder, start, frames)
        now = look(later)
        earlier, velocities = velocities, {name: (now[name] - before[name]) / (frames - start.frames) for name in lags}
        # A small change counts as the last only if it is slowing down, or it might add up for a long time.
        slowing = {name for name, x in earlier.items() if velocities[name].abs().mean() < 0.5 * x.abs().mean()}
        moving = _changed(before, now, _TOLERANCE) | (_changed(before, now, ROUNDING) - slowing)
        # An oscillation may come full circle between two looks, but not in one more frame as well.
        moving = moving or _changed(now, look(_extended(recorder, later, frames + 1)), _TOLERANCE)
        if not moving:
            return later if start.frames and recorder.streams else start, set()
        if frames > _PATIENCE / 4:
            lasting |= {name for name in moving if _lasts(earlier[name], velocities[name], now[name])}
        if frames >= _PATIENCE and moving <= lasting:
            return later, moving
        growing = [name for name in lags if now[name].abs().mean() > _GROWTH**0.5 * before[name].abs().mean()]
        start, before = later, now
    if growing:
        raise ConvergenceError(
            f"The layer {growing[0]} is still growing after {frames:,} blank frames. Make the model stable, choose a "
            "blank that does not drive it, or give the time to show the blank as `settling`."
        )
    return start, moving


def _lasts(earlier: Tensor, velocity: Tensor, activity: Tensor) -> bool:
    """Return whether a layer's change has turned round, as an oscillation does, or is slow and hardly slowing."""
    has_turned = (earlier.sign() * velocity.sign()).sum() <= 0
    return bool(has_turned or 0.9 * earlier.abs().mean() < velocity.abs().mean() < _SLOW_DRIFT * activity.abs().mean())


def _some_units(rows: Tensor) -> Tensor:
    rows = rows.reshape(len(rows), -1)
    return rows[:, :: math.ceil(rows.shape[1] / _PROBE_UNITS)]


def _changed(before: Recording, after: Recording, tolerance: float) -> set[str]:
    return {name for name, x in after.items() if (x - before[name]).abs().mean() > tolerance * x.abs().mean()}


def _durations(frame_size: int) -> Iterator[int]:
    frames = _FIRST_LOOK
    while frames <= min(MOST_FRAMES, max(4 * _PATIENCE, _MOST_NUMBERS // frame_size)):
        yield frames
        frames = math.ceil(_GROWTH * frames)


def _extended(recorder: Recorder, start: Start, frames: int) -> Start:
    """Return the start after more of its blank, up to this many frames in all."""
    carry = Carry(start.state)
    if recorder.streams:
        recorder = Recorder(recorder.model, [layer.name for layer in recorder.layers], "mean")  # which costs least
        span = recorder.shape_of_chunks(start.blank.numel(), 1)[1]
        with recorder.running(), keeping_generators(device_of(recorder.module)):
            for done in range(start.frames, frames, span):
                count = min(span, frames - done)
                with taps.lead_in(count), start.reseeded(-1).reseeded(done).drawing_noise(recorder.module):
                    recorder.play(start.blank.repeat(1, count, *[1] * start.blank.dim()), carry)
    return start._replace(frames=frames, state=carry.state)


def _lags(recorder: Recorder, images: Tensor, start: Start, longest: int) -> dict[str, int]:
    found: dict[str, int | None] = {}
    # Other trials are shown only if the first leaves a layer silent, and only the first is shown for long.
    for trials, frames in (1, 1), (len(images), 1), (len(images), 8), (1, max(longest, LONGEST_LAG)):
        shown, rested = play(recorder, images[:trials], [[IMAGE] * frames, [BLANK] * frames], start)
        differ = {name: (x != rested[name]).any(0).nonzero() for name, x in shown.items()}
        found |= {name: int(x[0]) if len(x) else None for name, x in differ.items() if found.get(name) is None}
        if None not in found.values():
            break
    return {name: lag or 0 for name, lag in found.items()}


def _signature(rows: Tensor) -> Tensor:
    """Return a number for each frame that changes if any unit does, even if their mean does not."""
    rows = rows.reshape(len(rows), -1).cpu().double()
    return rows @ torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype).sqrt()
