"""The audit's probes of how layers respond over time. They show the task's images after a long blank."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm.lab.presentation import play, present
from divnorm.lab.protocols.experiment import Experiment
from divnorm.lab.protocols.settling import settle
from divnorm.lab.protocols.subtraction import divisiveness, weight_between
from divnorm.lab.recorder import Recorder
from divnorm.temporal.names import OUTPUT, Layer

HELD = 24
GAPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SHORT_GAPS = (1, 0, 2)  # the first is the thesis's

BLANK, TEST, SHIFTED, UNRELATED, FAINT = range(5)
Curves = dict[str, NDArray[np.float64]]


class Recovery(NamedTuple):
    held: Curves
    """The response at each frame of a held image."""
    ratios: Curves
    """At each of the `GAPS` after that, the response to the image over what it is after blanks alone."""


class Subtraction(NamedTuple):
    weight: float
    divisiveness: float
    """0 if the adapter only subtracts, and 1 if it only divides."""


def probe_images(tests: Tensor, blanks: Tensor) -> Tensor:
    """[trials, 5, ...]: a blank, the test image, it moved by a pixel, another trial's, and it faintly."""
    axes = tuple(range(1, tests.dim()))[-2:]
    shifted = tests.roll([1] * len(axes), axes) if axes else tests
    return torch.stack([blanks, tests, shifted, tests.roll(1, 0), blanks.lerp(tests, 0.1)], 1)


def isolated(experiment: Experiment, layer: Layer) -> Experiment:
    """Probe a mechanism alone, with what it gets when the test image first reaches it. Its blank is 0."""
    start, lag = experiment.settled.start, experiment.settled.lags[layer.name]
    recorder, drives = Recorder(experiment.model, layer.name, "mean"), []

    def keep(respond: taps.Respond, _: taps.Memory, drive: Tensor, carry: Carry) -> Tensor:
        latest[:] = [drive[:, -1].clone()]
        return respond(drive, carry)

    latest: list[Tensor] = []
    with taps.attached([taps.Tap(layer.module, layer.call, around=keep)]):
        for images in experiment.images.split(1):
            play(recorder, images, [[TEST] * (1 + lag)], start)
            drives += latest
    tests = torch.cat(drives)
    images = probe_images(tests, torch.zeros_like(tests))
    return Experiment(layer.module, images, settle(layer.module, images, OUTPUT, 0), HELD)


def grows_for_ever(mechanism: nn.Module, images: Tensor) -> bool:
    """Whether its response to a held input is still growing as fast as time, or faster, after 1,000 frames."""
    course = _mean(present(mechanism, images[:1], [[TEST] * 1000], OUTPUT)[0][OUTPUT])
    return not (np.isfinite(course).all() and course[-1] <= 1.9 * course[:500].max())


def held_course(experiment: Experiment) -> Curves:
    return {name: _mean(x) for name, x in experiment.responses([[TEST] * HELD])[0].items()}


def recovery(experiment: Experiment) -> Recovery:
    scripts = [[first] * HELD + [BLANK] * gap + [TEST] for first in (TEST, BLANK) for gap in GAPS]
    shown = experiment.responses(scripts)
    held, ratios = {}, {}
    for name in shown[0]:
        held[name] = _mean(shown[0][name])[:HELD]
        adapted, rested = np.reshape([_mean(own[name])[-1] for own in shown], (2, -1))
        ratios[name] = np.divide(adapted, rested, out=np.full_like(rested, math.nan), where=rested > 0)
    return Recovery(held, ratios)


def subtractions(experiment: Experiment) -> dict[str, dict[int, Subtraction]]:
    """By the blank frames between adapter and test. The adapter is faint, so that it silences few units."""
    cases = product(SHORT_GAPS, (FAINT, BLANK), (TEST, UNRELATED))
    scripts = [[FAINT], [BLANK], *([first, *[BLANK] * gap, test] for gap, first, test in cases)]
    adapter, blank, *tests = experiment.last_frames(scripts)
    found = {}
    for name in adapter:
        added, by_gap = adapter[name] - blank[name], torch.stack([x[name] for x in tests]).unflatten(0, (-1, 2, 2))
        found[name] = {
            gap: Subtraction(weight_between(added, adapted[0], rested[0]), divisiveness(added, adapted, rested))
            for gap, (adapted, rested) in zip(SHORT_GAPS, by_gap, strict=True)
        }
    return found


def exactness(experiment: Experiment) -> dict[str, float]:
    """The share of an adapter's effect on its own image, beyond that on others, which a one-pixel shift undoes."""
    cases = list(product(SHORT_GAPS, (TEST, SHIFTED, UNRELATED)))
    shown = experiment.responses([[first, *[BLANK] * gap, TEST] for gap, first in cases])
    found = {}
    for name in shown[0]:
        by_gap = np.reshape([_mean(own[name])[-1] for own in shown], (len(SHORT_GAPS), 3))
        exact, shifted, unrelated = max(by_gap, key=lambda own: abs(own[2] - own[0]))
        is_specific = abs(unrelated - exact) > 1e-3 * abs(unrelated)
        found[name] = float(np.clip((shifted - exact) / (unrelated - exact), 0, 1)) if is_specific else 0.0
    return found


def _mean(by_trial: Tensor) -> NDArray[np.float64]:
    return by_trial.double().mean(0).numpy()
