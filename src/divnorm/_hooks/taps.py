"""Taps, which observe or change what a layer passes on, and their application to modules that take sequences.

A torch hook would take its layer off the fused kernels. So a mechanism or a network applies its own taps, through
`call_with_taps`, and `Sequential` applies those of its layers between two kernels, through `apply_taps`.

Which taps are attached is held in a context variable, so they act only in the thread or task that attached them. What
they remember travels in the state of a stream, so its chunks give what the whole sequence would.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from divnorm._hooks.carry import Carry, StoredMemories, add_tap_memories, remove_tap_memories
from divnorm._hooks.outputs import change_activation, last_frame
from divnorm._kernels import Frames

_Setting = TypeVar("_Setting")

Respond = Callable[[Tensor, Carry], Tensor]
"""A function that runs a mechanism on a drive `[batch, time, ...]`, from the state in a carry."""
ChannelSummary = Literal["means", "magnitudes"]
"""The mean, or the mean absolute value, of each channel. A kernel can sum either as it goes."""

_serials = itertools.count(1)


class CallFilter(NamedTuple):
    """A choice among the calls of a module that runs more than once for each frame. By default it takes them all."""

    number: int | None = None
    """The one call to take, counted from 1 within the chosen place, or None for every call there."""
    places: tuple[nn.Module, ...] = ()
    """The layers of a `Sequential` that are the module or contain it, in order, if there are several."""
    place: int = 0
    """The index in `places` of the one to take."""


ALL_CALLS = CallFilter()


@dataclass
class TapMemory:
    """What a recording or an intervention knows about one call of its layer, such as how many frames have passed.

    `first_frame` and `kept` last from one chunk of a stream to the next.
    """

    call: int
    """Which of the layer's calls this is, from 1."""
    first_frame: int = 0
    """The number in its sequence of this chunk's first frame. It is negative during a `warm_up`."""
    kept: Tensor | None = None
    """Anything else that the tap wants to remember, as `[batch, ...]`."""
    channel_axis: int | None = None
    """The axis of the channels in the layer's rows, if the tap `needs_channels` and the axis is known."""
    warm_up_serial: int = 0
    """The latest `warm_up` whose frames have been subtracted from `first_frame`."""


@dataclass(eq=False)
class Tap:
    """A request to observe or change a layer, which is like a forward hook but acts in one thread and counts frames.

    `output` sees or replaces the layer's output, and `around` runs in place of a mechanism. With neither, the layer
    only has its calls counted.
    """

    layer: nn.Module
    calls: CallFilter = ALL_CALLS
    """The calls of the layer to act on."""
    output: Callable[[Frames, TapMemory], Frames] | None = None
    """A function that gets the layer's activation, and returns what the next layer will get."""
    around: Callable[[Respond, TapMemory, Tensor, Carry], Tensor] | None = None
    """A function that runs in place of a mechanism. Its first argument runs the mechanism itself."""
    summary: ChannelSummary | None = None
    """What `output` may be given in place of the activation, as maps of one unit. It must then change nothing."""
    needs_channels: bool = False
    """Whether the network must find the layer's channel axis, which may take probing."""
    remembers: bool = False
    """Whether the tap's memory must go into the state of a stream."""
    frames_seen: float = -math.inf
    """The length of the longest sequence that it has seen. A stream, which may go on, counts as endless."""
    serial: int = field(default_factory=partial(next, _serials))
    """The number by which a stream's state refers to this tap."""


@dataclass(eq=False)
class TapBlock:
    """The taps, or requests to record or change a layer's output, that one `with` block has attached, by layer."""

    taps: dict[nn.Module, list[Tap]] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)
    is_excused: bool = False
    """Whether it is no mistake if the taps never act, because `excuse_taps` said so."""
    called_inside: set[nn.Module] = field(default_factory=set)
    """The tapped modules that have been called where the block's taps act."""
    called_outside: set[nn.Module] = field(default_factory=set)
    """The tapped modules that have been called where they do not: in another thread, or with taps suspended."""


