"""The audit's probes of how layers respond over time. They show images from the task, and blanks."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from divnorm.lab.presentation import present
from divnorm.lab.subtraction import Subtraction

HELD = 24
GAPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
SHORT_GAPS = (1, 0, 2)  # the first is the thesis's

BLANK, TEST, SHIFTED, UNRELATED = range(4)
Curves = dict[str, NDArray[np.float64]]


class Recovery(NamedTuple):
    held: Curves
    """The mean magnitude at each frame of a held image."""
    ratios: Curves
    """At each of the `GAPS` after that, the response to the image over what it is after blanks alone."""


def probe_images(tests: Tensor, blanks: Tensor) -> Tensor:
    """[trials, 4, ...]: a blank, the test image, that image moved by one pixel, and another trial's."""
    axes = tuple(range(1, tests.dim()))[-2:]
    shifted = tests.roll([1] * len(axes), axes) if axes else tests
    return torch.stack([blanks, tests, shifted, tests.roll(1, 0)], 1)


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
    """By the blank frames between adapter and test. These are unrelated, or dividing would pass for subtracting."""
    scripts = [[first, *[BLANK] * gap, TEST] for gap in SHORT_GAPS for first in (UNRELATED, BLANK)]
    adapter, blank, *tests = present(model, images, [[UNRELATED], [BLANK], *scripts], layers, None, last=True)
    return {
        name: {
            gap: Subtraction.between(adapter[name] - blank[name], adapted[name], rested[name])
            for gap, adapted, rested in zip(SHORT_GAPS, tests[::2], tests[1::2], strict=True)
        }
        for name in adapter
    }


def exactness(model: nn.Module, images: Tensor, layers: Sequence[str]) -> dict[str, float]:
    """The share of an adapter's effect on its own image, beyond that on others, which a one-pixel shift undoes."""
    cases = list(product(SHORT_GAPS, (TEST, SHIFTED, UNRELATED)))
    shown = present(model, images, [[first, *[BLANK] * gap, TEST] for gap, first in cases], layers, last=True)
    found = {}
    for name in shown[0]:
        by_gap = np.reshape([_mean(own[name]) for own in shown], (len(SHORT_GAPS), 3))
        exact, shifted, unrelated = max(by_gap, key=lambda own: abs(own[2] - own[0]))
        is_specific = abs(unrelated - exact) > 1e-4 * unrelated
        found[name] = float((shifted - exact) / (unrelated - exact)) if is_specific else math.nan
    return found


def _mean(by_trial: Tensor) -> NDArray[np.float64]:
    return by_trial.double().mean(0).numpy()
