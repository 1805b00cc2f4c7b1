"""The tasks in which a network reports the newest object: the novel-object task, its probes, and replacement."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm.data.labelled_images import LabelledImages, refuse_whole_dataset
from divnorm.devices import Device, upload
from divnorm.stimuli.scenes import BACKGROUND, BOTTOM_RIGHT, QUADRANTS, TOP_LEFT, Integers, Scene, SceneTask
from divnorm.stimuli.task import gaussian_noise


@dataclass(frozen=True)
class _ObjectTask(SceneTask):
    """The base of the built-in tasks of objects, which have a fixed number of frames."""

    images: LabelledImages
    time: int = 20

    def __post_init__(self) -> None:
        refuse_whole_dataset(self.images)
        if not (isinstance(self.time, int | np.integer) and self.time >= 1):
            raise ValueError(f"time must be a whole number of frames, at least 1, not {self.time!r}.")

    def _draw_images(self, first: Integers, objects: int, rng: np.random.Generator) -> Integers:
        """Return the indices `[batch, objects]` of each sequence's images: its first one, and then random ones."""
        return np.column_stack([first, rng.integers(len(self.images), size=(len(first), objects - 1))])

    def _probe_scene(
        self, first: Integers, onsets: list[int], fixed_contrasts: Sequence[float | None], rng: np.random.Generator
    ) -> Scene:
        """Return a scene in which one object comes at the top left and stays, and any second at the bottom right."""
        images = self._draw_images(first, len(onsets), rng)
        contrasts = _random_contrasts(images.shape, rng)
        for item, contrast in enumerate(fixed_contrasts):
            if contrast is not None:
                contrasts[:, item] = contrast
        quadrants = np.tile([TOP_LEFT, BOTTOM_RIGHT][: len(onsets)], (len(images), 1))
        offsets = np.full_like(images, self.time)
        return Scene(self.time, images, quadrants, contrasts, np.tile(onsets, (len(images), 1)), offsets)


@dataclass(frozen=True)
class NovelObjectTask(_ObjectTask):
    """The task in which four objects appear, one in each quadrant, and the answer at each frame is the newest one.

    One object is there from the first frame, the others come at uniformly random frames, and all stay. Their contrasts
    are uniform from 0.1 to 1. Of objects that appear together, the one with the highest contrast counts.

    Parameters
    ----------
    images : LabelledImages
        The objects. A frame is twice as high and twice as wide as one of them.
    time : int
        The number of frames in a sequence.

    References
    ----------
    Lange (2023), section 2.2.

    Examples
    --------
    >>> import divnorm as dn
    >>> task = dn.stimuli.NovelObjectTask(dn.stimuli.load_dataset("digits").test)
    >>> frames, labels = next(dn.stimuli.batches(task, size=8))
    >>> frames.shape, labels.shape
    (torch.Size([8, 20, 1, 56, 56]), torch.Size([8, 20]))
    """

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        """Describe a sequence of four objects for each image in `which`, which is there from the first frame."""
        images = self._draw_images(which, 4, rng)
        onsets = np.column_stack([np.zeros(len(which), int), rng.integers(self.time, size=(len(which), 3))])
        quadrants = np.tile(QUADRANTS, (len(which), 1))
        order = rng.permuted(quadrants, axis=1)
        images = np.take_along_axis(images, order, 1)
        onsets = np.take_along_axis(onsets, order, 1)
        contrasts = _random_contrasts(images.shape, rng)
        return Scene(self.time, images, quadrants, contrasts, onsets, np.full_like(images, self.time))


@dataclass(frozen=True, kw_only=True)
class OneObjectProbe(_ObjectTask):
    """A probe for a novel-object network, with one object at the top left from the first frame to the last.

    Parameters
    ----------
    images : LabelledImages
        The objects.
    time : int
        The number of frames in a sequence.
    contrast : float, optional
        The object's contrast, from 0 to 1. By default it is random, as in `NovelObjectTask`.

    References
    ----------
    Lange (2023), section 3.3.1.

    Examples
    --------
    >>> import divnorm as dn
    >>> probe = dn.stimuli.OneObjectProbe(dn.stimuli.load_dataset("digits").test, contrast=1)
    >>> frames, labels = next(dn.stimuli.batches(probe))
    >>> frames[:, 0].equal(frames[:, -1])
    True
    """

    contrast: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_contrasts(self.contrast)

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        """Describe a sequence for each image in `which`, in which it stands alone at the top left."""
        return self._probe_scene(which, [0], [self.contrast], rng)