@dataclass
class _ChunkRun:
    """The bookkeeping for recordings and interventions during one forward pass of a network on a chunk of frames.

    It counts how often each layer has run, and holds what each of them remembers of earlier frames.
    """

    memories: dict[tuple[int, int], TapMemory]
    """The memories by the serial number of their tap and the number of their call."""
    is_stream: bool
    finished_calls: Counter[nn.Module]
    """How often each tapped module has run."""
    tap_calls: Counter[Tap] = field(default_factory=Counter)
    """How often each tap's layer has run at the place that the tap has chosen."""
    channel_axes: dict[nn.Module, int | None] = field(default_factory=dict)
    running: nn.Module | None = None
    """The innermost module that `call_with_taps` is running."""
    tapped_by_caller: nn.Module | None = None
    """The layer that a `Sequential` is running, and whose output it will pass to `apply_taps` itself."""


OPEN_BLOCKS: set[TapBlock] = set()
"""The blocks that are open in any thread. Unlike a context variable, `torch.compile` can see that this is empty."""
_blocks: ContextVar[tuple[TapBlock, ...]] = ContextVar("blocks", default=())
_run: ContextVar[_ChunkRun | None] = ContextVar("run", default=None)
_warm_up: ContextVar[tuple[int, int]] = ContextVar("warm_up", default=(0, 0))


@contextmanager
def open_block(taps: Iterable[Tap]) -> Iterator[TapBlock]:
    """Register requests to record or change layers (taps) in this thread or task, until the `with` block ends.

    They act after any earlier ones. Unlike `attach_taps`, this installs no torch hook.
    """
    block = TapBlock()
    for tap in taps:
        block.taps.setdefault(tap.layer, []).append(tap)
        for place in tap.calls.places:
            block.taps.setdefault(place, [])
    for module, module_taps in block.taps.items():
        if not module_taps:  # Its calls must be counted, to tell which place is running.
            module_taps.append(Tap(module))
    OPEN_BLOCKS.add(block)
    _blocks.set((*_blocks.get(), block))
    try:
        yield block
    finally:
        # A task that began in the block has a copy of the context, and may outlive the block.
        block.taps = {}
        block.cache = {}
        _blocks.set(tuple(other for other in _blocks.get() if other is not block))
        OPEN_BLOCKS.discard(block)


@contextmanager
def suspend_taps() -> Iterator[None]:
    """Turn off the recordings and interventions of this thread or task, until the `with` block ends."""
    with set_in_context(_blocks, ()), set_in_context(_run, None):
        yield


def excuse_taps() -> None:
    """Stop the active interventions from raising an error for never having acted.

    Call it when a stored result, such as a checkpoint, stands in for work that they acted on earlier.
    """
    for block in _blocks.get():
        block.is_excused = True


def warm_up(frames: int) -> AbstractContextManager[None]:
    """Return a `with` block in which interventions count the next `frames` frames of a sequence as before frame 0.

    Protocols use it for the blank frames that precede their stimuli.
    """
    return set_in_context(_warm_up, (next(_serials), frames))


@contextmanager
def set_in_context(variable: ContextVar[_Setting], value: _Setting) -> Iterator[None]:
    """Give a context variable a value until the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def taps_are_attached() -> bool:
    """Return whether any recording or intervention is active in this thread or task."""
    return bool(OPEN_BLOCKS) and bool(_blocks.get())


def taps_on(layer: nn.Module) -> list[Tap]:
    """Return the requests to record or change a layer (taps) in this thread or task, in the order in which they act."""
    return [tap for block in _blocks.get() for tap in block.taps.get(layer, ())] if OPEN_BLOCKS else []


def has_around_tap(layer: nn.Module) -> bool:
    """Return whether something, such as `freeze`, wraps each call of this mechanism, which then cannot be fused."""
    return any(tap.around for tap in taps_on(layer))


def has_output_tap(layer: nn.Module) -> bool:
    """Return whether a recording or an intervention in this thread or task needs to see the layer's output."""
    return any(tap.output for tap in taps_on(layer))


def summary_for_taps(layer: nn.Module) -> ChannelSummary | None:
    """Return "means" or "magnitudes" if all that watch a layer need only that average of each channel, or else None.

    A kernel can then sum it as it goes, and need not store the layer's whole output.
    """
    summaries = {tap.summary for tap in taps_on(layer)}
    return summaries.pop() if len(summaries) == 1 else None


def block_cache() -> dict[Any, Any]:
    """Return a dict for results that are worth keeping until the innermost recording or intervention ends."""
    return _blocks.get()[-1].cache


