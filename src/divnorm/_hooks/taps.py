"""Taps watch or change what a layer passes on. `record`, the interventions and `adapt` all work through them.

A tap acts only in the thread or task that attached it, and what it remembers travels in the stream's state.

A torch hook would take its layer off the kernels. So a network runs the taps of its own layers itself, between two
kernels. Only for a module that other people's code calls does a hook step in.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from divnorm._hooks import hooking
from divnorm._hooks.carry import Carry, Memories, split_memories, with_memories
from divnorm._hooks.layouts import Layout
from divnorm._hooks.outputs import change_activation, last_frame
from divnorm._kernels import Frames, compat

Respond = Callable[[Tensor, Carry], Tensor]
_Value = TypeVar("_Value")

SITE = "_adapted_as"
"""The attribute that marks a module which a mechanism follows, and holds its name."""

_serials = itertools.count(1)


@dataclass
class Memory:
    """What a tap knows of one call of its layer. `seen` and `kept` last from one chunk of a sequence to the next."""

    call: int
    """Which call this is, from 1, if the layer runs at several places."""
    seen: int = 0
    """The number of the first frame of this chunk. It is negative during a `lead_in`."""
    kept: Tensor | None = None
    """Anything else, as [batch, ...]."""
    channel_axis: int | None = None
    """The axis of the channels in the layer's [frames, ...], if the tap `needs_channels` and anything tells."""
    lead_in: int = 0
    """The serial number of the last `lead_in` that `seen` allows for."""


@dataclass(eq=False)
class Tap:
    layer: nn.Module
    call: int | None = None
    """The one call to act on, or None for all."""
    output: Callable[[Frames, Memory], Frames] | None = None
    """Gives what the next layer will get."""
    around: Callable[[Respond, Memory, Tensor, Carry], Tensor] | None = None
    """Stands in for a mechanism, given the way to call it."""
    probe: Callable[[tuple[Any, ...], bool], Callable[[Any], None]] | None = None
    """Sees a call's arguments and whether it skips the hooks, and returns a function that sees its output."""
    content_with: Literal["means", "magnitudes"] | None = None
    """Set if `output` changes nothing, and would do as well with each channel's mean, as a map of one unit."""
    needs_channels: bool = False
    remembers: bool = False
    """Whether its `Memory` must go into the state of a stream."""
    has_run: bool = False
    serial: int = field(default_factory=partial(next, _serials))


@dataclass
class Fold:
    """One call of other people's code, on [batch × time, ...]."""

    batch: int
    time: int
    own: nn.Module | None = None
    """The layer whose output its network will tap."""
    layouts: Mapping[nn.Module, Mapping[int, Layout]] = field(default_factory=dict)
    """Those of the inner modules that have taps, by call."""
    sites: Mapping[nn.Module, Tap] = field(default_factory=dict)
    """The taps of an adapted network, which act before any others."""
    is_probe: bool = False
    calls: Counter[nn.Module] = field(default_factory=Counter)
    entered: set[nn.Module] = field(default_factory=set)
    overwritten: dict[nn.Module, Tensor] = field(default_factory=dict)
    watchers: dict[nn.Module, list[Callable[[Any], None]]] = field(default_factory=dict)


@dataclass(eq=False)
class _Block:
    taps: dict[nn.Module, list[Tap]] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)


@dataclass
class _Pass:
    """One chunk's way through the outermost module that takes sequences."""

    memories: dict[tuple[int, int], Memory]
    calls: Counter[nn.Module] = field(default_factory=Counter)
    channel_axes: dict[nn.Module, int | None] = field(default_factory=dict)
    inside: nn.Module | None = None


OPEN: set[int] = set()
"""Empty unless some thread has taps attached. Unlike the context, `torch.compile` can read this."""
_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())
_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)
_fold: ContextVar[Fold | None] = ContextVar("fold", default=None)
_lead_in: ContextVar[tuple[int, int]] = ContextVar("lead_in", default=(0, 0))


