"""A task turns labelled images into labelled sequences."""

from collections.abc import Iterator
from inspect import signature
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm.data.labelled_images import LabelledImages
from divnorm.devices import CPU, Device, upload


class Batch(NamedTuple):
    frames: Tensor
    """[batch, time, channels, height, width], from 0 to 1."""
    labels: Tensor
    """[batch] for an answer at the last frame, or [batch, time] for one at every frame."""


class Task(Protocol):
    """Its repr must tell it from any other task, since a checkpoint is only resumed for an equal one."""

    @property
    def images(self) -> LabelledImages: ...

    def batch(self, which: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """One sequence for each of these images. All chance comes from `rng`.

        It may also take a `device`, on which to make them.
        """
        ...


def batch_on(device: Device, task: Task, which: NDArray[np.int64], rng: np.random.Generator) -> Batch:
    """`task.batch` on a device, with the same chance as on the CPU. That of a task with no `device` is moved there."""
    options = {"device": device} if "device" in signature(task.batch).parameters else {}
    return Batch(*(upload(part, device) for part in task.batch(which, rng, **options)))


def batches(
    task: Task, size: int = 64, seed: int = 0, count: int | None = None, device: Device = CPU
) -> Iterator[Batch]:
    """One sequence for each of the task's images, or for the first `count`, in order."""
    if count is not None and count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    rng = np.random.default_rng(seed)
    return (batch_on(device, task, which, rng) for which in in_order(task.images[:count], size))


def in_order(images: LabelledImages, size: int) -> Iterator[NDArray[np.int64]]:
    """The numbers of all the images, `size` at a time."""
    if size < 1:
        raise ValueError(f"A batch's size must be at least 1, not {size}.")
    return (np.arange(first, min(first + size, len(images))) for first in range(0, len(images), size))


def normal(shape: tuple[int, ...], deviation: float, rng: np.random.Generator) -> Tensor:
    """Gaussian noise decided by `rng`. Torch draws it faster than NumPy does. A GPU's would be other numbers."""
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 63)))
    return torch.empty(shape, dtype=torch.float32, device="cpu").normal_(0, deviation, generator=generator)
