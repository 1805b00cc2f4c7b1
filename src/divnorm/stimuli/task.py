"""A task turns labelled images into labelled sequences."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from divnorm.stimuli.images import LabelledImages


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
        """One sequence for each of these images. All chance comes from `rng`."""
        ...


def batches(task: Task, size: int = 64, seed: int = 0) -> Iterator[Batch]:
    """One sequence for each of the task's images, in order."""
    rng = np.random.default_rng(seed)
    for first in range(0, len(task.images), size):
        yield task.batch(np.arange(first, min(first + size, len(task.images))), rng)