@contextmanager
def attached(taps: Iterable[Tap]) -> Iterator[None]:
    """Within the block, and in this context alone, these act after any that were attached before."""
    block = _Block()
    for tap in taps:
        block.taps.setdefault(tap.layer, []).append(tap)
    with ExitStack() as stack:
        for layer in block.taps:
            if not getattr(layer, "runs_own_taps", False):
                stack.enter_context(hooking.installed(layer, _add_hook))
        OPEN.add(id(block))
        _blocks.set((*_blocks.get(), block))
        try:
            yield
        finally:
            block.taps = {}  # a task that began in the block has a copy of the context, and may live on
            block.cache = {}
            _blocks.set(tuple(other for other in _blocks.get() if other is not block))
            OPEN.discard(id(block))


@contextmanager
def suspended() -> Iterator[None]:
    """Within the block, the taps that are attached in this context do nothing."""
    with _setting(_blocks, ()), _setting(_pass, None), _setting(_fold, None):
        yield


def lead_in(frames: int) -> AbstractContextManager[None]:
    """Within the block, the next so many frames of each stream come before its frame 0."""
    return _setting(_lead_in, (next(_serials), frames))


def are_attached() -> bool:
    return bool(OPEN) and bool(_blocks.get())


def on(layer: nn.Module) -> list[Tap]:
    """Return the layer's taps in this context, in the order in which they act."""
    return [tap for block in _blocks.get() for tap in block.taps.get(layer, ())] if OPEN else []


def block_cache() -> dict[Any, Any]:
    """Return a place for findings that are worth keeping until the innermost block ends."""
    return _blocks.get()[-1].cache


def stands_in_for(layer: nn.Module) -> bool:
    return any(tap.around for tap in on(layer))


def content_with(layer: nn.Module) -> str | None:
    """What would do for all of a layer's taps in place of its output, if anything."""
    wishes = {tap.content_with for tap in on(layer)}
    return wishes.pop() if len(wishes) == 1 else None


def channel_axes() -> dict[nn.Module, int | None]:
    """Return the table in which networks note, for the taps, where each layer has its channels."""
    now = _pass.get()
    return {} if now is None else now.channel_axes


def tap_output(layer: nn.Module, frames: Frames) -> Frames:
    """Pass one call's output through the layer's taps."""
    if (now := _pass.get()) is not None:
        for tap, memory in _due(layer, now):
            if tap.output:
                frames = tap.output(frames, memory)
                memory.seen += frames.time
        now.calls[layer] += 1
    return frames


def is_bypassed(layer: nn.Module) -> bool:
    """Return whether the layer's `forward` was called directly, and must still go `through` its taps."""
    return are_attached() and ((now := _pass.get()) is None or now.inside is not layer)


