"""The audit's probes of how layers respond over time. They show the task's images after a long blank."""

import math
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from divnorm._hooks import Carry, Respond, Tap, TapMemory, attach_taps
from divnorm.errors import ConvergenceError
from divnorm.lab.interventions import freeze
from divnorm.lab.presentation import play, present
from divnorm.lab.protocols.adaptation import fit_subtraction_weight
from divnorm.lab.protocols.experiment import Experiment
from divnorm.lab.protocols.settling import BLANK, IMAGE
from divnorm.lab.recorder import Recorder
from divnorm.temporal.names import OUTPUT, Layer, mechanisms_in

HELD_FRAMES = 24
RECOVERY_GAPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SHORT_GAPS = (1, 0, 2)  # The first is the gap of Lange (2023).

_SHIFTED, _UNRELATED, _FAINT = range(2, 5)  # These images of a trial follow the blank and the test image.

Course = NDArray[np.float64]
"""A layer's mean response at each of several frames or gaps."""


class Subtraction(NamedTuple):
    """How a faint adapter changes a layer's response to a test image that follows it."""

    weight: float
    """The test response loses this multiple of the response to the adapter."""
    divisiveness: float
    """This is 0 if the adapter only subtracts, and 1 if it only divides."""


def probe_images(tests: Tensor, blank: Tensor) -> Tensor:
    """Return the five images of each trial, `[trials, 5, ...]`.

    They are the blank, the test image, that image moved by a pixel, another trial's image, and a faint test image.
    """
    blanks = blank.expand_as(tests)
    axes = tuple(range(1, tests.dim()))[-2:]
    shifted = tests.roll([1] * len(axes), axes) if axes else tests
    return torch.stack([blanks, tests, shifted, tests.roll(1, 0), blanks.lerp(tests, 0.1)], 1)


def prepare(model: nn.Module, images: Tensor, layers: list[str]) -> tuple[Experiment, ConvergenceError | None]:
    """Return an experiment that starts adapted to the blank, and the error that prevented that, if any.

    A model that diverges in the blank is probed from rest instead, so that the audit can tell where it diverges.
    """
    try:
        return Experiment.prepare(model, images, layers, HELD_FRAMES), None
    except ConvergenceError as error:
        return Experiment.prepare(model, images, layers, HELD_FRAMES, settling=0), error


def isolate(experiment: Experiment, layer: Layer) -> Experiment:
    """Return an experiment on one mechanism alone, with a blank of 0.

    Its test images are the inputs that the mechanism gets when the network's test images first reach it.
    """
    recorder = Recorder(experiment.model, layer.name, "mean")
    script = [IMAGE] * (1 + experiment.settled.lags[layer.name])
    drives: dict[int, Tensor] = {}

    def keep_last_drive(respond: Respond, _: TapMemory, drive: Tensor, carry: Carry) -> Tensor:
        drives[trial] = drive[:, -1].clone()
        return respond(drive, carry)

    with attach_taps([Tap(layer.module, layer.calls, around=keep_last_drive)]):
        for trial in range(len(experiment.images)):
            play(recorder, experiment.images[trial, None], [script], experiment.settled.start)
    tests = torch.cat(list(drives.values()))
    images = probe_images(tests, tests.new_zeros(()))
    return Experiment.prepare(layer.module, images, OUTPUT, HELD_FRAMES, settling=0)


def held_course(experiment: Experiment) -> Course:
    """Return the response at each frame of a held image, for an experiment on a single layer."""
    (recording,) = experiment.responses([[IMAGE] * HELD_FRAMES])
    (responses,) = recording.values()
    return _mean_over_trials(responses)


def block_course(model: nn.Module, block: Layer, images: Tensor) -> Course:
    """Return the mean response at each frame of a held image, for a block of layers with other mechanisms frozen."""
    inside = mechanisms_in(model, [block])
    outside = [layer.name for layer in mechanisms_in(model) if layer not in inside]
    with freeze(model, outside) if outside else nullcontext():
        return held_course(prepare(model, images, [block.name])[0])


