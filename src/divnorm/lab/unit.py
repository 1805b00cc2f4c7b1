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

from divnorm.devices import device_of
from divnorm.scan import Frames
from divnorm.stimuli import Grating, display
from divnorm.temporal import Sequential, Temporal, evaluating, taps
from divnorm.temporal.layouts import channel_axis
from divnorm.temporal.names import find

_PHASES = (0, 90, 180, 270)
_IMAGES_AT_A_TIME = 16


class _Reached(Exception):
    """Spares the layers after the unit's."""


class Unit:
    """Maps grey images [n, size, size], shown on mid-grey and centred on its receptive field, to its responses [n].

    A model that adapts gives its response to the first frame.

    Args:
        model: For [batch, channels, height, width] from 0 to 1, or for sequences of those.
        frame_shape: [channels, height, width].
        position: The unit's place in its map. By default the middle.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str,
        channel: int,
        frame_shape: Sequence[int],
        position: Sequence[int] | None = None,
    ) -> None:
        if len(found := find(model, layer)) > 1 or len(frame_shape) != 3:
            raise ValueError(
                f"A unit needs one layer and a frame_shape of (channels, height, width), not "
                f"{', '.join(x.name for x in found[:4])} and {tuple(frame_shape)}."
            )
        self.model, self.layer, self.channel, self.position = model, found[0], channel, position
        self.frame_shape, self.size = tuple(frame_shape), min(frame_shape[1:])
        self.centre, self.width = self._field()

    def __call__(self, images: Tensor) -> Tensor:
        responses = []
        for some in images.split(_IMAGES_AT_A_TIME):
            margins = []
            for extent, centre, own in zip(self.frame_shape[:0:-1], self.centre[::-1], some.shape[:0:-1], strict=True):
                before = round(centre - (own - 1) / 2)
                margins += [before, extent - own - before]
            frames = functional.pad(some, margins, value=0.5)[:, None].expand(-1, *self.frame_shape)
            with evaluating(self.model):
                responses.append(self._column(frames)[:, self.channel])
        return torch.cat(responses)

    @cached_property
    def preferred(self) -> Grating:
        """The orientation, frequency and diameter that drive it most at its best phase, at a contrast of 0.3."""
        frequencies = np.geomspace(min(0.5 / self.width, 0.1), 0.4, 8)
        best = Grating(self.size, diameter=min(self.width, self.size - 2))
        best = self._best(best, orientation=np.arange(0, 180, 22.5), frequency=frequencies)
        nearby = np.sqrt(frequencies[1] / frequencies[0]) ** np.array([0, -1, 1])
        best = self._best(
            best, orientation=(best.orientation + np.array([0, -7.5, 7.5])) % 180, frequency=best.frequency * nearby
        )
        return replace(self._best(best, diameter=np.geomspace(2, self.size - 2, 16)), contrast=0.3)

    def _best(self, grating: Grating, **levels: np.ndarray) -> Grating:
        """Of diameters, the first that comes within 5% of the largest rise above the blank."""
        changes: list[dict[str, Any]] = [
            dict(zip(levels, map(float, x), strict=True)) for x in product(*levels.values())
        ]
        options = [replace(grating, **change) for change in changes]
        shown = (torch.stack([display(replace(option, phase=phase)) for phase in _PHASES]) for option in options)
        rises = torch.stack([self(images).max() for images in shown]) - self(torch.full((1, 1, 1), 0.5))
        if not rises.max() > 0:
            raise ValueError(f"No grating drives channel {self.channel} of {self.layer.name}. Choose another channel.")
        return options[int((rises >= (0.95 if "diameter" in levels else 1) * rises.max()).int().argmax())]

    def _field(self) -> tuple[list[float], float]:
        """The centre and width of the gradient's energy, for all channels at the unit's place, in noise."""
        noise = torch.rand(4, *self.frame_shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
        with evaluating(self.model), torch.enable_grad():
            column = self._column(noise)
            if not 0 <= self.channel < column.shape[1]:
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

    def _column(self, frames: Tensor) -> Tensor:
        """[n, channels] at the unit's place."""
        rows = self._output(frames)
        middle = [extent // 2 for extent in rows.shape[1:-1]]
        if rows.dim() == 3:  # tokens: a square of patches, after any that stand for the whole image
            side = math.isqrt(rows.shape[1])
            middle = [rows.shape[1] - side**2 + side // 2 * (side + 1)]
        return rows.movedim(0, -2)[tuple(middle if self.position is None else self.position)].cpu()

    def _output(self, frames: Tensor) -> Tensor:
        seen = []

        def stop(output: Frames, memory: taps.Memory) -> Frames:
            rows = output.every_frame().rows
            seen.append(rows.movedim(channel_axis(self.model, self.layer.module, rows.dim(), memory.channel_axis), -1))
            raise _Reached

        is_temporal = any(isinstance(part, Temporal) for part in self.model.modules())
        frames = frames.to(device_of(self.model, frames.device), next(self.model.parameters(), frames).dtype)
        tap = taps.Tap(self.layer.module, self.layer.call, output=stop, needs_channels=True)
        with taps.attached([tap]), suppress(_Reached):
            (self.model if is_temporal else Sequential(self.model))(frames[:, None])
        if not seen:
            raise ValueError(f"The layer {self.layer.name} did not run. Choose one that does.")
        return seen[0]