def through(layer: nn.Module, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a module that takes sequences, with its taps."""
    carry: Carry | None = options.get("carry")
    outer = None if carry is not None and carry.is_stream else _pass.get()
    stored: Memories = {}
    if outer is None and carry is not None:
        carry.state, stored = split_memories(carry.state)
        carry.is_stream = False  # the module may hand this carry on to a part of itself
    if not are_attached():
        return call(*arguments, **options)

    now = replace(outer or _Pass(_recalled(stored)), inside=layer)
    is_tapped_by_caller = (fold := _fold.get()) is not None and fold.own is layer
    with _setting(_pass, now), _setting(_fold, None):
        if not on(layer):
            output = call(*arguments, **options)
        else:
            last = options.pop("last", False)
            respond = partial(_around, layer, now, call) if stands_in_for(layer) else call
            output = respond(*arguments, **options)
            if not is_tapped_by_caller:
                output = change_activation(output, partial(_tapped_sequence, layer))
            output = last_frame(output) if last else output
    if outer is None and carry is not None and carry.wanted:
        sequence = next(x for x in (*arguments, *options.values()) if isinstance(x, Tensor))
        carry.state = with_memories(carry.state, _stored(now, len(sequence)))
    return output


def folded(
    batch: int,
    time: int,
    own: nn.Module | None = None,
    *,
    more: bool = False,
    more_frames: bool = False,
    **details: Any,
) -> AbstractContextManager[None]:
    """Within the block, ordinary modules get [batch × time, ...]. If `more` frames follow, the same calls recur.

    The `details` are the other fields of `Fold`.
    """
    if not details.get("sites") and not details.get("is_probe") and not are_attached():
        return nullcontext()
    return _folding(Fold(batch, time, own, **details), more or more_frames)


def mark_site(module: nn.Module, name: str, layouts: Iterable[Layout]) -> None:
    """Hook a module for good, so that it is an error to run it without the tap that adapts it."""
    _add_hook(module)
    _add_pre_hook(module)
    if any(layout.skips_hooks for layout in layouts):
        _add_relay(module)
    setattr(module, SITE, name)


def before(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The pre-hook of a module that is a site, works in place, or is also called by its `forward`."""
    fold = _fold.get()
    if fold is not None:
        fold.entered.add(layer)
    return _enter(layer, arguments, fold, skips_hooks=False)


def hook(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
    """The hook of every ordinary module that has a tap."""
    fold, taps = _fold.get(), on(layer)
    if fold is not None and fold.own is layer:
        return output
    if fold is not None and fold.is_probe:
        for watcher in fold.watchers.pop(layer, ()):
            watcher(output)
        return output
    site = None if fold is None else fold.sites.get(layer)
    if site is None and not any(tap.output for tap in taps):
        for tap in taps:
            tap.has_run = True
        return output
    if fold is None or layer not in fold.layouts:
        raise TypeError(
            f"Nothing tells which axis of this {type(layer).__name__}'s output is time. Choose a mechanism, or "
            "a layer within a dn.Sequential or a model from dn.adapt."
        )

    fold.calls[layer] += 1
    changed = change_activation(output, partial(_tapped_rows, layer, fold, site, bool(taps)))
    target = fold.overwritten.pop(layer, None)
    if target is None or output is not arguments[0]:
        return changed
    return target.copy_(changed)  # which costs nothing if it is there already


class _Relay:
    """Stands in for a module's `forward`, and runs the hooks above if the caller has skipped them."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.replaced = vars(layer).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.layer).forward.__get__(self.layer)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        fold = _fold.get()
        if fold is not None and self.layer in fold.entered:
            fold.entered.remove(self.layer)
            return self.__wrapped__(*arguments, **options)
        arguments = _enter(self.layer, arguments, fold, skips_hooks=True)
        output = self.__wrapped__(*arguments, **options)
        return output if fold is None else hook(self.layer, arguments, output)


def _enter(layer: nn.Module, arguments: tuple[Any, ...], fold: Fold | None, *, skips_hooks: bool) -> tuple[Any, ...]:
    if fold is not None and fold.is_probe:
        fold.watchers[layer] = [tap.probe(arguments, skips_hooks) for tap in on(layer) if tap.probe]
        return arguments
    if SITE in vars(layer) and (fold is None or layer not in fold.sites):
        raise RuntimeError(
            f"{getattr(layer, SITE)} adapts, and was called outside its network, or in another thread. Call what "
            "dn.adapt returned, and turn gradient checkpointing off."
        )
    layout = None if fold is None else fold.layouts.get(layer, {}).get(fold.calls[layer] + 1)
    if fold is None or layout is None or not layout.in_place or not arguments:
        return arguments
    # The caller of an in-place module may ignore what it returns, so the result must go into its input.
    fold.overwritten[layer] = arguments[0]
    if torch.is_grad_enabled():  # the backward pass needs what the module itself made
        return arguments[0].clone(), *arguments[1:]
    return arguments


def _tapped_rows(layer: nn.Module, fold: Fold, site: Tap | None, has_taps: bool, activation: Tensor) -> Tensor:
    call = fold.calls[layer]
    name = getattr(layer, SITE, f"This {type(layer).__name__}")
    if (layout := fold.layouts[layer].get(call)) is None:
        raise RuntimeError(
            f"{name} runs more often than it did when its axes were probed, with dropout off, so nothing is known of "
            f"its call {call}. Choose a module that runs equally often for every input and in training."
        )
    frames = given = Frames(layout.rows(activation, fold.batch * fold.time, name), fold.batch, fold.time)
    if site is not None and site.output is not None:
        frames = site.output(frames, Memory(call, channel_axis=layout.channel_axis))
    if has_taps:
        channel_axes()[layer] = layout.channel_axis
        frames = tap_output(layer, frames).every_frame()
    return activation if frames is given else layout.restored(frames.rows, activation)


@contextmanager
def _folding(fold: Fold, more: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_setting(_fold, fold))
        if fold.is_probe or (fold.layouts and are_attached()):
            stack.enter_context(hooking.without_compiler())
        if more and (now := _pass.get()) is not None:
            stack.enter_context(_setting(_pass, replace(now, calls=now.calls.copy())))
        for layer, layouts in fold.layouts.items():
            if SITE in vars(layer) and not fold.is_probe:
                continue
            needs_relay = fold.is_probe or any(layout.skips_hooks for layout in layouts.values())
            if layer in fold.sites:
                stack.enter_context(hooking.installed(layer, _add_hook))
            if needs_relay or any(layout.in_place for layout in layouts.values()):
                stack.enter_context(hooking.installed(layer, _add_pre_hook))
            if needs_relay:
                stack.enter_context(hooking.installed(layer, _add_relay))
        yield


def _add_hook(layer: nn.Module) -> Callable[[], None]:
    """A site has the hook already, and so has a copy that was made inside a block."""
    return (lambda: None) if hook in compat.hooks_of(layer) else layer.register_forward_hook(hook).remove


def _add_pre_hook(layer: nn.Module) -> Callable[[], None]:
    return (lambda: None) if before in compat.hooks_of(layer) else layer.register_forward_pre_hook(before).remove


def _add_relay(layer: nn.Module) -> Callable[[], None]:
    if isinstance(vars(layer).get("forward"), _Relay):
        return lambda: None
    relay = vars(layer)["forward"] = _Relay(layer)

    def remove() -> None:
        if relay.replaced is None:
            del vars(layer)["forward"]
        else:
            vars(layer)["forward"] = relay.replaced

    return remove


def _around(layer: nn.Module, now: _Pass, call: Any, /, drive: Tensor, carry: Carry | None = None) -> Tensor:
    def innermost(drive: Tensor, carry: Carry) -> Tensor:
        return call(drive, carry=carry)

    def counted(tap: Any, inner: Respond, memory: Memory, drive: Tensor, carry: Carry) -> Tensor:
        response = tap.around(inner, memory, drive, carry)
        memory.seen += drive.shape[1]
        return response

    respond: Respond = innermost
    for tap, memory in _due(layer, now):
        if tap.around:
            respond = partial(counted, tap, respond, memory)
    return respond(drive, carry or Carry(wanted=False))


def _tapped_sequence(layer: nn.Module, sequence: Tensor) -> Tensor:
    if not any(tap.output for tap in on(layer)):
        tap_output(layer, Frames(sequence, 0, 0))  # which only counts the call
        return sequence
    return tap_output(layer, Frames.of(sequence)).sequence()


def _due(layer: nn.Module, now: _Pass) -> list[tuple[Tap, Memory]]:
    call = now.calls[layer] + 1
    lead_in, early_frames = _lead_in.get()
    due = []
    for tap in on(layer):
        if tap.call in (None, call):
            tap.has_run = True
            memory = now.memories.setdefault((tap.serial, call), Memory(call))
            memory.channel_axis = now.channel_axes.get(layer)
            if lead_in and memory.lead_in != lead_in:
                memory.lead_in = lead_in
                memory.seen -= early_frames
            due.append((tap, memory))
    return due


def _stored(now: _Pass, batch: int) -> Memories:
    """Return the memories as tensors that start with the batch axis, like every other part of a state."""
    serials = {tap.serial for block in _blocks.get() for taps in block.taps.values() for tap in taps if tap.remembers}
    return {
        (serial, call, memory.lead_in): (
            torch.full((batch,), memory.seen, device="cpu"),
            *([] if memory.kept is None else [memory.kept]),
        )
        for (serial, call), memory in now.memories.items()
        if serial in serials
    }


def _recalled(stored: Memories) -> dict[tuple[int, int], Memory]:
    memories = {}
    for (serial, call, lead_in), (seen, *kept) in stored.items():
        counts = set(seen.tolist()) or {0}
        if len(counts) > 1:
            raise ValueError(
                f"The sequences in this state are at different frames, {sorted(counts)[:4]}, and an intervention "
                "counts frames for a whole batch. Stream them apart."
            )
        memories[serial, call] = Memory(call, int(counts.pop()), kept[0] if kept else None, lead_in=lead_in)
    return memories


@contextmanager
def _setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
