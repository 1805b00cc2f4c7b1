"""What a task is, and how to draw batches from one. A task turns labelled images into labelled sequences."""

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
    """Some sequences of frames, with the class that a network should report for them.

    Attributes
    ----------
    frames : Tensor
        `[batch, time, channels, height, width]`, from 0 to 1.
    labels : Tensor
        `[batch]` for an answer at the last frame, or `[batch, time]` for an answer at every frame.

    Examples
    --------
    >>> import divnorm as dn
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.load_dataset("digits").test)
    >>> frames, labels = next(dn.stimuli.batches(task, size=8))
    >>> frames.shape, labels.shape
    (torch.Size([8, 3, 1, 28, 28]), torch.Size([8]))
    """

    frames: Tensor
    labels: Tensor


class Task(Protocol):
    """The interface that `dn.train` and the lab need of a task: its `images`, and a method `batch`.

    A task's repr must tell it from any other task, because a checkpoint is resumed only for an equal one. A dataclass
    has such a repr.

    Examples
    --------
    This task shows each image for five frames.

    >>> from dataclasses import dataclass
    >>> import divnorm as dn
    >>> import torch
    >>> @dataclass
    ... class Stare:
    ...     images: dn.stimuli.LabelledImages
    ...
    ...     def batch(self, which, rng):
    ...         frames = torch.tensor(self.images.luminance(which))[:, None].repeat(1, 5, 1, 1, 1)
    ...         return dn.stimuli.Batch(frames, torch.tensor(self.images.labels[which]))
    >>> next(dn.stimuli.batches(Stare(dn.stimuli.load_dataset("digits").test))).frames.shape
    torch.Size([64, 5, 1, 28, 28])
    """

    @property
    def images(self) -> LabelledImages:
        """The images from which the task makes its sequences."""
        ...

    def batch(self, which: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """Make one sequence for each of some images. The method may also take a `device` on which to make them.

        Parameters
        ----------
        which : numpy.ndarray
            The indices of the images, `[batch]`.
        rng : numpy.random.Generator
            All randomness must come from this generator.

        Returns
        -------
        Batch
            The frames and their labels.
        """
        ...


def batches(
    task: Task, size: int = 64, seed: int = 0, count: int | None = None, device: Device = CPU
) -> Iterator[Batch]:
    """Go through a task's images in order, and make one sequence for each.

    Parameters
    ----------
    task : Task
        The task that makes the sequences.
    size : int
        The number of sequences in a batch. The last batch may be smaller.
    seed : int
        The seed that decides everything random in the sequences.
    count : int, optional
        Use only this many images, from the start. By default all are used.
    device : torch.device or str
        The device on which to put the batches.

    Returns
    -------
    iterator of Batch
        The batches, each of which is made when it is needed.

    Examples
    --------
    >>> import divnorm as dn
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.load_dataset("digits").test)
    >>> [len(batch.labels) for batch in dn.stimuli.batches(task, size=40, count=100)]
    [40, 40, 20]
    """
    if count is not None and count < 1:
        raise ValueError(f"`count` must be at least 1, not {count}.")
    rng = np.random.default_rng(seed)
    return (batch_on(device, task, which, rng) for which in index_batches(len(task.images[:count]), size))


def batch_on(device: Device, task: Task, which: NDArray[np.int64], rng: np.random.Generator) -> Batch:
    """Make one batch of a task on a device, with the same random numbers as on the CPU.

    Parameters
    ----------
    device : torch.device or str
        The device for the batch. If the task's `batch` takes no `device`, its result is moved there.
    task : Task
        The task that makes the sequences.
    which : numpy.ndarray
        The indices of the images, `[batch]`.
    rng : numpy.random.Generator
        The source of all randomness.

    Returns
    -------
    Batch
        One sequence for each index, with its labels.

    Examples
    --------
    >>> import divnorm as dn
    >>> import numpy as np
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.load_dataset("digits").test)
    >>> dn.stimuli.batch_on("cpu", task, np.array([3, 7]), np.random.default_rng(0)).frames.shape
    torch.Size([2, 3, 1, 28, 28])
    """
    options = {"device": device} if "device" in signature(task.batch).parameters else {}
    frames, labels = task.batch(which, rng, **options)
    return Batch(upload(frames, device), upload(labels, device))


def index_batches(count: int, size: int) -> Iterator[NDArray[np.int64]]:
    """Return the indices from 0 up to `count` in order, as arrays of at most `size`."""
    if size < 1:
        raise ValueError(f"A batch's size must be at least 1, not {size}.")
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def gaussian_noise(shape: tuple[int, ...], deviation: float, rng: np.random.Generator) -> Tensor:
    """Return Gaussian noise with a standard deviation, seeded from `rng`.

    Torch draws it, because that is faster than NumPy. It does so on the CPU, because a GPU would give other numbers.
    """
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 63)))
    return torch.empty(shape, dtype=torch.float32, device="cpu").normal_(0, deviation, generator=generator)
