"""Shows a model many sequences made of a few images. Where sequences begin alike, that part is computed once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from divnorm._hooks import Carry, TapMemory, fork_rng, map_state, warm_up
from divnorm._kernels import Frames
from divnorm.devices import as_tensor, device_of
from divnorm.lab.recorder import Recorder, Reduce, SequenceModel, check_reduce, concat
from divnorm.temporal.names import Layer, LayerNames

Script = Sequence[int]
"""The number of the image to show at each frame."""
Recording = dict[str, Tensor]
"""Each layer's responses to one script, by the layer's name."""
Summarize = Callable[[str, Tensor, slice], Tensor]
"""A function that reduces a named layer's `[trials, time, ...]` to `[trials, time]`, given which trials those are."""

_USUAL_CHUNK = 8  # Scripts typically share about this many frames before they differ again.
_SHORTEST_CHUNK_LIMIT = 20  # A chunk may always have this many frames, however many trials it holds.


class Start(NamedTuple):
    """The condition from which a model starts each sequence: it has seen a blank for some frames, by default none."""

    blank: Tensor
    """The blank, as one frame."""
    frames: int = 0
    """The number of frames for which the blank was shown."""
    state: Any = None
    """The state that this left in a model that streams, for one sequence. Any other model sees the blank each time."""
    seed: int | None = None
    """The seed of a noisy model's noise. Scripts of one length get the same noise, so that it cancels between them."""

    def reseeded(self, key: int) -> "Start":
        """Return a copy of this starting condition in which a noisy model draws other noise, decided by `key`."""
        return self if self.seed is None else self._replace(seed=hash((self.seed, key)) % 2**32)

    def drawing_noise(self, model: SequenceModel) -> AbstractContextManager[None]:
        """Return a `with` block in which the model draws its noise from this starting condition's seed, if any."""
        return nullcontext() if self.seed is None else fork_rng(device_of(model), self.seed)

    def prepend_blank(self, sequences: Tensor) -> Tensor:
        """Return sequences `[batch, time, ...]` with the blank frames ahead of them."""
        blanks = self.blank.expand(len(sequences), self.frames, *self.blank.shape)
        return torch.cat([blanks, sequences], 1) if self.frames else sequences

    def state_for(self, sequences: int) -> Any:
        """Return the state after the blank, repeated for a batch of this many sequences."""
        return self.state if sequences == 1 else map_state(lambda x: torch.cat([x] * sequences), self.state)


class Summarizer(Recorder):
    """A recorder that keeps one number for each trial and frame of a layer, computed on the model's device."""

    def __init__(self, model: SequenceModel, layers: LayerNames | None, summarize: Summarize) -> None:
        super().__init__(model, layers, torch.clone)
        self.summarize = summarize
        self.trials = slice(None)
        """The trials that are being shown."""

    def _keep(self, layer: Layer, memory: TapMemory, suffix: str, frames: Frames) -> None:
        super()._keep(layer, memory, suffix, Frames.of(self.summarize(layer.name, frames.sequence(), self.trials)))


def present(
    model: SequenceModel,
    images: Tensor | ArrayLike,
    scripts: Sequence[Script],
    layers: LayerNames | None,
    reduce: Reduce = "magnitude",
    *,
    last: bool = False,
) -> list[Recording]:
    """Show a model several sequences that are made of a few images, and return its layers' responses to each.

    Use it to write a protocol of your own. Where scripts begin alike, that part is computed only once. The model
    starts each script from rest, and no baseline is subtracted.

    Parameters
    ----------
    model : torch.nn.Module or callable
        Anything that takes `[batch, time, ...]`.
    images : Tensor or array
        The images, `[trials, images, ...]`. Every trial plays the same scripts with images of its own.
    scripts : list of list of int
        For each sequence, the number of the image to show at each frame. They may differ in length.
    layers : str, list of str or None
        Names or patterns, as for `dn.record`. None means every mechanism.
    reduce : str, callable or None
        What to keep of each frame, as for `dn.record`. By default it is the mean magnitude of the units.
    last : bool
        Whether to keep only the last frame of each script.

    Returns
    -------
    list of dict of str to Tensor
        For each script, each layer's responses as `[trials, time, ...]`, or with `last` as `[trials, ...]`.

    Examples
    --------
    Image 1 gets a smaller response after itself than after a blank, which is image 0.

    >>> import torch
    >>> import divnorm as dn
    >>> images = torch.stack([torch.zeros(3), torch.ones(3)])[None]
    >>> layer = dn.Additive(alpha=0.5, beta=0.8)
    >>> responses = dn.lab.present(layer, images, [[0, 1], [1, 1]], "output", last=True)
    >>> [round(response["output"].item(), 2) for response in responses]
    [1.0, 0.6]
    """
    check_reduce(reduce)
    images = as_tensor(images)
    if images.dim() < 2 or not images.numel():
        raise ValueError(f"`images` must be [trials, images, ...] and not empty, but has shape {list(images.shape)}.")
    scripts = [list(script) for script in scripts]
    if not all(script and all(number in range(images.shape[1]) for number in script) for script in scripts):
        raise ValueError(f"Each script must be a list of one or more image numbers from 0 to {images.shape[1] - 1}.")
    scripts = [[int(number) for number in script] for script in scripts]
    recorder = Recorder(model, layers, reduce)
    recorder.check_time_axis(images[0, 0])
    return play(recorder, images, scripts, Start(images[0, 0]), last=last)


