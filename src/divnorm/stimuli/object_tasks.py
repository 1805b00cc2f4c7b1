"""The novel-object task and its probes (Lange 2023, sections 2.2 and 3.3.1)."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from divnorm.devices import Device, upload
from divnorm.stimuli.scenes import (
    BACKGROUND,
    BOTTOM_RIGHT,
    QUADRANTS,
    TOP_LEFT,
    Integers,
    Scene,
    TimedTask,
    random_contrasts,
)
from divnorm.stimuli.task import normal


@dataclass(frozen=True)
class NovelObjectTask(TimedTask):
    """Four objects appear in shuffled quadrants and stay. The answer at each frame is the newest one's class.

    One object is there from the first frame, and the others' onsets are uniform. Of objects that appear
    together, the one of highest contrast counts. Contrast is uniform from 0.1 to 1.
    """

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        count, cast = len(which), self._cast(which, 4, rng)
        onsets = np.column_stack([np.zeros(count, int), rng.integers(self.time, size=(count, 3))])
        quadrants = np.tile(QUADRANTS, (count, 1))
        order = rng.permuted(quadrants, axis=1)
        cast, onsets = (np.take_along_axis(x, order, 1) for x in (cast, onsets))
        contrasts = random_contrasts(cast.shape, rng)
        return Scene(self.time, cast, quadrants, contrasts, onsets, np.full_like(cast, self.time))


@dataclass(frozen=True, kw_only=True)
class OneObjectProbe(TimedTask):
    """One object, top left, from the first frame to the last."""

    contrast: float | None = None
    """None draws it as the task does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_contrasts(self.contrast)

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        return _probe(self.time, which[:, None], [0], [self.contrast], rng)


@dataclass(frozen=True, kw_only=True)
class TwoObjectProbe(TimedTask):
    """One object top left from the first frame, and a second bottom right from `onset`."""

    onset: int = 5
    contrasts: tuple[float | None, float | None] = (None, None)
    """Of the first object and the second. None draws it as the task does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.onset not in range(self.time):
            raise ValueError(f"onset must be a frame from 0 to {self.time - 1}, not {self.onset!r}.")
        if not isinstance(self.contrasts, tuple | list) or len(self.contrasts) != 2:
            raise ValueError(f"Give two contrasts, for the first object and the second, not {self.contrasts!r}.")
        _check_contrasts(*self.contrasts)

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        return _probe(self.time, self._cast(which, 2, rng), [0, self.onset], [*self.contrasts], rng)


def _probe(time: int, cast: Integers, onsets: list[int], fixed: list[float | None], rng: np.random.Generator) -> Scene:
    contrasts = random_contrasts(cast.shape, rng)
    for item, contrast in enumerate(fixed):
        if contrast is not None:
            contrasts[:, item] = contrast
    quadrants, comings = (np.tile(x, (len(cast), 1)) for x in ([TOP_LEFT, BOTTOM_RIGHT][: len(onsets)], onsets))
    return Scene(time, cast, quadrants, contrasts, comings, np.full_like(cast, time))


def _check_contrasts(*contrasts: float | None) -> None:
    for contrast in contrasts:
        if contrast is not None and not 0 <= contrast <= 1:
            raise ValueError(f"A contrast must be from 0 to 1, or None, not {contrast}.")


@dataclass(frozen=True)
class ReplacementTask(TimedTask):
    """Objects come one at a time to random quadrants, and each takes the place of any that was there.

    The answer at each frame is the newest one's class. So that it is always in sight, an object leaves only
    once a newer one has come.
    """

    time: int = 40
    _: KW_ONLY
    objects: int = 10
    """In each sequence. The first is there from the first frame."""
    longest_gap: int = 6
    """A quadrant stays empty between two objects for a uniform number of frames, up to this."""
    noise: float = 0.0
    """The standard deviation of Gaussian noise on every pixel."""
    contrast_drift: float = 0.0
    """The standard deviation of the logarithm of a factor on the whole frame's contrast."""
    correlation: float = 0.9
    """That of the noise, and of the factor's logarithm, between one frame and the next."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objects not in range(1, self.time + 1):
            raise ValueError(f"objects must be from 1 to the {self.time} frames, not {self.objects!r}.")
        for name in "longest_gap", "noise", "contrast_drift":
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {getattr(self, name)}.")
        if self.longest_gap % 1:
            raise ValueError(f"longest_gap must be a whole number of frames, not {self.longest_gap}.")
        if not 0 <= self.correlation <= 1:
            raise ValueError(f"correlation must be from 0 to 1, not {self.correlation}.")

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        cast = self._cast(which, self.objects, rng)
        later = rng.permuted(np.tile(np.arange(1, self.time), (len(cast), 1)), axis=1)[:, : self.objects - 1]
        onsets = np.column_stack([np.zeros(len(cast), int), np.sort(later)])
        quadrants = rng.integers(len(QUADRANTS), size=cast.shape)

        follows = np.triu(quadrants[:, :, None] == quadrants[:, None], 1)  # [batch, object, one after it]
        replaced = np.where(follows, onsets[:, None], self.time).min(-1)
        gaps = rng.integers(self.longest_gap + 1, size=cast.shape) * follows.any(-1)
        outdated = np.column_stack([onsets[:, 1:], np.full(len(cast), self.time)])
        offsets = np.maximum(replaced - gaps, outdated)
        return Scene(self.time, cast, quadrants, random_contrasts(cast.shape, rng), onsets, offsets)

    def finish(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        if self.contrast_drift:
            factor = self._wander((*frames.shape[:2], 1, 1, 1), self.contrast_drift, rng, frames.device).exp()
            frames.sub_(BACKGROUND).mul_(factor).add_(BACKGROUND)
        if self.noise:
            frames.add_(self._wander(frames.shape, self.noise, rng, frames.device))
        return frames.clamp_(0, 1) if self.noise or self.contrast_drift else frames

    def _wander(self, shape: tuple[int, ...], deviation: float, rng: np.random.Generator, device: Device) -> Tensor:
        """A stationary first-order autoregressive process along axis 1."""
        values = upload(normal(shape, deviation, rng), device)
        for before, now in zip(values.unbind(1), values.unbind(1)[1:], strict=False):
            torch.add(self.correlation * before, now, alpha=math.sqrt(1 - self.correlation**2), out=now)
        return values
