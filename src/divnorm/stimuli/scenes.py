"""Objects that come and go in the four quadrants of a grey frame, and what the tasks made of them share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm._kernels import result_memory
from divnorm.data.labelled_images import LabelledImages
from divnorm.devices import CPU, Device, upload
from divnorm.stimuli.task import Batch, in_order

BACKGROUND = 0.5
TOP_LEFT, TOP_RIGHT, BOTTOM_LEFT, BOTTOM_RIGHT = QUADRANTS = range(4)
Integers = NDArray[np.int64]


class Scene(NamedTuple):
    """The script of a batch of sequences. Each array is [batch, objects]."""

    time: int
    images: Integers
    """Which of the task's images each object is."""
    quadrants: Integers
    contrasts: NDArray[np.float32]
    onsets: Integers
    offsets: Integers
    """The first frame without the object. It must have left when another comes to its quadrant."""

    def visible(self) -> NDArray[np.bool_]:
        """[batch, time, objects]"""
        frame = np.arange(self.time)[:, None]
        return (self.onsets[:, None] <= frame) & (frame < self.offsets[:, None])

    def newest(self) -> Integers:
        """[batch, time]: the last object to have come. Of those that come together, the one of highest contrast."""
        has_come = self.onsets[:, None] <= np.arange(self.time)[:, None]
        return np.where(has_come, (2 * self.onsets + self.contrasts)[:, None], -1).argmax(-1)

    def paint(
        self, images: LabelledImages, alter: Callable[[Tensor, Integers], Tensor] | None = None, device: Device = CPU
    ) -> Tensor:
        """The frames, [batch, time, channels, 2 × height, 2 × width].

        An object is the background plus its contrast times its image's departure from that image's mean.
        `alter(pictures, durations)` turns the objects' pictures into one for each frame of each one's stay.
        """
        pictures = images.luminance(self.images.ravel())
        pictures -= pictures.mean((1, 2, 3), keepdims=True)
        tiles = upload(BACKGROUND + self.contrasts.reshape(-1, 1, 1, 1) * pictures, device).clamp_(0, 1)
        sample, item, frame = self.visible().transpose(0, 2, 1).nonzero()
        shown = sample * self.images.shape[1] + item
        if alter is not None:
            tiles, shown = alter(tiles, np.bincount(shown, minlength=len(tiles))), np.arange(len(shown))

        count, (channels, height, width) = len(self.images), tiles.shape[1:]
        tiles = torch.cat([tiles, tiles.new_full((1, channels, height, width), BACKGROUND)])
        chosen = np.full((count, self.time, len(QUADRANTS)), len(tiles) - 1)
        chosen[sample, frame, self.quadrants[sample, item]] = shown
        # Each half of a line of a frame is a line of some tile.
        firsts = upload(chosen * channels * height, device).view(count, self.time, 1, 2, 1, 2)
        lines = firsts + torch.arange(channels * height, device=device).view(channels, 1, height, 1)
        memory = result_memory((lines.numel(), width), tiles)
        frames = torch.index_select(tiles.view(-1, width), 0, lines.flatten(), out=memory)
        return frames.view(count, self.time, channels, 2 * height, 2 * width)


class SceneTask:
    """A task whose answer at each frame is the class of the newest object. A subclass writes the `scene`."""

    images: LabelledImages

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        """One sequence for each of these images, which is its first object."""
        raise NotImplementedError

    def frames(self, scene: Scene, rng: np.random.Generator, device: Device = CPU) -> Tensor:
        return self.finish(scene.paint(self.images, device=device), rng)

    def finish(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        """What happens to whole frames once the objects are painted."""
        return frames

    def batch(self, which: Integers, rng: np.random.Generator, device: Device = CPU) -> Batch:
        return self._trial(which, rng, device)[1]

    def trials(self, size: int = 64, seed: int = 0, device: Device = CPU) -> Iterator[tuple[Scene, Batch]]:
        """What `batches` gives, each with its scene."""
        rng = np.random.default_rng(seed)
        return (self._trial(which, rng, device) for which in in_order(self.images, size))

    def _trial(self, which: Integers, rng: np.random.Generator, device: Device) -> tuple[Scene, Batch]:
        scene = self.scene(which, rng)
        labels = self.images.labels[np.take_along_axis(scene.images, scene.newest(), 1)]
        frames = self.frames(scene, rng, device) if self._paints_anywhere() else self.frames(scene, rng)
        return scene, Batch(upload(frames, device), upload(labels.astype(np.int64), device))

    def _paints_anywhere(self) -> bool:
        """A user's own `frames` or `finish` may count on the CPU."""
        return all(method.__module__.startswith("divnorm.") for method in (self.frames, self.finish))

    def _cast(self, which: Integers, objects: int, rng: np.random.Generator) -> Integers:
        """Each given image, followed by others drawn at random."""
        return np.column_stack([which, rng.integers(len(self.images), size=(len(which), objects - 1))])


@dataclass(frozen=True)
class TimedTask(SceneTask):
    images: LabelledImages
    time: int = 20

    def __post_init__(self) -> None:
        if not (isinstance(self.time, int | np.integer) and self.time >= 1):
            raise ValueError(f"time must be a whole number of frames, at least 1, not {self.time!r}.")


def still_frames(images: LabelledImages, quadrant: int, contrast: float) -> Tensor:
    """[images, channels, 2 × height, 2 × width]: each image alone in a frame."""
    which = np.arange(len(images))[:, None]
    zeros = np.zeros_like(which)
    return Scene(1, which, zeros + quadrant, np.full_like(which, contrast, np.float32), zeros, zeros + 1).paint(images)[
        :, 0
    ]


def quadrant_mask(quadrant: int, shape: Sequence[int]) -> Tensor:
    """[height, width], for frames whose shape ends so. Quadrants are numbered from 0 in reading order."""
    if quadrant not in QUADRANTS:
        raise ValueError(f"A quadrant is 0, 1, 2 or 3, not {quadrant!r}.")
    (row, column), (height, width) = divmod(quadrant, 2), shape[-2:]
    return (2 * torch.arange(height)[:, None] // height == row) & (2 * torch.arange(width) // width == column)


def random_contrasts(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Uniform from 0.1 to 1. The thesis starts at 0, where an object has no class."""
    return rng.uniform(0.1, 1, shape).astype(np.float32)


Whole = Integers  # SHIM
still = still_frames  # SHIM