def grows_for_ever(mechanism: nn.Module, images: Tensor) -> bool:
    """Return whether a mechanism's response to a held input overflows, or still grows linearly at 1,000 frames."""
    (recording,) = present(mechanism, images[:1], [[IMAGE] * 1000], OUTPUT)
    course = _mean_over_trials(recording[OUTPUT])
    if not np.isfinite(course).all():
        return True
    return bool(course[-1] > 1.9 * course[:500].max())  # Linear growth about doubles between frames 500 and 1,000.


def measure_recovery(experiment: Experiment) -> tuple[dict[str, Course], dict[str, Course]]:
    """Hold an image, and show it again after each of the `RECOVERY_GAPS`.

    Return each layer's response at each frame of the held image, and its adapted over its rested response at each gap.
    """
    scripts = [[first] * HELD_FRAMES + [BLANK] * gap + [IMAGE] for first in (IMAGE, BLANK) for gap in RECOVERY_GAPS]
    recordings = experiment.responses(scripts)
    held = {name: _mean_over_trials(responses)[:HELD_FRAMES] for name, responses in recordings[0].items()}
    ratios = {}
    for name in held:
        adapted, rested = _last_responses(recordings, name).reshape(2, -1)
        ratios[name] = np.divide(adapted, rested, out=np.full_like(rested, math.nan), where=rested > 0)
    return held, ratios


def measure_exactness(experiment: Experiment) -> dict[str, float]:
    """Return, for each layer, how much of an adapter's image-specific effect a shift of one pixel undoes.

    That effect is what an adapter does to its own image beyond what an unrelated adapter does. It is measured at the
    gap where it is largest.
    """
    cases = product(SHORT_GAPS, (IMAGE, _SHIFTED, _UNRELATED))
    recordings = experiment.responses([[adapter, *[BLANK] * gap, IMAGE] for gap, adapter in cases])
    exactness = {}
    for name in recordings[0]:
        by_gap = _last_responses(recordings, name).reshape(len(SHORT_GAPS), 3)
        exact, shifted, unrelated = max(by_gap, key=lambda responses: abs(responses[2] - responses[0]))
        is_specific = abs(unrelated - exact) > 1e-3 * abs(unrelated)
        exactness[name] = float(np.clip((shifted - exact) / (unrelated - exact), 0, 1)) if is_specific else 0.0
    return exactness


def measure_subtraction(experiment: Experiment) -> dict[int, Subtraction]:
    """Measure how much of a faint first image one layer subtracts from its response to a later test image.

    There is a result for each number of blank frames between the two. The first is faint so that it silences few units.
    """
    cases = product(SHORT_GAPS, (_FAINT, BLANK), (IMAGE, _UNRELATED))
    scripts = [[_FAINT], [BLANK], *([adapter, *[BLANK] * gap, test] for gap, adapter, test in cases)]
    (name,) = experiment.settled.lags
    faint, blank, *tests = (recording[name] for recording in experiment.last_frames(scripts))
    added = faint - blank
    return {
        gap: Subtraction(fit_subtraction_weight(added, adapted[0], rested[0]), _divisiveness(added, adapted, rested))
        for gap, (adapted, rested) in zip(SHORT_GAPS, torch.stack(tests).unflatten(0, (-1, 2, 2)), strict=True)
    }


def _divisiveness(added: Tensor, adapted: Tensor, rested: Tensor) -> float:
    """Return 0 if an adapter subtracts and 1 if it divides, from the responses to two tests, each `[2, ...]`.

    This is the fraction by which the adapter shrinks the difference between the two responses, over the fraction by
    which it shrinks the responses themselves. Each unit is weighted by the activity that the adapter `added` to it.
    """
    weights = added.double().square() * torch.cat([adapted, rested]).ne(0).all(0)

    def fraction_lost(after: Tensor, before: Tensor) -> Tensor:
        return 1 - (weights * after * before).sum() / (weights * before * before).sum()

    adapted = adapted.double()
    rested = rested.double()
    return float(fraction_lost(adapted.diff(dim=0), rested.diff(dim=0)) / fraction_lost(adapted, rested))


def _last_responses(recordings: list[dict[str, Tensor]], layer: str) -> Course:
    """Return a layer's mean response at the last frame of each recording."""
    return np.array([_mean_over_trials(recording[layer])[-1] for recording in recordings])


def _mean_over_trials(responses: Tensor) -> Course:
    return responses.double().mean(0).numpy()
