"""One unit of a convolutional network, as a cell for the grating protocols."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm._hooks import probing, taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.isolation import keeping_generators
from divnorm._hooks.layouts import channel_axis
from divnorm._kernels import Frames
from divnorm.devices import as_tensor, device_of, precision_of
from divnorm.lab.presentation import Start
from divnorm.lab.protocols.courses import ROUNDING
from divnorm.lab.protocols.experiment import checked_images
from divnorm.lab.protocols.settling import settle
from divnorm.lab.protocols.timing import Clock
from divnorm.lab.recorder import Recorder
from divnorm.stimuli import Grating, display
from divnorm.temporal import Sequential, Temporal, evaluating
from divnorm.temporal.names import find

_PHASES = (0, 90, 180, 270)
_FRAMES_AT_A_TIME = 16
_GREY = 0.5


class _Reached(Exception):
    """Spares the layers after the unit's."""


class Unit:
    """Maps grey images [n, size, size], shown on mid-grey and centred on its receptive field, to its responses [n].

    A response is the unit's activity less that to mid-grey. A model that adapts first sees mid-grey until it is steady,
    and is read from the first frame at which the layer answers an image, which is its `lag`.

    Args:
        model: For [batch, channels, height, width] from 0 to 1, or for sequences of those.
        frame_shape: [channels, height, width].
        position: The unit's place in its map. By default the middle.
        duration: The frames for which each image is shown, and over which the response is averaged.
        settling: The frames of mid-grey to start with, if not as many as the model needs.
    """

    @torch.inference_mode(False)  # the receptive field is found from a gradient
    def __init__(
        self,
        model: nn.Module,
        layer: str,
        channel: int,
        frame_shape: Sequence[int],
        position: Sequence[int] | None = None,
        *,
        duration: int = 1,
        settling: int | None = None,
    ) -> None:
        if len(found := find(model, layer)) > 1 or len(frame_shape) != 3:
            raise ValueError(
                f"A unit needs one layer and a frame_shape of (channels, height, width), not "
                f"{', '.join(x.name for x in found[:4])} and {tuple(frame_shape)}."
            )
        self.model, self.layer, self.channel, self.position = model, found[0], channel, position
        self.frame_shape, self.size = tuple(frame_shape), min(frame_shape[1:])
        self.duration = Clock(None).frames("duration", duration, 1)
        self.settling = Clock(None).settling(settling)
        self._adapts = any(isinstance(part, Temporal) for part in model.modules())
        self._streams = Recorder(model, self.layer.name, "mean").streams
        if not self._adapts:
            calls = probing.survey(model, self._noise()[0].to(device_of(model))).layers
            self._check_one_place(len(calls.get(self.layer.name, ())))
        start, self.lag = self._settle()
        self.centre, self.width = self._field(start)

    def __setattr__(self, name: str, value: Any) -> None:
        if "width" in vars(self) and name != "preferred":
            raise AttributeError(f"A unit's {name} is fixed, since its receptive field is measured. Make a new Unit.")
        super().__setattr__(name, value)

    def __call__(self, images: Tensor) -> Tensor:
        return self._responses(self._checked(images), self._settle()[0])

    def activity(self, images: Tensor) -> Tensor:
        """The responses, before that to mid-grey is subtracted."""
        return self._activity(self._checked(images), self._settle()[0])

    def _checked(self, images: Tensor) -> Tensor:
        images = checked_images(images)
        if images.dim() != 3 or min(images.shape[1:]) > max(self.frame_shape[1:]):
            raise ValueError(
                f"A unit takes grey images [n, size, size] that fit frames of {self.frame_shape}, not "
                f"{list(images.shape)}."
            )
        return images

    @cached_property
    def preferred(self) -> Grating:
        """The orientation, frequency and diameter that drive it most at its best phase, at a contrast of 0.3."""
        start = self._settle()[0]
        widest = max(self.size - 2, 2)
        frequencies = np.geomspace(min(0.5 / self.width, 0.1), 0.4, 8)
        best = Grating(self.size, diameter=min(self.width, widest))
        best = self._best(best, start, orientation=np.arange(0, 180, 22.5), frequency=frequencies)
        nearby = np.sqrt(frequencies[1] / frequencies[0]) ** np.array([0, -1, 1])
        orientations = (best.orientation + np.array([0, -7.5, 7.5])) % 180
        best = self._best(best, start, orientation=orientations, frequency=(best.frequency * nearby).clip(max=0.49))
        return replace(self._best(best, start, diameter=np.geomspace(2, widest, 16)), contrast=0.3)

    def _best(self, grating: Grating, start: Start, **levels: np.ndarray) -> Grating:
        """Of diameters, the first that comes within 5% of the largest rise above the blank."""
        changes: list[dict[str, Any]] = [
            dict(zip(levels, map(float, x), strict=True)) for x in product(*levels.values())
        ]
        options = [replace(grating, **change) for change in changes]
        shown = torch.stack([display(replace(option, phase=phase)) for option in options for phase in _PHASES])
        with keeping_generators(device_of(self.model)):
            rises = self._responses(shown, start).view(len(options), -1).amax(1)
        if not rises.max() > 0:
            raise ValueError(f"No grating drives channel {self.channel} of {self.layer.name}. Choose another channel.")
        return options[int((rises >= (0.95 if "diameter" in levels else 1) * rises.max()).int().argmax())]

    def _settle(self) -> tuple[Start, int]:
        """Return the model's start in mid-grey, and the layer's lag. A start is not kept, since models change."""
        noise = self._noise()
        grey = torch.full_like(noise, _GREY)
        if not self._adapts:
            return Start(grey[0]), 0
        settled = settle(self.model, torch.stack([grey, noise], 1), self.layer.name, self.settling)
        self._check_one_place(len(settled.lags))
        return settled.start, max(settled.lags.values())

    def _check_one_place(self, calls: int) -> None:
        if calls > 1:
            raise ValueError(f"{self.layer.name} runs at {calls} places. Choose one, such as {self.layer.name}#1.")

    def _responses(self, images: Tensor, start: Start) -> Tensor:
        blank = self._activity(torch.full_like(images[:1], _GREY), start)
        responses = self._activity(images, start) - blank
        return responses.masked_fill(responses.abs() <= ROUNDING * blank.abs(), 0)

    def _activity(self, images: Tensor, start: Start) -> Tensor:
        margins = []
        for extent, centre, own in zip(self.frame_shape[:0:-1], self.centre[::-1], images.shape[:0:-1], strict=True):
            before = round(centre - (own - 1) / 2)
            margins += [before, extent - own - before]
        frames = self.lag + self.duration + (0 if self._streams else start.frames)
        parts = []
        with evaluating(self.model):
            for some in images.split(max(_FRAMES_AT_A_TIME // frames, 1)):
                shown = functional.pad(some, margins, value=_GREY)[:, None].expand(-1, *self.frame_shape)
                parts.append(self._column(shown, start)[:, self.channel])
        return torch.cat(parts)

    def _noise(self) -> Tensor:
        """Return four frames of noise, in the precision of the model."""
        noise = torch.rand(4, *self.frame_shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        return noise.to(precision_of(self.model, noise.dtype))

    def _field(self, start: Start) -> tuple[list[float], float]:
        """The centre and width of the gradient's energy, for all channels at the unit's place, in noise."""
        noise = self._noise().requires_grad_()
        with evaluating(self.model), torch.enable_grad(), keeping_generators(device_of(self.model)):
            column = self._column(noise, start)
            if self.channel not in range(column.shape[1]):
                raise ValueError(f"{self.layer.name} has channels 0 to {column.shape[1] - 1}, not {self.channel}.")
            energy = torch.autograd.grad(column.square().sum(), noise)[0].double().square().sum((0, 1))
        if not energy.sum() > 0:
            raise ValueError(f"The image has no effect on {self.layer.name}. Choose another layer.")
        centres, widths = [], []
        for profile in energy.sum(1) / energy.sum(), energy.sum(0) / energy.sum():
            places = torch.arange(len(profile), dtype=profile.dtype)
            centres.append(float(profile @ places))
            widths.append(4 * float(profile @ (places - centres[-1]) ** 2) ** 0.5)
        return centres, max(*widths, 3)

    def _column(self, frames: Tensor, start: Start) -> Tensor:
        """[n, channels] at the unit's place."""
        rows = self._output(frames, start, self.lag + self.duration)
        extents = list(rows.shape[1:-1])
        middle = [extent // 2 for extent in extents]
        if rows.dim() == 3:  # tokens: a square of patches, after any that stand for the whole image
            side = math.isqrt(rows.shape[1])
            middle = [rows.shape[1] - side**2 + side // 2 * (side + 1)]
        place = middle if self.position is None else as_tensor(self.position).flatten().tolist()
        if len(place) != len(extents) or not all(x in range(-n, n) for x, n in zip(place, extents, strict=True)):
            raise ValueError(f"The position {place} is not in the map of {self.layer.name}, whose shape is {extents}.")
        column = rows.movedim(0, -2)[tuple(map(int, place))]
        return column.unflatten(0, (len(frames), -1))[:, self.lag :].mean(1).cpu()

    def _output(self, frames: Tensor, start: Start, time: int) -> Tensor:
        """Hold each frame for some time, and return the layer's [frames × time, ..., channels]."""
        sequences = frames.to(start.blank)[:, None].expand(-1, time, *self.frame_shape)
        sequences = (sequences if self._streams else start.before(sequences)).to(device_of(self.model), copy=True)
        options = {"carry": Carry(start.state_for(len(frames)), wanted=False)} if self._streams else {}
        seen: list[Tensor] = []

        def stop(output: Frames, memory: taps.Memory) -> Frames:
            axis = channel_axis(self.model, self.layer.module, output.rows.dim(), memory.channel_axis)
            seen.append(output.sequence().movedim(1 + axis, -1).clone())
            if sum(x.shape[1] for x in seen) >= sequences.shape[1]:
                raise _Reached
            return output

        tap = taps.Tap(self.layer.module, self.layer.call, output=stop, needs_channels=True)
        with taps.attached([tap]), taps.lead_in(0 if self._streams else start.frames), suppress(_Reached):
            (self.model if self._adapts else Sequential(self.model))(sequences, **options)
        if not seen:
            raise ValueError(f"The layer {self.layer.name} did not run. Choose one that does.")
        return torch.cat(seen, 1)[:, -time:].flatten(0, 1)
