"""The audit's probes of what a network answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from divnorm.devices import CPU, Device
from divnorm.lab.behaviour import Accuracy, accuracy
from divnorm.lab.fields import trace_fields
from divnorm.lab.interventions import swap
from divnorm.lab.presentation import present
from divnorm.stimuli import Batch, LabelledImages, NoiseTask, SceneTask, Task, TwoObjectProbe, batch_on, batches, scenes
from divnorm.temporal.names import OUTPUT

_ONSET = 8
_ROUND = ((0, 0), (0, 1), (1, 1), (1, 0))  # any two of these are one pixel apart


class Behaviour(NamedTuple):
    """Accuracy on the task, as it is and with less of its input repeated."""

    task: Accuracy
    jittered: Accuracy
    """With each frame a pixel away from the three before it."""
    fresh: Accuracy
    """At the last frame, when the earlier ones are drawn anew."""
    rested: Accuracy
    """At the last frame, when the earlier ones are blank, so that there is nothing to adapt to."""
    baseline: Accuracy | None
    """That of a network trained without adaptation, on the fresh sequences."""


class Contest(NamedTuple):
    """When a new image joins an old one, the shares of answers that name each."""

    new: float
    old: float


def behaviour(model: nn.Module, task: Task, baseline: nn.Module | None, sequences: int, seed: int) -> Behaviour:
    fresh = replace(task, fresh=True) if isinstance(task, NoiseTask) else _OthersPast(task)
    tasks: tuple[Task, ...] = task, _Jittered(task), fresh, _BlankPast(task)
    usual, jittered, anew, rested = (accuracy(model, own, seed, sequences) for own in tasks)
    return Behaviour(
        usual, jittered, anew, rested, None if baseline is None else accuracy(baseline, fresh, seed, sequences)
    )


def blanks_for(task: Task, frames: Tensor) -> Tensor:
    """A uniform frame for each of [batch, ...]: the task's background, or else that frame's mean."""
    if isinstance(task, SceneTask):
        return torch.full_like(frames, scenes.BACKGROUND)
    return frames.reshape(len(frames), -1).mean(1).view(-1, *[1] * (frames.dim() - 1)).expand_as(frames)


def contests(
    model: nn.Module, task: Task, layers: Sequence[str], sequences: int, seed: int
) -> tuple[Contest | None, dict[str, Contest]]:
    """Without a swap, and with one in each layer that has units centred on each image.

    An answer names an image if it is what the network says to that image alone, so no labels are needed. The
    swap is over all channels together, since one by channel would also exchange the images' features.
    """
    both, old, new = _two_images(task, sequences, seed)
    blanks = blanks_for(task, both)
    images = torch.stack([both, torch.where(new, blanks, both), torch.where(old, blanks, both)], 1)

    def answers(*scripts: list[int]) -> list[Tensor]:
        return [own[OUTPUT].argmax(-1) for own in present(model, images, scripts, OUTPUT, None, last=True)]

    to_old, to_new = answers([1, 1], [2, 2])
    if not (differ := to_old != to_new).any():
        return None, {}

    def contest() -> Contest:
        (given,) = answers([1] * _ONSET + [0, 0])
        return Contest(*(float((given == alone)[differ].double().mean()) for alone in (to_new, to_old)))

    swapped = {}
    for name, fields in trace_fields(model, images, {"old": old, "new": new}, layers)[0].items():
        if all(units.any() for units in fields.values()):
            with swap(model, name, fields["old"], fields["new"], by_channel=False, start=_ONSET):
                swapped[name] = contest()
    return contest(), swapped


def _two_images(task: Task, count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Frames that show two images, and the masks of those: two objects, or else the halves of two of the task's."""
    if isinstance(task, SceneTask):
        both = next(batches(TwoObjectProbe(task.images, 1, onset=0, contrasts=(0.7, 0.7)), count, seed)).frames[:, 0]
        old, new = (scenes.quadrant_mask(x, both.shape) for x in (scenes.TOP_LEFT, scenes.BOTTOM_RIGHT))
        return both, old, new
    frames = next(batches(task, count, seed)).frames[:, -1]
    left = torch.arange(frames.shape[-1]) < frames.shape[-1] / 2
    return torch.where(left, frames, frames.roll(1, 0)), left, ~left


@dataclass(frozen=True)
class _Altered:
    task: Task

    @property
    def images(self) -> LabelledImages:
        return self.task.images


class _Jittered(_Altered):
    def batch(self, which: scenes.Whole, rng: np.random.Generator, device: Device = CPU) -> Batch:
        frames, labels = batch_on(device, self.task, which, rng)
        axes = tuple(range(1, frames.dim() - 1))[-2:]
        moved = [x.roll(_ROUND[age % 4][-len(axes) :], axes) for age, x in enumerate(frames.unbind(1)[::-1])]
        return Batch(torch.stack(moved[::-1], 1), labels)


class _OthersPast(_Altered):
    def batch(self, which: scenes.Whole, rng: np.random.Generator, device: Device = CPU) -> Batch:
        frames, labels = batch_on(device, self.task, which, rng)
        others = batch_on(device, self.task, rng.integers(len(self.images), size=len(which)), rng).frames
        return _after(others, Batch(frames, labels))


class _BlankPast(_Altered):
    def batch(self, which: scenes.Whole, rng: np.random.Generator, device: Device = CPU) -> Batch:
        batch = batch_on(device, self.task, which, rng)
        return _after(blanks_for(self.task, batch.frames[:, -1])[:, None].expand_as(batch.frames), batch)


def _after(past: Tensor, batch: Batch) -> Batch:
    """The batch's last frame and its answer, after another past."""
    return Batch(torch.cat([past[:, :-1], batch.frames[:, -1:]], 1), batch.labels.reshape(len(past), -1)[:, -1])