def channel_axes() -> dict[nn.Module, int | None]:
    """Return the dict in which a running network notes, for recordings and interventions, each layer's channel axis.

    The axis counts in the layer's output as `[batch * time, ...]`.
    """
    run = _run.get()
    return {} if run is None else run.channel_axes


def note_call(module: nn.Module) -> None:
    """Tell every recording or intervention on a module that it is being called, and whether in their own thread.

    An intervention uses that to tell a model that never ran from one that ran beyond its reach.
    """
    for block in list(OPEN_BLOCKS):
        if module in block.taps:
            calls = block.called_inside if block in _blocks.get() else block.called_outside
            calls.add(module)


def running_layer(layer: nn.Module | None, *, more_frames: bool) -> AbstractContextManager[None]:
    """Return a `with` block in which a layer's recordings and interventions are left to the network that runs it.

    With `more_frames`, the same calls will recur for later frames of the chunk, and so they are not counted yet.
    """
    run = _run.get()
    if run is None or not (more_frames or (layer is not None and taps_on(layer))):
        return nullcontext()
    run = replace(run, tapped_by_caller=layer)
    if more_frames:
        run.finished_calls = run.finished_calls.copy()
        run.tap_calls = run.tap_calls.copy()
    return set_in_context(_run, run)


def is_tapped_by_caller(layer: nn.Module) -> bool:
    """Return whether the network that is running this layer will itself apply its recordings and interventions."""
    run = _run.get()
    return run is not None and run.tapped_by_caller is layer


def taps_were_bypassed(layer: nn.Module) -> bool:
    """Return whether a layer's `forward` was called directly, and so skipped the active recordings and interventions.

    It must then run itself through `call_with_taps`.
    """
    if not taps_are_attached():
        return False
    run = _run.get()
    return run is None or run.running is not layer


def apply_taps(layer: nn.Module, frames: Frames) -> Frames:
    """Pass the output of one call of a layer through the recordings and interventions on it, and count that call."""
    run = _run.get()
    if run is None:
        return frames
    for tap, memory in _due_taps(layer, run):
        if tap.output:
            _note_length(tap, memory.first_frame + frames.time, run)
            frames = tap.output(frames, memory)
            memory.first_frame += frames.time
    count_call(layer)
    return frames


def count_call(layer: nn.Module) -> None:
    """Count one finished call of a layer that is being recorded or changed, so that `relu#2` can find the second."""
    run = _run.get()
    if run is not None:
        for tap in taps_on(layer):
            if _is_at_place(tap.calls, run):
                run.tap_calls[tap] += 1
        run.finished_calls[layer] += 1


