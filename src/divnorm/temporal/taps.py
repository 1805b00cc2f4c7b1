"""Taps watch or change what a layer passes on, for the length of a block.

A torch hook would take its layer off the kernels. A network runs the taps of its own layers itself, between two
kernels. Only for a module that other people's code calls does a hook step in.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from divnorm.scan import Frames
from divnorm.temporal.carry import Carry
from divnorm.temporal.outputs import change_activation, last_frame

Respond = Callable[[Tensor, Carry], Tensor]


@dataclass
class Memory:
    """What a tap keeps of one call of its layer, from one chunk of a sequence to the next."""

    call: int
    """Which call this is, from 1, if the layer runs at several places."""
    seen: int = 0
    """The frames before this chunk."""
    kept: Any = None


@dataclass(eq=False)
class Tap:
    layer: nn.Module
    call: int | None = None
    """The one call to act on, or None for all."""
    output: Callable[[Frames, Memory], Frames] | None = None
    """Gives what the next layer will get."""
    around: Callable[[Respond, Memory, Tensor, Carry], Tensor] | None = None
    """Stands in for a mechanism, given the way to call it."""
    content_with: Literal["means", "magnitudes"] | None = None
    """Set if `output` changes nothing, and would do as well with each channel's mean, as a map of one unit."""
    has_run: bool = False


@dataclass
class _Pass:
    """The outermost call in progress."""

    memories: dict[tuple[Tap, int], Memory]
    calls: Counter[nn.Module] = field(default_factory=Counter)
    folded: tuple[int, int] | None = None
    """The batch and time in the first axis of ordinary modules, where that is known."""
    own: nn.Module | None = None
    """The layer whose output its network will tap."""


ACTIVE: dict[nn.Module, list[Tap]] = {}
_hooks: dict[nn.Module, RemovableHandle] = {}
_pass: ContextVar[_Pass | None] = ContextVar("pass", default=None)
# Memories follow a stream by the storage of its state, which `detach` keeps. Streams with no state share one.
_streams: WeakKeyDictionary[Any, dict[tuple[Tap, int], Memory]] = WeakKeyDictionary()


@contextmanager
def attached(taps: Iterable[Tap]) -> Iterator[None]:
    """Within the block, these act after any that were attached before."""
    with ExitStack() as stack:
        for tap in taps:
            # A copy that was made inside such a block has the hook already.
            if not hasattr(tap.layer, "stream") and hook not in tap.layer._forward_hooks.values():
                _hooks[tap.layer] = tap.layer.register_forward_hook(hook)
            ACTIVE.setdefault(tap.layer, []).append(tap)
            stack.callback(_detach, tap)
        yield


def _detach(tap: Tap) -> None:
    ACTIVE[tap.layer].remove(tap)
    if not ACTIVE[tap.layer]:
        del ACTIVE[tap.layer]
        if tap.layer in _hooks:
            _hooks.pop(tap.layer).remove()


@contextmanager
def suspended() -> Iterator[None]:
    """Within the block, the taps that are attached now do nothing."""
    before = {layer: [*taps] for layer, taps in ACTIVE.items()}
    for taps in ACTIVE.values():
        taps[:] = [Tap(taps[0].layer)]
    try:
        yield
    finally:
        ACTIVE.update(before)


def stands_in_for(layer: nn.Module) -> bool:
    return any(tap.around for tap in ACTIVE.get(layer, ()))


def content_with(layer: nn.Module) -> str | None:
    """What would do for all of a layer's taps in place of its output, if anything."""
    wishes = {tap.content_with for tap in ACTIVE.get(layer, ())}
    return wishes.pop() if len(wishes) == 1 else None


def tap_output(layer: nn.Module, frames: Frames) -> Frames:
    """Pass one call's output through the layer's taps."""
    if (now := _pass.get()) is not None:
        for tap, memory in _due(layer, now):
            if tap.output:
                frames = tap.output(frames, memory)
                memory.seen += frames.time
        now.calls[layer] += 1
    return frames


def through(layer: nn.Module, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a module that takes sequences, with its taps."""
    outer, carry = _pass.get(), options.get("carry")
    now = replace(outer, folded=None, own=None) if outer else _Pass(_recalled(carry))
    with _within(now):
        if layer not in ACTIVE:
            output = call(*arguments, **options)
        else:
            last = options.pop("last", False)
            output = (
                _around(layer, now, call, *arguments, **options)
                if stands_in_for(layer)
                else call(*arguments, **options)
            )
            if outer is None or outer.own is not layer:
                output = change_activation(output, lambda x: _tapped_sequence(layer, x))
            output = last_frame(output) if last else output
    if outer is None and carry is not None and carry.wanted:
        _streams[_key(carry.state)] = now.memories
    return output


def folded(batch: int, time: int, own: nn.Module | None = None, *, more: bool = False) -> AbstractContextManager[None]:
    """Within the block, ordinary modules get [batch × time, ...]. If `more` frames follow, the same calls recur."""
    if not ACTIVE or (now := _pass.get()) is None:
        return nullcontext()
    return _within(replace(now, folded=(batch, time), own=own, calls=now.calls.copy() if more else now.calls))


def hook(layer: nn.Module, _: Any, output: Any) -> Any:
    now = _pass.get()
    if layer not in ACTIVE or (now is not None and now.own is layer):
        return None
    if now is None or now.folded is None:
        raise TypeError(
            f"Nothing tells which axis of this {type(layer).__name__}'s output is time. Choose a mechanism, or "
            "a layer within a dn.Sequential or a model from dn.adapt."
        )
    batch, time = now.folded

    def change(rows: Tensor) -> Tensor:
        if rows.shape[:1] != (batch * time,):
            raise ValueError(f"The output of this {type(layer).__name__} does not start with the batch axis.")
        return tap_output(layer, Frames(rows, batch, time)).every_frame().rows

    return change_activation(output, change)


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
    return tap_output(layer, Frames.of(sequence)).sequence()


def _due(layer: nn.Module, now: _Pass) -> list[tuple[Tap, Memory]]:
    call = now.calls[layer] + 1
    taps = [tap for tap in ACTIVE.get(layer, ()) if tap.call in (None, call)]
    for tap in taps:
        tap.has_run = True
    return [(tap, now.memories.setdefault((tap, call), Memory(call))) for tap in taps]


def _recalled(carry: Carry | None) -> dict[tuple[Tap, int], Memory]:
    """Copies, since one state may start several branches."""
    found = {} if carry is None or carry.state is None else _streams.get(_key(carry.state), {})
    return {key: replace(memory) for key, memory in found.items()}


def _key(state: Any) -> Any:
    return next((x.untyped_storage() for x in tree_leaves(state) if isinstance(x, Tensor)), Carry)


@contextmanager
def _within(now: _Pass) -> Iterator[None]:
    token = _pass.set(now)
    try:
        yield
    finally:
        _pass.reset(token)
