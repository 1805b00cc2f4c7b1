"""Changes to a running model. Each is a `with` block, and they act in the order in which they were entered.

They change what a layer passes on, and leave its state alone, except for `freeze`. `layer` is a name, a pattern or a
list of them. A mask is over one frame of that layer's units, as `receptive_fields` gives. `start` and `stop` count
frames from the beginning of the sequence, or of the part of a stream that is inside the block.
"""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.layouts import channel_axis
from divnorm._kernels import Frames, joined
from divnorm._kernels.compat import uncompiled
from divnorm.devices import as_tensor
from divnorm.lab.fields import mask_of
from divnorm.lab.reductions import by_place, magnitudes
from divnorm.temporal.names import Layer, find, listed, mechanisms_in

Names = str | Iterable[str]
Block = AbstractContextManager[None]
_Change = Callable[[Tensor, Layer, taps.Memory], Tensor]


def rescale(
    model: nn.Module, layer: Names, factor: float, *, where: Any = None, start: int = 0, stop: int | None = None
) -> Block:
    """Multiply the layer's output, or the units `where` a mask is true, by a factor."""
    if not math.isfinite(factor):
        raise ValueError(f"The factor must be finite, not {factor}.")

    def change(x: Tensor, *_: Any) -> Tensor:
        return x * factor if where is None else torch.where(_mask(where, x), x * factor, x)

    return _changing(model, layer, change, start, stop)


def ablate(
    model: nn.Module,
    layer: Names,
    *,
    where: Any = None,
    channels: Any = None,
    start: int = 0,
    stop: int | None = None,
) -> Block:
    """Silence the layer, or only its units that are both `where` a mask is true and among some `channels`."""
    chosen = None if channels is None else _channel_choice(channels)

    def change(x: Tensor, own: Layer, memory: taps.Memory) -> Tensor:
        silent = _mask(True if where is None else where, x)
        if chosen is not None:
            if x.dim() < 3:
                raise ValueError(f"The layer {own.name} has a single unit, and no channels.")
            axis = 1 + channel_axis(model, own.module, x.dim() - 1, memory.channel_axis)
            is_chosen = _channel_mask(chosen, x.shape[axis], own.name).to(x.device)
            silent = silent & is_chosen.view(-1, *[1] * (x.dim() - 1 - axis))
        return x.masked_fill(silent, 0)

    return _changing(model, layer, change, start, stop, needs_channels=chosen is not None)


def swap(
    model: nn.Module,
    layer: Names,
    first: Any,
    second: Any,
    *,
    by_channel: bool = True,
    start: int = 0,
    stop: int | None = None,
) -> Block:
    """Give each of two sets of places the other's mean magnitude, in every sample, frame and channel.

    Each keeps its pattern. One that is silent stays so, and silences the other. Without `by_channel`, one
    factor serves all channels, so that each also keeps its mix of features.
    """

    def change(x: Tensor, own: Layer, memory: taps.Memory) -> Tensor:
        axis = channel_axis(model, own.module, x.dim() - 1, memory.channel_axis)
        masks = by_place(torch.stack([_mask(first, x), _mask(second, x)]), axis)
        inside = masks[..., 0]
        if (masks != masks[..., :1]).any() or inside.all(0).any() or not inside.any(1).all():
            raise ValueError("A swap needs two masks that are not empty, do not overlap, and treat all channels alike.")
        rows = by_place(x.flatten(0, 1), axis).to(torch.promote_types(x.dtype, torch.float32))
        shares = torch.cat([inside, ~inside.any(0, keepdim=True)]).to(rows)
        means = (shares[:2] / inside.sum(1, keepdim=True)) @ magnitudes(rows)
        means = means if by_channel else means.mean(-1, keepdim=True)
        is_silent = means < torch.finfo(rows.dtype).tiny ** 0.5  # or the ratio would overflow
        ratios = (means.flip(1) / means.masked_fill(is_silent, 1)).masked_fill(is_silent, 1)
        swapped = (rows * (shares.T @ functional.pad(ratios, (0, 0, 0, 1), value=1))).to(x.dtype)
        return swapped.view(x.movedim(axis + 1, -1).shape).movedim(-1, axis + 1)

    return _changing(model, layer, change, start, stop, needs_channels=True)


def clamp(model: nn.Module, layer: Names, *, start: int = 0, stop: int | None = None) -> Block:
    """Rescale each frame of the layer's output to the mean magnitude that it had at `start`, in every sample."""

    def change(x: Tensor, _: Layer, memory: taps.Memory) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        size = magnitudes(precise).mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else precise.abs()
        wanted = memory.kept = size[:, :1] if memory.kept is None else memory.kept.to(size)
        # Dividing first keeps a response that has all but vanished from overflowing the ratio.
        return (precise / size.masked_fill(size == 0, 1)).mul_(wanted).to(x.dtype)

    return _changing(model, layer, change, start, stop, keeps=True)