@dataclass(frozen=True, kw_only=True)
class TwoObjectProbe(_ObjectTask):
    """A probe for a novel-object network, with one object at the top left and later a second at the bottom right.

    Parameters
    ----------
    images : LabelledImages
        The objects.
    time : int
        The number of frames in a sequence.
    onset : int
        The frame at which the second object appears, counted from 0. The first is there from the start.
    contrasts : pair of float or None
        The contrasts of the first object and the second, from 0 to 1. None is random, as in `NovelObjectTask`.

    References
    ----------
    Lange (2023), section 3.3.1.

    Examples
    --------
    The answer changes when the second object appears.

    >>> import divnorm as dn
    >>> probe = dn.stimuli.TwoObjectProbe(dn.stimuli.load_dataset("digits").test, onset=5)
    >>> frames, labels = next(dn.stimuli.batches(probe))
    >>> labels.diff(dim=1).any(0).nonzero().item() + 1
    5
    """

    onset: int = 5
    contrasts: tuple[float | None, float | None] = (None, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.onset not in range(self.time):
            raise ValueError(f"onset must be a frame from 0 to {self.time - 1}, not {self.onset!r}.")
        if not isinstance(self.contrasts, tuple | list) or len(self.contrasts) != 2:
            raise ValueError(f"Give two contrasts, for the first object and the second, not {self.contrasts!r}.")
        _check_contrasts(*self.contrasts)

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        """Describe a sequence for each image in `which`, in which a random second image joins it at `onset`."""
        return self._probe_scene(which, [0, self.onset], self.contrasts, rng)


@dataclass(frozen=True)
class ReplacementTask(_ObjectTask):
    """The task in which objects replace one another, so that it pays to recover from adaptation.

    Objects come one at a time to random quadrants, and each takes the place of any that was there. The answer at each
    frame is the newest one's class. An object leaves only once a newer one has come, so the answer is always in sight.

    Parameters
    ----------
    images : LabelledImages
        The objects.
    time : int
        The number of frames in a sequence.
    objects : int
        The number of objects in a sequence. The first is there from the first frame.
    longest_gap : int
        Between two objects, a quadrant stays empty for a uniformly random number of frames, from 0 up to this.
    noise : float
        The standard deviation of Gaussian noise on every pixel.
    contrast_drift : float
        The standard deviation of the logarithm of a factor that multiplies the whole frame's contrast.
    correlation : float
        The correlation from one frame to the next, both of the noise and of that logarithm.

    References
    ----------
    Lange (2023), chapter 4, calls for such a task.

    Examples
    --------
    >>> import divnorm as dn
    >>> task = dn.stimuli.ReplacementTask(dn.stimuli.load_dataset("digits").test, objects=6)
    >>> scene, batch = next(task.trials(size=8))
    >>> scene.onsets.shape, batch.frames.shape
    ((8, 6), torch.Size([8, 40, 1, 56, 56]))
    """

    time: int = 40
    _: KW_ONLY
    objects: int = 10
    longest_gap: int = 6
    noise: float = 0.0
    contrast_drift: float = 0.0
    correlation: float = 0.9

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
        """Describe a sequence of objects that replace one another, for each first image in `which`."""
        images = self._draw_images(which, self.objects, rng)
        later_onsets = rng.permuted(np.tile(np.arange(1, self.time), (len(which), 1)), axis=1)[:, : self.objects - 1]
        onsets = np.column_stack([np.zeros(len(which), int), np.sort(later_onsets)])
        quadrants = rng.integers(len(QUADRANTS), size=images.shape)

        # Entry [b, i, j] says whether object j comes after object i, and to the same quadrant.
        replaces = np.triu(quadrants[:, :, None] == quadrants[:, None], 1)
        replaced_at = np.where(replaces, onsets[:, None], self.time).min(-1)
        gaps = np.where(replaces.any(-1), rng.integers(self.longest_gap + 1, size=images.shape), 0)
        next_onsets = np.column_stack([onsets[:, 1:], np.full(len(which), self.time)])
        offsets = np.maximum(replaced_at - gaps, next_onsets)
        return Scene(self.time, images, quadrants, _random_contrasts(images.shape, rng), onsets, offsets)

    def finish(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        """Apply the drift of contrast and then the noise to painted frames, in place."""
        if self.contrast_drift:
            log_factor = self._correlated_noise((*frames.shape[:2], 1, 1, 1), self.contrast_drift, rng, frames.device)
            frames.sub_(BACKGROUND).mul_(log_factor.exp()).add_(BACKGROUND)
        if self.noise:
            frames.add_(self._correlated_noise(frames.shape, self.noise, rng, frames.device))
        return frames.clamp_(0, 1) if self.noise or self.contrast_drift else frames

    def _correlated_noise(
        self, shape: tuple[int, ...], deviation: float, rng: np.random.Generator, device: Device
    ) -> Tensor:
        """Return Gaussian noise that is a stationary first-order autoregressive process along axis 1, which is time."""
        noise = upload(gaussian_noise(shape, deviation, rng), device)
        for previous, current in pairwise(noise.unbind(1)):
            torch.add(self.correlation * previous, current, alpha=math.sqrt(1 - self.correlation**2), out=current)
        return noise


def _random_contrasts(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Draw contrasts uniformly from 0.1 to 1. Lange (2023) starts at 0, but there an object has no class."""
    return rng.uniform(0.1, 1, shape).astype(np.float32)


def _check_contrasts(*contrasts: float | None) -> None:
    for contrast in contrasts:
        if contrast is not None and not 0 <= contrast <= 1:
            raise ValueError(f"A contrast must be from 0 to 1, or None, not {contrast}.")
