"""Changes to a running model. Each is a `with` block, and they act in the order in which they were entered.

They change what a layer passes on, and leave its state alone, except for `freeze`. `layer` is a name, a pattern or a
list of them. A mask is over one frame of that layer's units, as `receptive_fields` gives. `start` and `stop` count
frames from the beginning of the sequence, or of the part of a stream that is inside the block.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm.lab.fields import mask_of
from divnorm.lab.reductions import by_place, magnitudes
from divnorm.scan import Frames, joined
from divnorm.temporal import Temporal, taps
from divnorm.temporal.carry import Carry, map_state
from divnorm.temporal.layouts import has_channels_last
from divnorm.temporal.names import Layer, find, mechanisms_in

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
    channels = channels.cpu() if isinstance(channels, Tensor) else channels
    chosen = (
        None
        if channels is None
        else torch.tensor(np.ravel(channels if isinstance(channels, Tensor) or np.isscalar(channels) else [*channels]))
    )
    if chosen is not None and chosen.dtype == torch.bool:
        chosen = chosen.nonzero()[:, 0]

    def change(x: Tensor, own: Layer, _: taps.Memory) -> Tensor:
        silent = _mask(True if where is None else where, x)
        if chosen is not None:
            axis = _channel_axis(model, own, x)
            if ((chosen < 0) | (chosen >= x.shape[axis])).any():
                raise ValueError(f"The layer {own.name} has channels 0 to {x.shape[axis] - 1}, not {chosen.tolist()}.")
            is_chosen = torch.isin(torch.arange(x.shape[axis]), chosen).to(x.device)
            silent = silent & is_chosen.view(-1, *[1] * (x.dim() - 1 - axis))
        return x.masked_fill(silent, 0)

    return _changing(model, layer, change, start, stop)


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

    def change(x: Tensor, own: Layer, _: taps.Memory) -> Tensor:
        is_last = x.dim() < 4 or has_channels_last(model, own.module, x.dim() - 2)
        masks = by_place(torch.stack([_mask(first, x), _mask(second, x)]), is_last)
        inside = masks[..., 0]
        if (masks != masks[..., :1]).any() or inside.all(0).any() or not inside.any(1).all():
            raise ValueError("A swap needs two masks that are not empty, do not overlap, and treat all channels alike.")
        rows = by_place(x.flatten(0, 1), is_last).to(torch.promote_types(x.dtype, torch.float32))
        shares = torch.cat([inside, ~inside.any(0, keepdim=True)]).to(rows)
        means = (shares[:2] / inside.sum(1, keepdim=True)) @ magnitudes(rows)
        means = means if by_channel else means.mean(-1, keepdim=True)
        is_silent = means < torch.finfo(rows.dtype).tiny ** 0.5  # or the ratio would overflow
        ratios = (means.flip(1) / means.masked_fill(is_silent, 1)).masked_fill(is_silent, 1)
        swapped = (rows * (shares.T @ functional.pad(ratios, (0, 0, 0, 1), value=1))).to(x.dtype)
        return swapped.view(x.shape) if is_last else swapped.view(x.movedim(2, -1).shape).movedim(-1, 2)

    return _changing(model, layer, change, start, stop)


def clamp(model: nn.Module, layer: Names, *, start: int = 0, stop: int | None = None) -> Block:
    """Rescale each frame of the layer's output to the mean magnitude that it had at `start`, in every sample."""

    def change(x: Tensor, _: Layer, memory: taps.Memory) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        size = magnitudes(precise).mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else precise.abs()
        wanted = size[:, :1] if memory.kept is None else memory.kept
        memory.kept = wanted.detach()  # the graph of an earlier chunk may be gone
        # Dividing first keeps a response that has all but vanished from overflowing the ratio.
        return (precise / size.masked_fill(size == 0, 1)).mul_(wanted).to(x.dtype)

    return _changing(model, layer, change, start, stop)


def freeze(model: nn.Module, layer: Names | None = None, *, start: int = 0) -> Block:
    """Hold the state of the mechanisms in a layer, or of all, as it was before the frame `start`.

    From frame 0, every frame finds them at rest: this is the model without its adaptation.
    """
    _check_span(start, None)
    if not (frozen := mechanisms_in(model, None if layer is None else find(model, layer))):
        raise ValueError(f"{'The model' if layer is None else f'The layer {layer}'} has no state to freeze.")

    def around(respond: taps.Respond, memory: taps.Memory, drive: Tensor, carry: Carry) -> Tensor:
        (batch, time), own = drive.shape[:2], Carry(carry.state)
        free = min(max(start - memory.seen, 0), time)
        responses = [respond(drive[:, :free], own)] if free or (own.state is None and carry.wanted) else []
        if (held := time - free) and own.state is None:  # each frame is a sequence of its own
            responses.append(
                respond(drive.flatten(0, 1)[:, None], Carry(wanted=False))[:, 0].unflatten(0, (batch, held))
            )
        elif held:
            responses += [respond(frame, Carry(own.state, wanted=False)) for frame in drive[:, free:].split(1, 1)]
        carry.state = map_state(Tensor.clone, own.state) if carry.wanted else None
        return joined(responses) if len(responses) > 1 else responses[0]

    return _acting(model, {str(layer or "A mechanism"): [taps.Tap(x.module, x.call, around=around) for x in frozen]})


def _changing(model: nn.Module, layers: Names, change: _Change, start: int, stop: int | None) -> Block:
    _check_span(start, stop)

    def output(layer: Layer, frames: Frames, memory: taps.Memory) -> Frames:
        first, last = (min(max(x - memory.seen, 0), frames.time) for x in (start, math.inf if stop is None else stop))
        if first == last:
            return frames
        sequence = frames.sequence()
        changed = change(sequence[:, first:last], layer, memory)
        if last - first < frames.time:
            changed, part = sequence.clone(), changed
            changed[:, first:last] = part
        return Frames.of(changed)

    names = [layers] if isinstance(layers, str | int) else list(layers)
    made = {x.name: taps.Tap(x.module, x.call, output=partial(output, x)) for x in find(model, names)}
    return _acting(model, {name: [made[x.name] for x in find(model, name)] for name in names})


@contextmanager
def _acting(model: nn.Module, by_name: dict[str, list[taps.Tap]]) -> Iterator[None]:
    """A change to a layer that never runs would pass for a change that has no effect."""
    whole = [taps.Tap(model)] if isinstance(model, Temporal) else []
    with taps.attached([*dict.fromkeys(tap for own in by_name.values() for tap in own), *whole]):
        yield
    for name, own in by_name.items():
        if any(tap.has_run for tap in whole) and not any(tap.has_run for tap in own):
            raise ValueError(f"{name} never ran, so nothing was changed. Name a layer that the model calls.")


def _mask(where: Any, sequence: Tensor) -> Tensor:
    return mask_of(where, sequence.shape[2:], "The set of units").to(sequence.device)


def _channel_axis(model: nn.Module, layer: Layer, sequence: Tensor) -> int:
    if sequence.dim() < 3:
        raise ValueError(f"The layer {layer.name} has a single unit, and no channels.")
    return sequence.dim() - 1 if has_channels_last(model, layer.module, sequence.dim() - 2) else 2


def _check_span(start: int, stop: int | None) -> None:
    if start % 1 or start < 0 or (stop is not None and (stop % 1 or stop <= start)):
        raise ValueError(f"start must be a frame from 0, and stop a later one or None, not {start} and {stop}.")