def call_with_taps(layer: nn.Module, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Run `call`, the forward pass of a module that takes sequences, with its recordings and interventions.

    The outermost such call, and any stream inside it, takes what they remember of earlier chunks out of the state that
    it is given, and puts that into the state that it leaves.
    """
    note_call(layer)
    carry: Carry | None = options.get("carry")
    outer_run = _run.get()
    is_stream = carry is not None and carry.is_stream
    if outer_run is not None and not is_stream:
        return _call_in_run(layer, outer_run, call, arguments, options)

    stored: StoredMemories = {}
    if carry is not None:
        carry.state, stored = remove_tap_memories(carry.state)
        carry.is_stream = False  # The module may hand this carry on to a part of itself.
    if not taps_are_attached():
        return call(*arguments, **options)
    if outer_run is None:
        run = _ChunkRun(_restored_memories(stored), is_stream, Counter())
    else:
        run = _ChunkRun(_restored_memories(stored), outer_run.is_stream, outer_run.finished_calls.copy())
    output = _call_in_run(layer, run, call, arguments, options)
    if carry is not None and carry.keep_state:
        sequence = next(x for x in (*arguments, *options.values()) if isinstance(x, Tensor))
        carry.state = add_tap_memories(carry.state, _stored_memories(run, len(sequence)))
    return output


def _call_in_run(
    layer: nn.Module, run: _ChunkRun, call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Run a module within the forward pass that `run` keeps track of, and apply its recordings and interventions.

    Those on its output are skipped if the network that called it will apply them.
    """
    with set_in_context(_run, replace(run, running=layer, tapped_by_caller=None)):
        if not taps_on(layer):
            return call(*arguments, **options)
        only_last = options.pop("last", False)  # The taps need every frame.
        if has_around_tap(layer):
            call = partial(_call_around_taps, layer, run, call)
        output = call(*arguments, **options)
        if run.tapped_by_caller is not layer:
            if has_output_tap(layer):
                output = change_activation(output, lambda sequence: apply_taps(layer, Frames.of(sequence)).sequence())
            else:
                count_call(layer)
        return last_frame(output) if only_last else output


def _call_around_taps(
    layer: nn.Module, run: _ChunkRun, call: Callable[..., Tensor], /, drive: Tensor, carry: Carry | None = None
) -> Tensor:
    """Run a mechanism inside the functions that wrap its calls, such as that of `freeze`. The first is innermost."""

    def call_mechanism(drive: Tensor, carry: Carry) -> Tensor:
        return call(drive, carry=carry)

    def call_tap(tap: Tap, memory: TapMemory, inner: Respond, drive: Tensor, carry: Carry) -> Tensor:
        assert tap.around is not None
        _note_length(tap, memory.first_frame + drive.shape[1], run)
        response = tap.around(inner, memory, drive, carry)
        memory.first_frame += drive.shape[1]
        return response

    respond: Respond = call_mechanism
    for tap, memory in _due_taps(layer, run):
        if tap.around:
            respond = partial(call_tap, tap, memory, respond)
    return respond(drive, carry or Carry(keep_state=False))


def _due_taps(layer: nn.Module, run: _ChunkRun) -> list[tuple[Tap, TapMemory]]:
    """Return the requests to record or change a layer (taps) that apply to its present call, each with its memory."""
    warm_up_serial, warm_up_frames = _warm_up.get()
    due = []
    for tap in taps_on(layer):
        call = run.tap_calls[tap] + 1
        if tap.calls.number in (None, call) and _is_at_place(tap.calls, run):
            memory = run.memories.setdefault((tap.serial, call), TapMemory(call))
            memory.channel_axis = run.channel_axes.get(layer)
            if warm_up_serial and memory.warm_up_serial != warm_up_serial:
                memory.warm_up_serial = warm_up_serial
                memory.first_frame -= warm_up_frames
            due.append((tap, memory))
    return due


def _is_at_place(calls: CallFilter, run: _ChunkRun) -> bool:
    """Return whether a module that occurs several times in a `Sequential` is now running where `calls` has chosen.

    The layers of a `Sequential` run in order, so it is enough to count their finished calls.
    """
    if not calls.places:
        return True
    finished = sum(run.finished_calls[module] for module in set(calls.places))
    return finished % len(calls.places) == calls.place


def _note_length(tap: Tap, frames: int, run: _ChunkRun) -> None:
    """Note that an intervention has seen a sequence of this many frames, to check later that it reached `start`."""
    tap.frames_seen = math.inf if run.is_stream else max(tap.frames_seen, frames)


def _stored_memories(run: _ChunkRun, batch: int) -> StoredMemories:
    """Return what interventions must remember for a stream's next chunk, as tensors `[batch, ...]` for its state."""
    lasting = {tap.serial for block in _blocks.get() for taps in block.taps.values() for tap in taps if tap.remembers}
    stored: StoredMemories = {}
    for (serial, call), memory in run.memories.items():
        if serial in lasting:
            first_frames = torch.full((batch,), memory.first_frame, device="cpu")
            kept = () if memory.kept is None else (memory.kept,)
            stored[serial, call, memory.warm_up_serial] = (first_frames, *kept)
    return stored


def _restored_memories(stored: StoredMemories) -> dict[tuple[int, int], TapMemory]:
    """Read what interventions remember of earlier chunks, such as frame counts, out of a stream's state."""
    memories = {}
    for (serial, call, warm_up_serial), (first_frames, *kept) in stored.items():
        distinct = sorted(set(first_frames.tolist())) or [0]
        if len(distinct) > 1:
            raise ValueError(
                f"The sequences in this state are at different frames, {distinct[:4]}, and an intervention "
                "counts frames for a whole batch. Stream them apart."
            )
        memories[serial, call] = TapMemory(
            call, int(distinct[0]), kept[0] if kept else None, warm_up_serial=warm_up_serial
        )
    return memories
