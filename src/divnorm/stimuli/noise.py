"""The noise-suppression task (Lange 2023, section 2.2, after Vinken et al. 2020)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from divnorm.data.labelled_images import LabelledImages
from divnorm.devices import CPU, Device, upload
from divnorm.stimuli.scenes import BACKGROUND
from divnorm.stimuli.task import Batch


@dataclass(frozen=True)
class NoiseTask:
    """Three frames: noise (the adapter), a blank, and an image in the same noise, which is to be classified.

    All three lie on the image's mean luminance and are clamped to [0, 1]. Each pixel and channel has its own noise.
    """

    images: LabelledImages
    contrasts: tuple[float, ...] = (0.2, 1.0)
    """Each sequence draws one. It scales the image about its mean (eq. 2.1), never the noise."""
    variance: float | None = None
    """That of Gaussian noise. None is the thesis's training noise, uniform from -0.5 to 0.5."""
    offset: float = 0.0
    """The mean of the noise."""
    shift: int = 0
    """Pixels by which the last frame's noise is rolled along both axes."""
    fresh: bool = False
    """Whether the last frame's noise is drawn anew."""

    def __post_init__(self) -> None:
        if not np.ndim(self.contrasts) == 1 or not len(self.contrasts) or not all(0 <= c <= 1 for c in self.contrasts):
            raise ValueError(f"contrasts must be a tuple of numbers from 0 to 1, not {self.contrasts}.")
        if self.variance is not None and not 0 <= self.variance < math.inf:
            raise ValueError(f"variance must be finite and not negative, not {self.variance}.")
        if not math.isfinite(self.offset):
            raise ValueError(f"offset must be finite, not {self.offset}.")
        if not isinstance(self.shift, int | np.integer):
            raise ValueError(f"shift must be a whole number of pixels, not {self.shift!r}.")

    def batch(self, which: NDArray[np.int64], rng: np.random.Generator, device: Device = CPU) -> Batch:
        images = self.images.luminance(which)
        contrast = np.array(self.contrasts, np.float32)[rng.integers(len(self.contrasts), size=(len(which), 1, 1, 1))]
        mean = torch.from_numpy(images).mean((1, 2, 3), keepdim=True).numpy()
        ground = self._level(mean)
        gain, lift, level = upload(np.stack([contrast, (1 - contrast) * mean + (ground - mean), ground]), device)
        noise = upload(self._noise(images.shape, rng), device)

        frames = noise.new_empty(len(images), 3, *images.shape[1:])
        torch.add(noise, level, out=frames[:, 0])
        frames[:, 1] = level
        if self.fresh:
            noise = upload(self._noise(images.shape, rng), device)
        if self.shift:
            noise = noise.roll((self.shift, self.shift), (2, 3))
        torch.add(upload(images, device).mul_(gain).add_(lift), noise, out=frames[:, 2])
        return Batch(frames.clamp_(0, 1), upload(self.images.labels[which].astype(np.int64), device))

    def _level(self, mean: NDArray[np.float32]) -> NDArray[np.float32]:
        return mean

    def _noise(self, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
        if self.variance is not None:
            return rng.standard_normal(shape, np.float32) * math.sqrt(self.variance) + np.float32(self.offset)
        # Sixteen bits are far finer than the images' eight, and four of them come from one draw.
        size = math.prod(shape)
        bits = rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)[:size].reshape(shape)
        noise = np.multiply(bits, np.float32(1 / 0xFFFF))
        noise += self.offset - 0.5
        return noise


@dataclass(frozen=True)
class QuadrantNoiseTask(NoiseTask):
    """The noise task for a novel-object network: on its grey, in the top left quadrant of its frame."""

    def batch(self, which: NDArray[np.int64], rng: np.random.Generator, device: Device = CPU) -> Batch:
        frames, labels = super().batch(which, rng, device)
        return Batch(functional.pad(frames, (0, frames.shape[-1], 0, frames.shape[-2]), value=BACKGROUND), labels)

    def _level(self, mean: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.full_like(mean, BACKGROUND)
