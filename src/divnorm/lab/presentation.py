"""Shows a model many sequences made of a few images. Where they begin alike, that part is computed once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry, map_state
from divnorm._hooks.isolation import keeping_generators
from divnorm._kernels import Frames
from divnorm.devices import as_tensor, device_of
from divnorm.lab.recorder import Model, Names, Recorder
from divnorm.lab.reductions import Reduce, check_reduce
from divnorm.temporal.names import Layer

Script = Sequence[int]
"""The number of the image at each frame."""
Recording = dict[str, Tensor]
Summarize = Callable[[str, Tensor, slice], Tensor]
"""Gives [trials, time] for a named layer's [trials, time, ...], and is told which trials those are."""

_USUAL_STRETCH = 8  # frames between two forks


class Start(NamedTuple):
    """A blank that the model has seen for some frames before each script."""

    blank: Tensor
    frames: int = 0
    state: Any = None
    """What that left in a model that streams, for one sequence. Any other model is shown the blank each time."""
    seed: int | None = None
    """Only for a model that draws noise. Scripts of one length get the same noise, so that it cancels between them."""

    def reseeded(self, key: int) -> "Start":
        """Return the same start with other noise to follow, which the key decides."""
        return self if self.seed is None else self._replace(seed=hash((self.seed, key)) % 2**32)

    def drawing_noise(self, model: Model) -> AbstractContextManager[None]:
        return nullcontext() if self.seed is None else keeping_generators(device_of(model), self.seed)

    def before(self, sequences: Tensor) -> Tensor:
        """Return [batch, time, ...] with the blank frames ahead of it."""
        blanks = self.blank.expand(len(sequences), self.frames, *self.blank.shape)
        return torch.cat([blanks, sequences], 1) if self.frames else sequences

    prepend_blank = before

    def state_for(self, sequences: int) -> Any:
        return self.state if sequences == 1 else map_state(lambda x: torch.cat([x] * sequences), self.state)


class Summarizer(Recorder):
    """Keeps one number for each frame of a layer, which may depend on the trial. No unit leaves the model's device."""

    def __init__(self, model: Model, layers: Names, summarize: Summarize) -> None:
        super().__init__(model, layers, torch.clone)
        self.summarize = summarize
        self.trials = slice(None)

    def _keep(self, layer: Layer, memory: taps.Memory, part: str, frames: Frames) -> None:
        super()._keep(layer, memory, part, Frames.of(self.summarize(layer.name, frames.sequence(), self.trials)))


def present(
    model: Model,
    images: Tensor,
    scripts: Sequence[Script],
    layers: Names,
    reduce: Reduce = "magnitude",
    *,
    last: bool = False,
) -> list[Recording]:
    """For each script, each layer's [trials, time, ...], or with `last` its [trials, ...] at the last frame.

    `images` is [trials, images, ...]: every trial plays the same scripts with images of its own. The model starts
    at rest, and nothing is subtracted.
    """
    check_reduce(reduce, by_region=False)
    images = as_tensor(images)
    if images.dim() < 2 or not images.numel():
        raise ValueError(f"images must be [trials, images, ...] and not empty, but its shape is {list(images.shape)}.")
    numbers = [list(script) for script in scripts]
    if not all(script and all(x in range(images.shape[1]) for x in script) for script in numbers):
        raise ValueError(f"Each script must be a list of one or more image numbers from 0 to {images.shape[1] - 1}.")
    numbers = [[int(x) for x in script] for script in numbers]
    return play(Recorder(model, layers, reduce), images, numbers, Start(images[0, 0]), last=last)


def play(
    recorder: Recorder, images: Tensor, scripts: Sequence[Script], start: Start, *, last: bool = False
) -> list[Recording]:
    """Do as `present` does, from any start."""
    stretch = _USUAL_STRETCH + (0 if recorder.streams else start.frames)
    count, span = recorder.shape_of_chunks(images[0, 0].numel(), stretch)
    groups = [scripts] if start.seed is None else [[script] for script in scripts]
    parts: list[list[Recording]] = []
    with recorder.running(), keeping_generators(device_of(recorder.module)):
        for first in range(0, len(images), count):
            trials = slice(first, first + count)
            if isinstance(recorder, Summarizer):
                recorder.trials = trials
            show = partial(_show, recorder, images[trials], start)
            state = start.state_for(len(images[trials])) if recorder.streams else None
            parts.append([])
            for group in groups:
                with start.reseeded(first).drawing_noise(recorder.module):
                    if recorder.streams:
                        parts[-1] += _play_forks(show, group, state, max(span // count, 20), last)
                    else:
                        parts[-1] += [_finished([show(script, Carry(wanted=False))], last) for script in group]
    return [{name: _joined([x[name] for x in own], 0) for name in own[0]} for own in zip(*parts, strict=True)]


def _show(recorder: Recorder, images: Tensor, start: Start, script: Script, carry: Carry) -> Recording:
    chunk = images[:, list(script)]
    if recorder.streams or not start.frames:
        return recorder.play(chunk, carry)
    with taps.lead_in(start.frames):
        played = recorder.play(start.before(chunk), carry)
    return {name: x[:, start.frames :] for name, x in played.items()}


def _play_forks(
    show: Callable[[Script, Carry], Recording], scripts: Sequence[Script], state: Any, span: int, last: bool
) -> list[Recording]:
    results: dict[int, Recording] = {}
    numbers = list(range(len(scripts)))
    pending: list[tuple[list[int], int, object, list[Recording]]] = [
        (group, 0, state, []) for group in _forks(scripts, numbers, 0)
    ]
    while pending:
        group, start, state, past = pending.pop()
        frames = zip(*(scripts[number][start : start + span] for number in group), strict=False)
        shared = [own[0] for own in takewhile(lambda own: len(set(own)) == 1, frames)]
        end = start + len(shared)
        unfinished = [number for number in group if len(scripts[number]) > end]
        carry = Carry(state, wanted=bool(unfinished))
        past = [*past, show(shared, carry)]
        for number in set(group) - set(unfinished):
            results[number] = _finished(past, last)
        pending += [(fork, end, carry.state, [] if last else past) for fork in _forks(scripts, unfinished, end)]
    return [results[number] for number in numbers]


def _finished(pieces: list[Recording], last: bool) -> Recording:
    return {
        name: x[:, -1].clone() if last else _joined([piece[name] for piece in pieces], 1)
        for name, x in pieces[-1].items()
    }


def _forks(scripts: Sequence[Script], numbers: list[int], frame: int) -> list[list[int]]:
    """The scripts by their image at this frame. The largest group is played last, so that few states are held."""
    forks = defaultdict(list)
    for number in numbers:
        forks[scripts[number][frame]].append(number)
    return sorted(forks.values(), key=len, reverse=True)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
