"""Shows a model many sequences made of a few images. Where they begin alike, that part is computed once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from divnorm.lab.recorder import Model, Names, Recorder
from divnorm.lab.reductions import Reduce
from divnorm.temporal.carry import Carry

Script = Sequence[int]
"""The number of the image at each frame."""
Recording = dict[str, Tensor]

_USUAL_STRETCH = 8  # frames between two forks
_LONGEST_LAG = 256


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

    `images` is [trials, images, ...]: every trial plays the same scripts with images of its own.
    """
    recorder = Recorder(model, layers, reduce)
    trials, span = recorder.shape_of_chunks(images[0, 0].numel(), _USUAL_STRETCH)
    with recorder.running():
        parts = [_play_all(recorder, some, scripts, max(span // trials, 20), last) for some in images.split(trials)]
    return [{name: _joined([x[name] for x in own], 0) for name in own[0]} for own in zip(*parts, strict=True)]


def lags(model: Model, image: Tensor, blank: Tensor, layers: Names) -> dict[str, int]:
    """The frames until each layer tells an image from a blank, or 0 if it never does."""
    found: dict[str, int | None] = {}
    for frames in 1, 8, _LONGEST_LAG:
        shown, rested = present(model, torch.stack([image, blank])[None], [[0] * frames, [1] * frames], layers)
        differ = {name: (x[0] != rested[name][0]).nonzero() for name, x in shown.items()}
        found = {name: int(x[0]) if len(x) else None for name, x in differ.items()}
        if None not in found.values():
            break
    return {name: lag or 0 for name, lag in found.items()}


def present_aligned(
    model: Model, images: Tensor, scripts: Sequence[Script], late: dict[str, int], blank: int, **options: Any
) -> list[Recording]:
    """As `present`, with each layer's recording moved back by its `lags`. The image `blank` fills that time."""
    results: list[Recording] = [dict.fromkeys(late, images) for _ in scripts]
    for lag in set(late.values()):
        longer, layers = [[*x, *[blank] * lag] for x in scripts], [name for name in late if late[name] == lag]
        for result, shown in zip(results, present(model, images, longer, layers, **options), strict=True):
            result |= {name: x if options.get("last") else x[:, lag:] for name, x in shown.items()}
    return results


def _play_all(recorder: Recorder, images: Tensor, scripts: Sequence[Script], span: int, last: bool) -> list[Recording]:
    results: dict[int, Recording] = {}
    numbers = list(range(len(scripts)))
    groups = _forks(scripts, numbers, 0) if recorder.streams else [[number] for number in numbers]
    pending: list[tuple[list[int], int, object, list[Recording]]] = [(group, 0, None, []) for group in groups]
    while pending:
        group, start, state, past = pending.pop()
        frames = zip(*(scripts[number][start:] for number in group), strict=False)
        shared = [own[0] for own in takewhile(lambda own: len(set(own)) == 1, frames)]
        shared = shared[:span] if recorder.streams else shared
        end = start + len(shared)
        unfinished = [number for number in group if len(scripts[number]) > end]
        carry = Carry(state, wanted=bool(unfinished))
        played = recorder.play(images[:, shared], carry)
        for number in set(group) - set(unfinished):
            results[number] = {
                name: x[:, -1].clone() if last else _joined([*(earlier[name] for earlier in past), x], 1)
                for name, x in played.items()
            }
        pending += [
            (fork, end, carry.state, [] if last else [*past, played]) for fork in _forks(scripts, unfinished, end)
        ]
    return [results[number] for number in numbers]


def _forks(scripts: Sequence[Script], numbers: list[int], frame: int) -> list[list[int]]:
    """The scripts by their image at this frame. The largest group is played last, so that few states are held."""
    forks = defaultdict(list)
    for number in numbers:
        forks[scripts[number][frame]].append(number)
    return sorted(forks.values(), key=len, reverse=True)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
