"""Adapter-test experiments: how an adapter changes what a layer reports of the images along a continuum.

A layer *reports* the place on the continuum whose response, after blanks in place of the adapter, is most like the
present one in direction. A response is each unit's activity less that in the blank alone. That reader knows nothing of
the adapter, and is blind to a change of overall gain.

The adapter lasts `adaptation` (20 frames), then comes a `gap` (1 frame), and the test is read after `duration`
(1 frame). Other arguments are as for the temporal protocols.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm.devices import as_tensor
from divnorm.lab.presentation import Recording
from divnorm.lab.protocols.courses import ROUNDING
from divnorm.lab.protocols.experiment import Blank, Experiment, blank_like, checked_images
from divnorm.lab.protocols.measurement import Measurement, ratio
from divnorm.lab.protocols.settling import BLANK, Settled, settle
from divnorm.lab.protocols.timing import Clock
from divnorm.lab.recorder import Model, Names
from divnorm.stimuli import Grating, display

TILTS = np.arange(-8, 9) * 7.5
MORPHS = np.linspace(0, 1, 11)
_PHASES = (0, 90, 180, 270)
_ALIKE = 1e-4  # the distance between two directions that rounding can explain


class Timing(TypedDict, total=False):
    adaptation: float
    gap: float
    duration: float
    blank: Blank
    settling: float
    frame_ms: float


def tilt_aftereffect(
    model: Model,
    frame_shape: Sequence[int],
    layers: Names = None,
    *,
    frequency: float | None = None,
    orientations: Sequence[float] = (0, 45, 90, 135),
    **timing: Unpack[Timing],
) -> Measurement:
    """Test gratings at `TILTS` from a drifting adapter, with a trial for each of the adapter's `orientations`.

    The gratings fill a disc on mid-grey, in frames of [channels, height, width]. By default four cycles span it.
    Responses are the reported tilt less the true one. `repulsion` is their mean away from the adapter, up to tilts
    of 30 degrees.
    """
    angles = as_tensor(orientations).flatten().tolist()
    if len(frame_shape) < 2 or not angles:
        raise ValueError("Give the shape of a frame, such as (3, 224, 224), and at least one orientation.")
    size = min(frame_shape[-2:])
    disc = Grating(size, 4 / size if frequency is None else frequency, diameter=size)

    def frames(gratings: Iterable[Grating]) -> Tensor:
        above, left = ((extent - size) // 2 for extent in frame_shape[-2:])
        shown = torch.full((len(gratings := list(gratings)), *frame_shape), 0.5, dtype=torch.float32)
        for frame, grating in zip(shown, gratings, strict=True):
            frame[..., above : above + size, left : left + size] = display(grating)
        return shown

    trials = (
        _Trial(
            frames(replace(disc, orientation=angle + tilt, phase=90 * number) for tilt in TILTS),
            [frames(replace(disc, orientation=angle, phase=phase) for phase in _PHASES)],
        )
        for number, angle in enumerate(angles)
    )
    shifts = _run(model, trials, layers, TILTS, "tilt", timing).shift_by.isel(adapter=0)
    responses = shifts.sel(tilt=slice(-45, 45)).rename("shift")
    responses.tilt.attrs["units"] = "degrees"

    def repulsion(x: xr.DataArray) -> xr.DataArray:
        near = x.sel(tilt=[tilt for tilt in TILTS if 0 < abs(tilt) <= 30])
        return (near * np.sign(near.tilt)).mean("tilt", skipna=False)

    return Measurement(
        "Tilt aftereffect",
        responses,
        lambda x: x.rename("reported less true tilt"),
        {"repulsion": repulsion},
        neutral=0,
    )


def morph_aftereffect(
    model: Model, first: Tensor, second: Tensor, layers: Names = None, **timing: Unpack[Timing]
) -> Measurement:
    """Blends of two images, after each of them as the adapter. `first` and `second` are [n, ...], for n trials.

    Responses are the reported share of the second image less the true one. `repulsion` is how far the even blend
    moves away from the adapter, as a mean over both.
    """
    trials = (_Trial(blends, [blends[:1], blends[-1:]]) for blends in _blends(first, second))
    shifts = _run(model, trials, layers, MORPHS, "blend", timing).shift_by
    responses = shifts.assign_coords(adapter=["first", "second"]).rename("shift")

    def away(x: xr.DataArray) -> xr.DataArray:
        return ((x.isel(adapter=0, drop=True) - x.isel(adapter=1, drop=True)) / 2).rename("shift away from the adapter")

    definitions = {"repulsion": lambda x: away(x).isel(blend=len(MORPHS) // 2, drop=True)}
    return Measurement("Morph aftereffect", responses, away, definitions, neutral=0)


def discriminability(
    model: Model, first: Tensor, second: Tensor, layers: Names = None, **timing: Unpack[Timing]
) -> Measurement:
    """Blends of two images, after the even blend as the adapter.

    Responses are the change in the direction of a layer's activity per unit of blend, when `adapted` and when
    `rested`. `enhancement` is their ratio at the adapter, less 1.
    """
    middle = len(MORPHS) // 2
    trials = (_Trial(blends, [blends[middle : middle + 1]]) for blends in _blends(first, second))
    found = _run(model, trials, layers, MORPHS, "blend", timing).isel(adapter=0)
    both = xr.concat([found.adapted, found.rested], "condition").assign_coords(condition=["adapted", "rested"])

    def gain(x: xr.DataArray) -> xr.DataArray:
        adapted, rested = (x.isel(condition=number, drop=True) for number in range(2))
        return ratio(adapted, rested).rename("adapted over rested distance")

    definitions = {"enhancement": lambda x: gain(x).isel(blend=middle, drop=True) - 1}
    responses = both.transpose("layer", "trial", ...).rename("distance")
    return Measurement("Discriminability", responses, gain, definitions, neutral=1)


@dataclass
class _Trial:
    tests: Tensor
    adapters: list[Tensor]
    """Each is a few frames, which are shown in turn."""


def _blends(first: Tensor, second: Tensor) -> Iterator[Tensor]:
    first = checked_images(first, "first")
    second = checked_images(second, "second").to(first)
    if first.shape != second.shape:
        raise ValueError(f"The two sets of images differ in shape: {list(first.shape)} and {list(second.shape)}.")
    for one, other in zip(first, second, strict=True):
        yield torch.stack([one.lerp(other, float(share)) for share in MORPHS])


def _run(
    model: Model, trials: Iterable[_Trial], layers: Names, levels: np.ndarray, axis: str, timing: Timing
) -> xr.Dataset:
    """By (layer, trial, adapter, level): the report's `shift_by`, and the distances when `adapted` and `rested`."""
    for name in timing.keys() - Timing.__optional_keys__:
        raise TypeError(f"An aftereffect has no option {name!r}. Its options are {', '.join(Timing.__annotations__)}.")
    clock = Clock(timing.get("frame_ms"))
    adaptation = clock.frames("adaptation", timing.get("adaptation"), 20)
    gap, duration = clock.frames("gap", timing.get("gap"), 1, 0), clock.frames("duration", timing.get("duration"), 1)

    step, results = float(levels[1] - levels[0]), []
    settled: Settled | None = None
    for number, trial in enumerate(trials):
        blank = blank_like(trial.tests, timing.get("blank"))[:1]
        if settled is None:
            probes = torch.stack([blank.expand_as(trial.tests), trial.tests], 1)
            settled = settle(model, probes, layers, clock.settling(timing.get("settling")), duration)
        own = settled._replace(start=settled.start.reseeded(number))
        experiment = Experiment(model, torch.cat([blank, trial.tests, *trial.adapters])[None], own, duration)
        tests = range(1, 1 + len(levels))
        scripts = [[BLANK] * (adaptation + gap) + [test] * duration for test in (BLANK, *tests)]
        baseline, *shown = experiment.last_frames(scripts)
        rested, first = _directions(shown, baseline), tests.stop
        for adapter in trial.adapters:
            before = [first + frame % len(adapter) for frame in range(adaptation)] + [BLANK] * gap
            adapted = _directions(experiment.last_frames([before + [test] * duration for test in tests]), baseline)
            results += [_compare(x, rested[name], step) for name, x in adapted.items()]
            first += len(adapter)
    values = torch.stack(results).view(-1, len(trial.adapters), len(rested), 3, len(levels)).permute(3, 2, 0, 1, 4)
    labels = {**experiment.layer_labels, "trial": np.arange(values.shape[2]), axis: levels}
    arrays = {
        name: (["layer", "trial", "adapter", axis], x.numpy())
        for name, x in zip(("shift_by", "adapted", "rested"), values, strict=True)
    }
    return xr.Dataset(arrays, labels)


