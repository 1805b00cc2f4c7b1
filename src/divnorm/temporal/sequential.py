"""A network of ordinary layers and mechanisms, over sequences."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from divnorm import scan
from divnorm.scan import Frames
from divnorm.temporal import layers as kinds
from divnorm.temporal import taps
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.carry import Carry, NetworkState, divide
from divnorm.temporal.fusion import fuse
from divnorm.temporal.mechanism import Mechanism


class Sequential(nn.Sequential, Temporal):
    """Like `nn.Sequential`, for [batch, time, ...]. It gives what a loop over the frames would, sooner.

    Ordinary layers see time folded into the batch. Where nobody could tell the difference, neighbouring
    layers share a kernel, and a frame that repeats the one before is computed once.
    """

    State = NetworkState
    notes: Mapping[str, Any] = MappingProxyType({})
    """Plain data that is saved with the network. Studies note here how they trained it."""

    def forward(self, frames: Tensor, *, last: bool = False, carry: Carry | None = None) -> Tensor:
        """The output at every frame, or with `last` only `output[:, -1]`, which takes less work."""
        check_sequence(frames)
        if last and frames.shape[1] == 0:
            raise ValueError("A sequence of no frames has no last frame.")
        return scan.outside_compiler(self._respond, frames, last, carry or Carry(wanted=False))

    def __add__(self, other: nn.Sequential) -> "Sequential":
        return Sequential(*super().__add__(other))

    def __radd__(self, other: nn.Sequential) -> "Sequential":
        return Sequential(*other, *self)

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other))

    def _respond(self, sequence: Tensor, last: bool, carry: Carry) -> Tensor:
        layers: list[nn.Module] = []
        tapped = _flatten(self, layers, defaultdict(list))
        temporal = [position for position, layer in enumerate(layers) if isinstance(layer, Temporal)]
        held = dict(zip(temporal, divide(carry, len(temporal)), strict=True))
        carries = [held.get(position, carry) for position in range(len(layers))]
        if len(sequence) == 1 and sequence.requires_grad:
            sequence = scan.row_major(sequence)  # the gradient may go on to a batch norm outside this network
        frames, fast = Frames.of(sequence), scan.scans_apply(sequence)
        if fast and _can_skip_repeats(layers, sequence):
            frames = frames.without_repeats()
        # From this layer on, nothing looks at any frame but the last.
        cut = max([_layers_that_need_every_frame(layers), *tapped]) if fast and last else len(layers) + 1

        done = 0
        while done < len(layers):
            if done >= cut:
                frames = frames.last_frame()
            stop = min([len(layers), *(end + _can_join_pool(own) for end, own in tapped.items() if end > done)])
            needed = cut - done + (cut in tapped)  # a tap needs every frame of its layer's output too
            fused = fuse(layers[done:stop], frames, carries[done:], needed) if fast else None
            frames, count = fused or (_call(layers[done], frames, carries[done], fast), 1)
            done += count
            for layer in tapped.get(done, ()):
                frames = taps.tap_output(layer, frames)

        carry.state = NetworkState(tuple(own.state for own in held.values()))
        return (frames.last_frame().rows if last else frames.sequence()).contiguous()


def _flatten(
    network: Iterable[nn.Module], layers: list[nn.Module], tapped: dict[int, list[nn.Module]]
) -> dict[int, list[nn.Module]]:
    """Add the innermost layers to `layers`, and return the tapped modules by the number of layers up to their end."""
    for layer in network:
        if isinstance(layer, nn.Sequential) and kinds.is_plain(layer, nn.Sequential):
            _flatten(layer, layers, tapped)
        elif isinstance(layer, Temporal) or not any(isinstance(part, Temporal) for part in kinds.parts(layer)):
            layers.append(layer)
        else:
            raise TypeError(
                f"A {type(layer).__name__} in this network holds a mechanism, which would mistake its "
                "frames for sequences. Hold mechanisms in a dn.Sequential, which can be nested and can have hooks."
            )
        if taps.ACTIVE and layer in taps.ACTIVE:
            tapped[len(layers)].append(layer)
    return tapped


def _can_join_pool(tapped: list[nn.Module]) -> bool:
    """Whether these modules, which end at one place, are a lone mechanism whose kernel can serve its taps."""
    layer, *others = tapped
    return (
        not others
        and isinstance(layer, Mechanism)
        and layer.channel_dim is None
        and taps.content_with(layer) is not None
    )


def _can_skip_repeats(layers: list[nn.Module], sequence: Tensor) -> bool:
    """Equal frames have different gradients, and there is nothing to gain without work before a mechanism.

    On a GPU, the host would have to wait to learn how many differ.
    """
    if not scan.kernels_apply(sequence):
        return False
    needs_gradient = sequence.requires_grad and torch.is_grad_enabled()
    return sequence.shape[1] > 1 and not needs_gradient and bool(layers) and kinds.is_repeatable(layers[0])


def _layers_that_need_every_frame(layers: list[nn.Module]) -> int:
    needs = (not kinds.is_known(layer) or kinds.uses_batch_statistics(layer) for layer in layers)
    return max((position for position, need in enumerate(needs, start=1) if need), default=0)


def _call(layer: nn.Module, frames: Frames, carry: Carry, fast: bool) -> Frames:
    """Run one layer through its own `__call__`."""
    if isinstance(layer, Temporal):
        sequence = frames.sequence()
        with taps.folded(frames.batch, frames.time, layer):
            return Frames.of(layer(sequence.contiguous() if kinds.is_watched(layer) else sequence, carry=carry))
    if frames.runs is not None and not kinds.is_repeatable(layer):
        frames = frames.every_frame()

    rows = frames.rows
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and rows.dim() != len(layer.kernel_size) + 2:
        shape = [frames.batch, frames.time, *rows.shape[1:]]
        raise ValueError(
            f"{type(layer).__name__} needs [batch, time, channels] and {len(layer.kernel_size)} more axes, "
            f"but got {shape}. To show still images for T frames: x[:, None].expand(-1, T, *x.shape[1:])."
        )
    run = kinds.in_suitable_layout(layer, frames.batch, fast)

    if kinds.uses_batch_statistics(layer) and frames.time:
        outputs = []
        for t, frame in enumerate(rows.unflatten(0, (frames.batch, frames.time)).unbind(1), start=1):
            with taps.folded(frames.batch, 1, layer, more=t < frames.time):
                outputs.append(run(frame))
        output = torch.stack(outputs, 1).flatten(0, 1)
    else:
        with taps.folded(frames.batch, frames.time, layer):
            output = run(rows)
    if not isinstance(output, Tensor) or output.shape[:1] != rows.shape[:1]:
        raise TypeError(f"Each layer must return one tensor and keep the batch axis, and {layer} does not.")
    return frames._replace(rows=output)