def freeze(model: nn.Module, layer: Names | None = None, *, start: int = 0) -> Block:
    """Hold the state of the mechanisms in a layer, or of all, as it was before the frame `start`.

    From frame 0, every frame finds them at rest: this is the model without its adaptation.
    """
    _check_span(start, None)
    if not (frozen := mechanisms_in(model, None if layer is None else find(model, layer))):
        raise ValueError(f"{'The model' if layer is None else f'The layer {layer}'} has no state to freeze.")

    def around(respond: taps.Respond, memory: taps.Memory, drive: Tensor, carry: Carry) -> Tensor:
        _check_not_checkpointed()
        (batch, time), own = drive.shape[:2], Carry(carry.state)
        free = min(max(int(start) - memory.seen, 0), time) if start else 0
        responses = [respond(drive[:, :free], own)] if free or (own.state is None and carry.wanted) else []
        if (held := time - free) and own.state is None:  # each frame is a sequence of its own
            responses.append(
                respond(drive.flatten(0, 1)[:, None], Carry(wanted=False))[:, 0].unflatten(0, (batch, held))
            )
        elif held:
            responses += [respond(frame, Carry(own.state, wanted=False)) for frame in drive[:, free:].split(1, 1)]
        carry.state = own.state if carry.wanted else None
        return joined(responses) if len(responses) > 1 else responses[0]

    places = dict.fromkeys((x.module, x.call) for x in frozen)
    holding = [taps.Tap(module, call, around=around, remembers=start > 0) for module, call in places]
    return _acting(model, {str(layer or "A mechanism"): holding})


def _changing(
    model: nn.Module,
    layers: Names,
    change: _Change,
    start: int,
    stop: int | None,
    *,
    needs_channels: bool = False,
    keeps: bool = False,
) -> Block:
    """A change from frame 0 also acts on a `taps.lead_in` before it, unless it `keeps` something of its first frame."""
    _check_span(start, stop)
    span = start if start or keeps else -math.inf, math.inf if stop is None else stop

    def output(layer: Layer, frames: Frames, memory: taps.Memory) -> Frames:
        first, last = (int(min(max(x - memory.seen, 0), frames.time)) for x in span)
        if first == last:
            return frames
        _check_not_checkpointed()
        sequence = frames.sequence()
        changed = change(sequence[:, first:last], layer, memory)
        if last - first < frames.time:
            changed, part = sequence.clone(), changed
            changed[:, first:last] = part
        return Frames.of(changed)

    names = listed(layers)
    tap = partial(taps.Tap, needs_channels=needs_channels, remembers=span != (-math.inf, math.inf))
    # A layer that several names stand for is changed once.
    made = {(x.module, x.call): tap(x.module, x.call, output=partial(output, x)) for x in find(model, names)}
    made |= {(module, call): taps.Tap(module, call) for module, call in made if call and (module, None) in made}
    return _acting(model, {name: [made[x.module, x.call] for x in find(model, name)] for name in names})


@contextmanager
def _acting(model: nn.Module, by_name: dict[str, list[taps.Tap]]) -> Iterator[None]:
    """A change to a layer that never runs would pass for a change that has no effect."""
    whole = taps.Tap(uncompiled(model))
    with taps.attached([*dict.fromkeys(tap for own in by_name.values() for tap in own), whole]):
        yield
    for name, own in by_name.items():
        if whole.has_run and not any(tap.has_run for tap in own):
            raise ValueError(f"{name} never ran, so nothing was changed. Name a layer that the model calls.")


def _mask(where: Any, sequence: Tensor) -> Tensor:
    return mask_of(where, sequence.shape[2:], "The set of units").to(sequence.device)


def _channel_choice(channels: Any) -> Tensor | slice:
    """Return channels as their numbers, a mask or a slice."""
    if isinstance(channels, slice):
        return channels
    is_listed = isinstance(channels, Iterable) and not hasattr(channels, "shape")
    chosen = as_tensor(list(channels) if is_listed else channels, device="cpu").flatten()
    if chosen.is_floating_point() and (chosen % 1 != 0).any():
        raise ValueError(f"channels takes whole numbers or a boolean mask, not {chosen.tolist()}.")
    return chosen.clone() if chosen.dtype == torch.bool else chosen.to(torch.int64, copy=True)


def _channel_mask(chosen: Tensor | slice, count: int, layer: str) -> Tensor:
    if isinstance(chosen, slice):
        return mask_of(chosen, torch.Size([count]), f"The choice of channels in the layer {layer}")
    if chosen.dtype == torch.bool:
        if len(chosen) != count:
            raise ValueError(f"The layer {layer} has {count} channels, and the mask of channels has {len(chosen)}.")
        return chosen
    if ((chosen < 0) | (chosen >= count)).any():
        raise ValueError(f"The layer {layer} has channels 0 to {count - 1}, not {chosen.tolist()}.")
    return torch.isin(torch.arange(count, device="cpu"), chosen)


def _check_not_checkpointed() -> None:
    """Checkpointing runs a layer again in the backward pass, which may be after the block or in another thread."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            reentrant = frame.f_locals.get("ctx")  # that kind turns gradients off for the forward pass
            if torch.is_grad_enabled() or any(getattr(reentrant, "needs_input_grad", ())):
                raise RuntimeError(
                    "Gradient checkpointing would run this layer again without the intervention, and so give wrong "
                    "gradients. Turn it off."
                )


def _check_span(start: int, stop: int | None) -> None:
    if start % 1 or start < 0 or (stop is not None and (stop % 1 or stop <= start)):
        raise ValueError(f"start must be a frame from 0, and stop a later one or None, not {start} and {stop}.")
