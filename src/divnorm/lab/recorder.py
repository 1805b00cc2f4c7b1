"""Shows a model one chunk of frames, and collects what its layers did. Every recording goes through this."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.layouts import channel_axis
from divnorm._hooks.outputs import activation
from divnorm._kernels import Frames, joined
from divnorm._kernels.compat import uncompiled
from divnorm.devices import CPU, as_tensor, device_of
from divnorm.lab.reductions import Reduce, Reduction
from divnorm.temporal import Adapted, Mechanism, Sequential, Temporal, evaluating
from divnorm.temporal import layers as kinds
from divnorm.temporal.names import OUTPUT, Layer, find, has_state, mechanisms_in

Model = Callable[[Tensor], Any]
"""Anything that takes [batch, time, ...]."""
SequenceModel = Model
Names = str | Iterable[str] | None

_NUMBERS_AT_A_TIME = 1 << 19  # of input
_MORE_ON_A_GPU = 8  # times, or it would wait for the host
_FEWEST_FRAMES = 32  # with fewer, passing the state on would cost more than the frames themselves
_SUMMARIES: dict[Any, Any] = {"mean": "means", "channels": "means", "magnitude": "magnitudes"}


class Recorder:
    """With no `layers`, it records every mechanism, or the output of a model that has none."""

    def __init__(
        self,
        model: Model,
        layers: Names,
        reduce: Reduce,
        *,
        state: bool = False,
        fields: Mapping[str, Mapping[str, Tensor]] | None = None,
    ) -> None:
        self.model = uncompiled(model)  # taps would only make torch.compile start again
        self.module = self.model if isinstance(self.model, nn.Module) else nn.Identity()
        chosen = mechanisms_in(self.module) if layers is None else find(self.module, layers)
        self.layers = chosen or find(self.module, OUTPUT)
        if state and not any(has_state(layer.module) for layer in self.layers):
            raise ValueError("None of these layers has a state. Name a mechanism, or leave out state=True.")
        self.reduce, self.state, self.fields = reduce, state, fields
        self.streams = isinstance(self.model, Temporal) and _takes_carry(self.model)
        self.reductions: dict[str, Reduction] = {}
        self._pieces: dict[tuple[str, int, str], list[Tensor]] = defaultdict(list)
        self._output_axis: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        summary = None if self.fields or callable(self.reduce) else _SUMMARIES.get(self.reduce)
        tap = partial(taps.Tap, needs_channels=bool(self.fields) or self.reduce in (None, "channels"))
        watching = [
            tap(x.module, x.call, output=partial(self._on_output, x), content_with=summary)
            for x in self._inner_layers()
        ]
        if isinstance(self.module, Sequential | Adapted) and len(watching) < len(self.layers):
            watching.append(tap(self.module, output=self._note_output_axis))
        if self.state:
            with_state = [layer for layer in self.layers if has_state(layer.module)]
            watching += [tap(x.module, x.call, around=partial(self._on_call, x)) for x in with_state]
        with evaluating(self.model), taps.attached(watching):
            yield

    def shape_of_chunks(self, frame_size: int, time: int) -> tuple[int, int]:
        """How many sequences and frames to show at a time."""
        numbers = _NUMBERS_AT_A_TIME * (1 if device_of(self.module) == CPU else _MORE_ON_A_GPU)
        frames = max(numbers // max(frame_size, 1), 1)
        return max(frames // time, 1), max(frames, _FEWEST_FRAMES) if self.streams else time

    chunk_shape = shape_of_chunks

    def play(self, chunk: Tensor, carry: Carry) -> dict[str, Tensor]:
        """Each recording as [batch, time, ...], on the CPU."""
        chunk = self._prepared(chunk)
        self._pieces.clear()
        try:
            output = self.model(chunk, carry=carry) if self.streams else self.model(chunk)
        except (RuntimeError, ValueError) as error:
            error.add_note(
                f"The model was given [batch, time, ...] = {list(chunk.shape)}. A model for single frames needs "
                "dn.adapt or dn.Sequential, and a single image needs a first axis: x[None]."
            )
            if not chunk.is_floating_point():
                error.add_note(f"The frames are {chunk.dtype}. For a model that takes 0 to 1, divide video by 255.")
            raise
        for layer in self.layers:
            if layer.module is self.module:
                sequence = activation(_as_tensors(output))
                check_output(sequence, chunk)
                self._keep(layer, taps.Memory(1, channel_axis=self._output_axis), "", Frames.of(sequence))
        return dict(self._collected(chunk.shape[:2]))

    def output_for(self, chunk: Tensor) -> Tensor:
        """Return the model's own activation for a whole sequence."""
        return activation(_as_tensors(self.model(self._prepared(chunk))))

    def mixes_sequences(self) -> bool:
        """Return whether a sequence's response depends on the rest of its batch, as far as can be told."""
        adapted = [part for part in self.module.modules() if isinstance(part, Adapted)]
        return kinds.uses_batch_statistics(self.module) or any(part.mixes_frames() for part in adapted)

    def _prepared(self, chunk: Tensor) -> Tensor:
        """Return the chunk on the model's device, and in its weights' precision. Integers stay integers."""
        weights = next((x for x in self.module.parameters() if x.dim() > 1 and x.is_floating_point()), chunk)
        spares_input = type(self.model) in (Sequential, Adapted) or isinstance(self.model, Mechanism)
        dtype = weights.dtype if chunk.is_floating_point() else chunk.dtype
        return chunk.to(device_of(self.module, chunk.device), dtype, copy=not spares_input)

    def _note_output_axis(self, frames: Frames, memory: taps.Memory) -> Frames:
        self._output_axis = memory.channel_axis
        return frames

    def _inner_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.module is not self.module]

    def _on_output(self, layer: Layer, frames: Frames, memory: taps.Memory) -> Frames:
        self._keep(layer, memory, "", frames)
        return frames

    def _on_call(self, layer: Layer, respond: taps.Respond, memory: taps.Memory, drive: Tensor, carry: Carry) -> Tensor:
        """A kernel gives only the last state, so this goes frame by frame."""
        own, responses = Carry(carry.state), []
        for frame in drive.split(1, 1):
            responses.append(respond(frame, own))
            for part, value in _parts(own.state):
                self._keep(layer, memory, part, Frames(value, len(value), 1))
        carry.state = own.state
        return joined(responses)

    def _keep(self, layer: Layer, memory: taps.Memory, part: str, frames: Frames) -> None:
        call = memory.call
        if (key := f"{layer.name}#{call}") not in self.reductions:
            fields = self.fields and (self.fields.get(key) or self.fields[layer.name])
            axis = channel_axis(self.module, layer.module, frames.rows.dim(), memory.channel_axis)
            self.reductions[key] = Reduction(self.reduce, axis, fields or None)
        reduced = frames._replace(rows=self.reductions[key](frames.rows).cpu())
        self._pieces[layer.name, call, part].append(reduced.sequence())

    def _collected(self, shape: torch.Size) -> Iterator[tuple[str, Tensor]]:
        for layer in self.layers:
            own = sorted((key for key in self._pieces if key[0] == layer.name), key=lambda key: (key[1], bool(key[2])))
            if not own:
                raise ValueError(f"The layer {layer.name} did not run. Choose one that does.")
            for key in own:
                (_, call, part), pieces = key, self._pieces[key]
                if {len(x) for x in pieces} != {shape[0]} or sum(x.shape[1] for x in pieces) != shape[1]:
                    raise ValueError(
                        f"The layer {layer.name} does not get each frame once. Give each place in the model a "
                        "mechanism of its own."
                    )
                name = f"{layer.name}#{call}" if layer.call is None and own[-1][1] > 1 else layer.name
                self.reductions[name + part] = self.reductions[f"{layer.name}#{call}"]
                yield name + part, pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def check_output(sequence: Tensor, chunk: Tensor) -> None:
    if sequence.shape[:2] != chunk.shape[:2]:
        raise ValueError(
            f"The model must give [batch, time, ...], and gave {list(sequence.shape)} for "
            f"{list(chunk.shape)}. Put a model for single frames in dn.Sequential, or use dn.adapt."
        )


def _takes_carry(model: nn.Module) -> bool:
    """A subclass's own `forward` may not pass a state on."""
    return "carry" in signature(model.forward).parameters


def _parts(state: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(state, Tensor):
        yield prefix, state
    else:
        for name, part in zip(getattr(state, "_fields", range(len(state))), state, strict=True):
            yield from _parts(part, f"{prefix}.{name}")


def _as_tensors(output: Any) -> Any:
    """A plain function may answer in NumPy."""
    return as_tensor(output) if hasattr(output, "__array__") else output
