"""A network of ordinary layers and mechanisms, over sequences."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from divnorm import _kernels
from divnorm._hooks import probing, taps
from divnorm._hooks.carry import Carry, NetworkState, divide
from divnorm._hooks.isolation import is_torch_layer
from divnorm._hooks.layouts import Layout
from divnorm._kernels import Frames
from divnorm.notes import HasNotes
from divnorm.parameters import RangedParameters
from divnorm.temporal import layers as kinds
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.following import Follower
from divnorm.temporal.fusion import fuse
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.verifying import mixes_frames

_MAY_RETURN_INPUT = (nn.Identity, nn.Flatten, nn.Unflatten, *kinds.DROPOUTS)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_probed: WeakKeyDictionary[nn.Module, dict[torch.Size, Layout | None]] = WeakKeyDictionary()
_mixing: WeakKeyDictionary[nn.Module, dict[torch.Size, tuple[bool, bool]]] = WeakKeyDictionary()


class Sequential(nn.Sequential, Temporal, HasNotes):
    """Like `nn.Sequential`, for [batch, time, ...]. It gives what a loop over the frames would, sooner.

    Ordinary layers see time folded into the batch. Where nobody could tell the difference, neighbouring
    layers share a kernel, and a frame that repeats the one before is computed once.
    """

    State = NetworkState

    def forward(self, frames: Tensor, *, last: bool = False, carry: Carry | None = None) -> Tensor:
        """The output at every frame, or with `last` only `output[:, -1]`, which takes less work."""
        if taps.is_bypassed(self):
            return taps.through(self, partial(Sequential.forward, self), frames, last=last, carry=carry)
        check_sequence(frames)
        if last and frames.shape[1] == 0:
            raise ValueError("A sequence of no frames has no last frame.")
        return _kernels.outside_compiler(self._respond, frames, last, carry or Carry(wanted=False))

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
            sequence = _kernels.row_major(sequence)  # the gradient may go on to a batch norm outside this network
        if _may_write_to_input(layers):
            sequence = sequence.clone()
        follower = Follower(self, layers, tapped) if taps.are_attached() else None
        frames, fast = Frames.of(sequence), _kernels.scans_apply(sequence)
        if fast and _can_skip_repeats(layers, sequence):
            frames = frames.without_repeats()
        # From this layer on, nothing looks at any frame but the last.
        cut = max([_layers_that_need_every_frame(layers), *tapped]) if fast and last else len(layers) + 1

        done = 0
        while done < len(layers):
            if done >= cut:
                frames = frames.last_frame()
            inner = follower.enter(done, frames.rows) if follower else {}
            may_join = follower is None or follower.axis in (None, 1)  # the kernel takes its means for maps
            ends = (end + (may_join and _can_join_pool(own)) for end, own in tapped.items() if end > done)
            stop = min([len(layers), *ends])
            needed = cut - done + (cut in tapped)  # a tap needs every frame of its layer's output too
            fused = fuse(layers[done:stop], frames, carries[done:], needed) if fast else None
            frames, count = fused or (_call(layers[done], frames, carries[done], fast, inner), 1)
            done += count
            if follower:
                follower.leave(done - 1, frames.rows.dim(), tapped.get(done, ()))
            for layer in tapped.get(done, ()):
                frames = taps.tap_output(layer, frames)

        if follower:
            taps.channel_axes()[self] = follower.axis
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
        if taps.on(layer):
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


def _may_write_to_input(layers: list[nn.Module]) -> bool:
    """Return whether a layer that may work in place could be handed the caller's own tensor."""
    for layer in layers:
        if isinstance(layer, Mechanism) and type(layer).forward is Mechanism.forward:
            return kinds.is_watched(layer)
        if not kinds.is_known(layer) or getattr(layer, "inplace", False):
            return True
        if type(layer) not in _MAY_RETURN_INPUT:
            break
    return False


def _can_skip_repeats(layers: list[nn.Module], sequence: Tensor) -> bool:
    """Equal frames have different gradients, and there is nothing to gain without work before a mechanism.

    On a GPU, the host would have to wait to learn how many differ.
    """
    if not _kernels.kernels_apply(sequence):
        return False
    needs_gradient = sequence.requires_grad and torch.is_grad_enabled()
    return sequence.shape[1] > 1 and not needs_gradient and bool(layers) and kinds.is_repeatable(layers[0])


def _layers_that_need_every_frame(layers: list[nn.Module]) -> int:
    needs = (not kinds.is_known(layer) or kinds.uses_batch_statistics(layer) for layer in layers)
    return max((position for position, need in enumerate(needs, start=1) if need), default=0)


