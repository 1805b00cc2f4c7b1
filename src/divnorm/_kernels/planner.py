"""The description of a *scan*, which is one run of a mechanism's step over all frames, on whichever device.

It also has the same computation in plain torch, against which the kernels are checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from divnorm._kernels.autograd import Launch
from divnorm._kernels.checks import OptionalTensors, random_like
from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.reference import Coupling, StepFunction, override_coupling, reference_scan
from divnorm._kernels.simd import Value
from divnorm._kernels.tracer import TracedStep

TRIAL_FRAMES = 4
"""A scan's kernel is checked on a sequence of this length, which is enough for a response to act on a later one."""

ChannelSums = Literal["signed", "absolute"] | None
"""A request to sum each channel's responses, or their magnitudes, over a frame before it is pooled."""


class PoolWindow(NamedTuple):
    """The window of a max-pool whose stride equals its size."""

    height: int = 1
    width: int = 1

    @property
    def size(self) -> int:
        """Return the number of units in one window."""
        return self.height * self.width

    def covers(self, image_height: int, image_width: int) -> bool:
        """Return whether every pixel of an image of this size lies in some window."""
        return image_height % self.height == 0 and image_width % self.width == 0

    def offsets(self, image_width: Value, channels: Value) -> list[Value]:
        """Return the flat offset of each pixel of a pooling window from its top left one, in a channels-last image."""
        return [(y * image_width + x) * channels for y in range(self.height) for x in range(self.width)]


NO_POOL = PoolWindow()


class ScanInputs(NamedTuple):
    """The tensors that go into one run of a mechanism over time, all of which can have gradients.

    The axes of each frame are permuted into the order that they have in memory.
    """

    source: Tensor
    """This is the drive or the convolution's input, as `[rows, ...]` or, with a coupling, as `[batch, time, ...]`."""
    weights: Tensor | None
    """These are the filters of the convolution, or the matrix of the coupling."""
    parameters: Tensor
    """The parameters are stacked on the first axis, and each broadcasts against a frame."""
    initial: Tensor | None
    """The initial state is `[batch, states, ...]`, or None to start at rest."""


class ScanBackend(Protocol):
    """A class that launches the kernels which run a mechanism over time, on one kind of device."""

    def __call__(self, plan: ScanPlan, inputs: ScanInputs) -> Launch:
        """Return the `Launch` that runs a mechanism's kernels with the settings in `plan`, on the tensors `inputs`."""

    def trial_frames(self, plan: ScanPlan) -> int:
        """Return the length of a short sequence that uses the same kernels as `plan`, on which to check them."""


class ScanPlan(NamedTuple):
    """The settings of one run of a mechanism over time: its step, its shapes, and any fused convolution or pool.

    The tensors are in `ScanInputs`. It is a `KernelOperation` whose outputs are the response, the final state, and the
    sum of each channel's responses in each frame.
    """

    backend: ScanBackend
    step: StepFunction
    traced: TracedStep
    frame: tuple[int, ...]
    """One frame of the drive has this shape, which is `[height, width, channels]` with a convolution or a pool."""
    batch: int
    time: int
    keep_state: bool
    runs: Tensor | None = None
    """This `[batch, time]` table holds each frame's row in the source. It is None if no frames share a row."""
    skipped: int = 0
    """This many frames at the start of each sequence get no response."""
    convolution: ThinConvolution | None = None
    coupling: Coupling | None = None
    window: PoolWindow = NO_POOL
    in_place: bool = False
    channel_sums: ChannelSums = None
    needs_checkpoints: bool = False
    """A backward pass may follow, for which a GPU must store some states."""

    @property
    def output(self) -> tuple[int, ...]:
        """Return the shape of one frame of the response, after the pool."""
        if self.window == NO_POOL:
            return self.frame
        height, width, channels = self.frame
        return height // self.window.height, width // self.window.width, channels

    @property
    def response_shape(self) -> tuple[int, ...]:
        """Return the shape of the response. Batch and time are one axis, unless the mechanism's units interact."""
        if self.coupling:
            return self.batch, self.time, *self.frame
        return self.batch * (self.time - self.skipped), *self.output

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.batch, self.traced.states, *self.frame

    @property
    def leaves_units_unpooled(self) -> bool:
        """Return whether the max-pool leaves out units at the image's bottom or right edge. The kernels skip those."""
        return self.window != NO_POOL and not self.window.covers(*self.frame[:2])

    @property
    def family(self) -> TracedStep:
        return self.traced

    def prepare(self, *inputs: Any) -> Launch:
        return self.backend(self, ScanInputs(*inputs))

    def reference(self, *inputs: Any) -> OptionalTensors:
        """Compute the response, the final state and each channel's summed responses in a plain loop over frames."""
        source, weights, parameters, initial = inputs
        rows = source.to(parameters.dtype) if self.convolution is None else self.convolution.reference(source, weights)
        drive = rows.reshape(self.batch, self.time, *self.frame) if self.runs is None else rows[self.runs]
        state: Sequence[Tensor] = [torch.full_like(drive[:, 0], value) for value in self.traced.rest]
        if initial is not None:
            state = initial.unbind(1)
        # The step's own coupling has other axes than the drive here, and a weight that is not among these inputs.
        with override_coupling(self.coupling._replace(weight=weights).apply) if self.coupling else nullcontext():
            response, state = reference_scan(self.step, drive, state, [*parameters])
        sums = None
        if self.channel_sums:
            sums = (response.abs() if self.channel_sums == "absolute" else response).flatten(0, 1).sum((1, 2))
        response = response[:, self.skipped :].flatten(0, 1)
        if self.window != NO_POOL:
            response = functional.max_pool2d(response.movedim(-1, 1), self.window).movedim(1, -1)
        response = response.reshape(self.response_shape).to(source.dtype)
        return response, torch.stack(list(state), 1) if self.keep_state else None, sums

    def shortened(self) -> ScanPlan:
        """Return the same settings for one short sequence, on which the kernels are checked against plain torch.

        That sequence has repeated frames, and frames whose response is dropped, if the real ones do.
        """
        time = self.backend.trial_frames(self)
        runs = None if self.runs is None else (torch.arange(time, device="cpu")[None] + 1) // 2
        return self._replace(batch=1, time=time, runs=runs, skipped=time - 1 if self.skipped else 0)

    def random_inputs(self, like: Any, generator: torch.Generator) -> ScanInputs:
        """Draw small inputs on which to check the kernels. They resemble `like`, the inputs of the real call.

        The parameters stay near the real ones and in their ranges, but avoid values such as 0, which would hide faults.
        """
        source, weights, parameters, initial = like
        if weights is not None:
            weights = random_like(weights, generator) / len(weights) ** 0.5
        if initial is not None:
            initial = 0.1 * random_like(initial[:1], generator).abs()
        parameters = 0.8 * parameters.detach().nan_to_num() + 0.1 + 0.05 * random_like(parameters, generator)
        rows = self.time if self.runs is None else int(self.runs.max()) + 1
        row_shape = self.frame if self.convolution is None else self.convolution.image
        return ScanInputs(random_like(source, generator, (rows, *row_shape)), weights, parameters, initial)