def play(
    recorder: Recorder, images: Tensor, scripts: Sequence[Script], start: Start, *, last: bool = False
) -> list[Recording]:
    """Show sequences of `images`, `[trials, images, ...]`, and return each layer's responses to each sequence.

    Each of the `scripts` lists the number of the image at each frame. This is `present` with any recorder, and from any
    starting condition.
    """
    usual_length = _USUAL_CHUNK if recorder.streams else _USUAL_CHUNK + start.frames
    group_size, most_frames = recorder.chunk_shape(images[0, 0].numel(), usual_length)
    # Scripts that shared a beginning would not get the same noise after it.
    script_sets = [scripts] if start.seed is None else [[script] for script in scripts]
    groups: list[list[Recording]] = []
    with recorder.running(), fork_rng(device_of(recorder.module)):
        longest = max(scripts, key=len, default=[0])
        if len(images) > group_size and recorder.mixes_sequences(images[0, list(longest)]):
            group_size = len(images)
        chunk_length = max(most_frames // group_size, _SHORTEST_CHUNK_LIMIT)
        for first in range(0, len(images), group_size):
            trials = slice(first, first + group_size)
            if isinstance(recorder, Summarizer):
                recorder.trials = trials
            show = partial(_show, recorder, images[trials], start)
            state = start.state_for(len(images[trials])) if recorder.streams else None
            recordings = []
            for script_set in script_sets:
                with start.reseeded(first).drawing_noise(recorder.module):
                    if recorder.streams:
                        recordings += _play_tree(show, script_set, state, chunk_length, last)
                    else:
                        recordings += [_join([show(script, Carry(keep_state=False))], last) for script in script_set]
            groups.append(recordings)
    by_script = zip(*groups, strict=True)
    return [{name: concat([part[name] for part in parts], 0) for name in parts[0]} for parts in by_script]


def _show(recorder: Recorder, images: Tensor, start: Start, script: Script, carry: Carry) -> Recording:
    """Show the images that `script` numbers, one in each frame, and return each layer's responses.

    A model that cannot stream first sees the blank frames of `start`, which are not recorded.
    """
    chunk = images[:, list(script)]
    if recorder.streams or not start.frames:
        return recorder.play(chunk, carry)
    with warm_up(start.frames):
        recording = recorder.play(start.prepend_blank(chunk), carry)
    return {name: responses[:, start.frames :] for name, responses in recording.items()}


class _Branch(NamedTuple):
    """A group of image sequences that are the same up to and including `frame`, which is the next to be shown."""

    numbers: list[int]
    """The scripts' places in the list of all scripts."""
    frame: int
    state: Any
    """The model's state before that frame."""
    past: list[Recording]
    """The recordings of the chunks before that frame."""


def _play_tree(
    show: Callable[[Script, Carry], Recording], scripts: Sequence[Script], state: Any, chunk_length: int, last: bool
) -> list[Recording]:
    """Stream each sequence of image numbers in `scripts` from the model's `state`, and return the responses to each.

    A beginning that several share is shown once, and the state that it leaves is used for all of them.
    """
    results: dict[int, Recording] = {}
    numbers = list(range(len(scripts)))
    pending = [_Branch(group, 0, state, []) for group in _group_by_image(scripts, numbers, 0)]
    while pending:
        branch = pending.pop()
        upcoming = [scripts[number][branch.frame : branch.frame + chunk_length] for number in branch.numbers]
        shared = [shown[0] for shown in takewhile(lambda shown: len(set(shown)) == 1, zip(*upcoming, strict=False))]
        end = branch.frame + len(shared)
        unfinished = [number for number in branch.numbers if len(scripts[number]) > end]
        carry = Carry(branch.state, keep_state=bool(unfinished))
        past = [*branch.past, show(shared, carry)]
        for number in set(branch.numbers) - set(unfinished):
            results[number] = _join(past, last)
        for group in _group_by_image(scripts, unfinished, end):
            pending.append(_Branch(group, end, carry.state, [] if last else past))
    return [results[number] for number in numbers]


def _group_by_image(scripts: Sequence[Script], numbers: list[int], frame: int) -> list[list[int]]:
    """Group the sequences with these `numbers` by the image that they show at a frame.

    The largest group comes first, to be played last, so that fewer model states are kept at once.
    """
    groups = defaultdict(list)
    for number in numbers:
        groups[scripts[number][frame]].append(number)
    return sorted(groups.values(), key=len, reverse=True)


def _join(chunks: list[Recording], last: bool) -> Recording:
    """Join each layer's responses to consecutive chunks of a sequence along time, or keep only the `last` frame."""
    if last:
        return {name: responses[:, -1].clone() for name, responses in chunks[-1].items()}
    return {name: concat([chunk[name] for chunk in chunks], 1) for name in chunks[-1]}
