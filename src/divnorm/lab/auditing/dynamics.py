"""The audit's probes of how layers respond over time. They show images from the task, and blanks."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from divnorm.lab.presentation import lags, present
from divnorm.lab.recorder import Recorder
from divnorm.lab.subtraction import divisiveness, weight_between
from divnorm.temporal import taps
from divnorm.temporal.carry import Carry
from divnorm.temporal.names import OUTPUT, Layer

HELD = 24
GAPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SHORT_GAPS = (1, 0, 2)  # the first is the thesis's

BLANK, TEST, SHIFTED, UNRELATED, FAINT = range(5)
Curves = dict[str, NDArray[np.float64]]


class Recovery(NamedTuple):
    held: Curves
    """The mean magnitude at each frame of a held image."""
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


def isolated(model: nn.Module, images: Tensor, layer: Layer) -> Tensor:
    """Probe images for a mechanism alone, from what it gets when the test image first reaches it. Its blank is 0."""
    drives = []

    def keep(respond: taps.Respond, _: taps.Memory, drive: Tensor, carry: Carry) -> Tensor:
        drives.append(drive[:, -1].clone())
        return respond(drive, carry)

    frames = 1 + lags(model, images[0, TEST], images[0, BLANK], layer.name)[layer.name]
    recorder = Recorder(model, layer.name, "mean")
    with taps.attached([taps.Tap(layer.module, layer.call, around=keep)]), recorder.running():
        recorder.play(images[:, [TEST] * frames], Carry(wanted=False))
    return probe_images(drives[-1], torch.zeros_like(drives[-1]))


def grows_for_ever(mechanism: nn.Module, images: Tensor) -> bool:
    """Whether its response to a held input is still growing as fast as time, or faster, after 1,000 frames."""
    course = _mean(present(mechanism, images[:1], [[TEST] * 1000], OUTPUT)[0][OUTPUT])
    return not course[-1] <= 1.9 * course[:500].max()


def held_course(model: nn.Module, images: Tensor, layers: Sequence[str]) -> Curves:
    return {name: _mean(x) for name, x in present(model, images, [[TEST] * HELD], layers)[0].items()}


def recovery(model: nn.Module, images: Tensor, layers: Sequence[str]) -> Recovery:
    """The test lasts two frames, since some mechanisms answer a frame late."""
    scripts = [[first] * HELD + [BLANK] * gap + [TEST] * 2 for first in (TEST, BLANK) for gap in GAPS]
    shown = present(model, images, scripts, layers)
    held, ratios = {}, {}
    for name in shown[0]:
        held[name] = _mean(shown[0][name])[:HELD]
        frame = -2 if held[name][0] > 0 else -1
        adapted, rested = np.reshape([_mean(own[name])[frame] for own in shown], (2, -1))
        ratios[name] = np.divide(adapted, rested, out=np.full_like(rested, math.nan), where=rested > 0)
    return Recovery(held, ratios)


def subtractions(model: nn.Module, images: Tensor, layers: Sequence[str]) -> dict[str, dict[int, Subtraction]]:
    """By the blank frames between adapter and test. The adapter is faint, so that it silences few units."""
    cases = product(SHORT_GAPS, (FAINT, BLANK), (TEST, UNRELATED))
    scripts = [[FAINT], [BLANK], *([first, *[BLANK] * gap, test] for gap, first, test in cases)]
    adapter, blank, *tests = present(model, images, scripts, layers, None, last=True)
    found = {}
    for name in adapter:
        added, by_gap = adapter[name] - blank[name], torch.stack([x[name] for x in tests]).unflatten(0, (-1, 2, 2))
        found[name] = {
            gap: Subtraction(weight_between(added, adapted[0], rested[0]), divisiveness(added, adapted, rested))
            for gap, (adapted, rested) in zip(SHORT_GAPS, by_gap, strict=True)
        }
    return found


def exactness(model: nn.Module, images: Tensor, layers: Sequence[str]) -> dict[str, float]:
    """The share of an adapter's effect on its own image, beyond that on others, which a one-pixel shift undoes."""
    cases = list(product(SHORT_GAPS, (TEST, SHIFTED, UNRELATED)))
    shown = present(model, images, [[first, *[BLANK] * gap, TEST] for gap, first in cases], layers, last=True)
    found = {}
    for name in shown[0]:
        by_gap = np.reshape([_mean(own[name]) for own in shown], (len(SHORT_GAPS), 3))
        exact, shifted, unrelated = max(by_gap, key=lambda own: abs(own[2] - own[0]))
        is_specific = abs(unrelated - exact) > 1e-3 * unrelated
        found[name] = float(np.clip((shifted - exact) / (unrelated - exact), 0, 1)) if is_specific else 0.0
    return found


def _mean(by_trial: Tensor) -> NDArray[np.float64]:
    return by_trial.double().mean(0).numpy()