def _directions(shown: list[Recording], baseline: Recording) -> Recording:
    """Return each layer's responses to the tests as unit vectors, [tests, units]. They are 0 where none is evoked."""
    found = {}
    for name, rest in baseline.items():
        evoked = torch.stack([own[name].flatten() for own in shown]).sub_(rest.flatten())
        sizes = evoked.norm(dim=1, keepdim=True)
        found[name] = evoked.div_(sizes.masked_fill(sizes <= ROUNDING * rest.norm(), torch.inf))
    return found


def _compare(adapted: Tensor, rested: Tensor, step: float) -> Tensor:
    shift = step * (_report(adapted, rested) - _report(rested, rested))
    places = torch.arange(len(rested))
    after, before = (places + 1).clamp_max(len(rested) - 1), (places - 1).clamp_min(0)
    distances = []
    for directions in adapted, rested:
        is_evoked = directions.any(1)
        shift = shift.where(is_evoked, torch.nan)
        apart = (directions[after] - directions[before]).norm(dim=1).double()
        apart = apart.masked_fill(apart <= _ALIKE, 0).where(is_evoked[after] & is_evoked[before], torch.nan)
        distances.append(apart / (step * (after - before)))
    return torch.stack([shift, *distances])


def _report(responses: Tensor, templates: Tensor) -> Tensor:
    """The place of the nearest template, refined by a parabola. NaN if the templates are all alike."""
    centre = templates.mean(0)  # what all share would drown their differences in rounding
    templates, responses = (templates - centre).double(), (responses - centre).double()
    nearness = 2 * responses @ templates.T - templates.square().sum(1)
    middle = nearness.argmax(1, keepdim=True).clamp(1, len(templates) - 2)
    before, at, after = nearness.gather(1, middle + torch.tensor([-1, 0, 1])).unbind(1)
    bend = 2 * at - before - after
    offset = torch.where(bend > 0, (after - before) / (2 * bend), (after - before).sign()).clamp(-1, 1)
    return (middle[:, 0] + offset).where(templates.norm(dim=1).max() > _ALIKE, torch.nan)