def _call(layer: nn.Module, frames: Frames, carry: Carry, fast: bool, inner: Any) -> Frames:
    """Run one layer through its own `__call__`. `inner` has the layouts of the modules in it that have taps."""
    if isinstance(layer, Temporal):
        sequence = frames.sequence()
        with taps.folded(frames.batch, frames.time, layer):
            return Frames.of(layer(sequence.contiguous() if kinds.is_watched(layer) else sequence, carry=carry))
    if frames.runs is not None and not kinds.is_repeatable(layer):
        frames = frames.every_frame()

    rows = frames.rows
    if isinstance(layer, _CONVOLUTIONS) and rows.dim() != len(layer.kernel_size) + 2:
        shape = [frames.batch, frames.time, *rows.shape[1:]]
        raise ValueError(
            f"{type(layer).__name__} needs [batch, time, channels] and {len(layer.kernel_size)} more axes, "
            f"but got {shape}. To show still images for T frames: x[:, None].expand(-1, T, *x.shape[1:])."
        )
    if rows.dim() == 1 and isinstance(layer, nn.Linear | nn.LayerNorm):
        raise ValueError(
            f"{type(layer).__name__} needs [batch, time, features], but got {[frames.batch, frames.time]}. "
            "For a single feature, pass x[..., None]."
        )
    run = kinds.in_suitable_layout(layer, frames.batch, fast)

    if frames.time and _mixes_batch(layer, rows, frames.time):
        outputs = []
        for t, frame in enumerate(rows.unflatten(0, (frames.batch, frames.time)).unbind(1), start=1):
            with taps.folded(frames.batch, 1, layer, more=t < frames.time, layouts=inner):
                outputs.append(_as_rows(layer, frame, run(frame), fast))
        return frames._replace(rows=torch.stack(outputs, 1).flatten(0, 1))
    with taps.folded(frames.batch, frames.time, layer, layouts=inner):
        return frames._replace(rows=_as_rows(layer, rows, run(rows), fast))


def _mixes_batch(layer: nn.Module, rows: Tensor, time: int) -> bool:
    """Return whether a sample's result depends on the others, so that folding time would show the layer the future."""
    if kinds.uses_batch_statistics(layer) or _works_along_batch(layer, rows):
        return True
    if (
        time == 1
        or all(is_torch_layer(x) or isinstance(x, RangedParameters) for x in kinds.parts(layer))
        or not _kernels.is_eager(rows)
    ):
        return False
    known = _mixing.setdefault(layer, {})
    if rows.shape[1:] not in known and not kinds.is_watched(layer):
        twin = layer
        with suppress(Exception):  # the trial changes the layer for a moment, and another thread may be using it
            twin = copy.deepcopy(layer)
        found = probing.survey(twin, rows[0], may_fail=True)
        known[rows.shape[1:]] = (False, False) if found.failure else mixes_frames(twin, found, [], rows[0].detach())
    always, in_training = known.get(rows.shape[1:], (False, False))
    return always or (in_training and any(part.training for part in layer.modules()))


def _works_along_batch(layer: nn.Module, rows: Tensor) -> bool:
    """Return whether one of torch's layers is set to mix the first axis, in which it would see the future."""
    if isinstance(layer, nn.Softmax | nn.LogSoftmax | nn.Softmin):
        return layer.dim in (0, -rows.dim()) or (layer.dim is None and rows.dim() in (1, 3))
    if isinstance(layer, nn.TransformerEncoder):
        layer = layer.layers[0]
    return isinstance(layer, nn.TransformerEncoderLayer) and not (layer.self_attn.batch_first and rows.dim() == 3)


def _as_rows(layer: nn.Module, rows: Tensor, output: Any, fast: bool) -> Tensor:
    """Return a layer's output for these rows, once it is clear that its first axis is the batch."""
    if isinstance(output, Tensor):
        fits = output.shape[:1] == rows.shape[:1]
        # A lone frame may lose its axis to squeeze(), and another axis may be as long as the batch by chance.
        is_in_doubt = not fits if len(rows) == 1 else fits and len(rows) in output.shape[1:]
        layout = _layout(layer, rows) if is_in_doubt and (fast or not fits) and not kinds.is_known(layer) else None
        if layout is not None and layout.batch_axis == 0:
            return layout.rows(output, len(rows), type(layer).__name__)
        if layout is None and fits:
            return output
    raise TypeError(f"Each layer must return one tensor and keep the batch axis, and {layer} does not.")


def _layout(layer: nn.Module, rows: Tensor) -> Layout | None:
    """Return that of a layer's output, or None if it cannot be probed, or a hook would see the probe."""
    known = _probed.setdefault(layer, {})
    if rows.shape[1:] not in known and not kinds.is_watched(layer):
        found = probing.survey(layer, rows[0], may_fail=True)
        known[rows.shape[1:]] = None if found.failure else found.outputs.get("")
    return known.get(rows.shape[1:])
