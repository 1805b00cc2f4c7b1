"""Traces a step that mixes, lays out its memory, and launches its kernels."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from divnorm._kernels import jobs, simd
from divnorm._kernels.cpu.gradients import ParameterSums, output_gradients
from divnorm._kernels.cpu.mixed import kernels
from divnorm._kernels.cpu.mixed.mixers import Products, Sums
from divnorm._kernels.cpu.mixed.mixing import Coupling, mixed_by
from divnorm._kernels.frames import is_channels_last
from divnorm._kernels.fused import stacked_parameters
from divnorm._kernels.probe import NotFusable
from divnorm._kernels.programs import program_for
from divnorm._kernels.reference import StepFunction, loop
from divnorm._kernels.simd.checks import Tensors
from divnorm._kernels.trace import TracedStep


def mixed_program(
    step: StepFunction,
    rest: Sequence[float],
    mixings: int,
    parameters: int,
    dtype: torch.dtype,
    *,
    identity: Hashable = None,
) -> TracedStep | NotFusable:
    """For a step that calls `mix` so many times, never on what came of another call."""

    def opened(drive: Tensor, state: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        heard, sent = list(state[len(rest) :]), []

        def exchange(units: Tensor) -> Tensor:
            if not heard:
                raise NotFusable("it does not mix as its class does")
            sent.append(units)
            return heard.pop(0)

        with mixed_by(exchange):
            response, following = step(drive, state[: len(rest)], given)
        if heard:
            raise NotFusable("it does not mix as its class does")
        return response, [*following, *sent]

    return program_for(opened, [*rest, *[0.0] * mixings], parameters, dtype, identity=identity)


def mixed_scan(
    step: StepFunction,
    program: TracedStep,
    mixing: Coupling,
    mixings: int,
    drive: Tensor,
    state: Sequence[Tensor] | None,
    parameters: Sequence[Tensor],
    keep_state: bool = False,
) -> tuple[Tensor, Sequence[Tensor] | None]:
    """What `loop` gives. The drive is [batch, time, ...] on the CPU, in float32 or float64."""
    # The kernels see each frame in the order of its memory.
    rank, moved = drive.dim() - 1, is_channels_last(drive[:, 0])
    if moved:
        mixing = mixing._replace(axis=(mixing.axis % rank - 2) % (rank - 1) + 1)

    def inward(x: Tensor, axis: int) -> Tensor:
        return x.movedim(axis, -1) if moved else x

    def outward(x: Tensor) -> Tensor:
        return x.movedim(-1, 2) if moved else x

    weight = None if mixing.weight is None else mixing.weight.to(drive.dtype)
    initial = inward(torch.stack(list(state), 1), 2) if state else None
    inputs = inward(drive, 2), weight, inward(stacked_parameters(parameters, drive[:, 0]), 1), initial
    response, final = jobs.run(_Job(step, program, mixing, mixings, keep_state), *inputs)
    return outward(response), outward(final).unbind(1) if keep_state else None


@dataclass
class _Job:
    step: StepFunction
    program: TracedStep
    mixing: Coupling
    mixings: int
    keep_state: bool

    @property
    def family(self) -> TracedStep:
        return self.program

    def sweep(self, *inputs: Any) -> "_Sweep":
        return _Sweep(self, *inputs)

    def plain(self, drive: Tensor, weight: Tensor | None, parameters: Tensor, initial: Tensor | None) -> Tensors:
        rest = [torch.full_like(drive[:, 0], value) for value in self.program.rest[: -self.mixings]]
        with mixed_by(self.mixing._replace(weight=weight).plain):
            response, final = loop(self.step, drive, rest if initial is None else initial.unbind(1), [*parameters])
        return response, torch.stack(list(final), 1) if self.keep_state else None

    def shortened(self) -> "_Job":
        return self

    def random_inputs(self, like: Any, generator: torch.Generator) -> Tensors:
        has_state = len(self.program.rest) > self.mixings
        shape = 1, jobs.TRIAL_FRAMES if has_state else 1, *like[0].shape[2:]
        return jobs.random_scan_inputs(like, shape, generator)


class _Sweep:
    def __init__(
        self, job: _Job, drive: Tensor, weight: Tensor | None, parameters: Tensor, initial: Tensor | None
    ) -> None:
        self.job, self.drive, self.parameters, self.lanes = job, drive, parameters, simd.lanes_of(drive.dtype)
        (batch, time), frame = drive.shape[:2], tuple(drive.shape[2:])
        self.units = math.prod(frame)
        self.state_shape = (batch, len(job.program.rest) - job.mixings, *frame)
        mixer: Sums | Products
        if weight is None:
            mixer, tables = Sums.plan(frame, job.mixing, drive.dtype)
        else:
            mixer, tables = Products.plan(frame, job.mixing.axis % (len(frame) + 1) - 1, weight, self.lanes)
        uniform = math.prod(parameters.shape[1:]) == 1
        self.variant = kernels.Variant(job.program, job.mixings, mixer, uniform)
        self.identity = self.variant, job.keep_state
        self.shares = simd.count_workers(batch, drive.numel())
        self.arguments = {
            **tables,
            "source": simd.dense(drive),
            "parameters": (parameters if uniform else parameters.expand(-1, *frame)).contiguous(),
            "initial": None if initial is None else simd.dense(initial),
            "batch": batch,
            "time": time,
            "units": self.units,
        }

    def forward(self) -> tuple[Tensors, None]:
        response, final = self._empty(self.drive.shape), self._empty(self.state_shape, self.job.keep_state)
        self._launch(kernels.forward, 1, response=response, final=final)
        return (response, final), None

    def backward(self, gradients: Tensors, needed: Sequence[bool], kept: None) -> Tensors:
        """Those of the drive, the weight, the parameters and the initial state."""
        drive = self.drive
        sums = ParameterSums(self.parameters, self.shares, drive.shape[2:], self.variant.uniform)
        sent, heard_grad = (self._empty((self.job.mixings, *drive.shape), needed[1]) for _ in range(2))
        source_grad, initial_grad = self._empty(drive.shape, needed[0]), self._empty(self.state_shape, needed[3])
        self._launch(
            kernels.backward,
            drive.shape[1] + 1,
            **output_gradients(gradients, drive, drive.shape),
            source_grad=source_grad,
            parameter_grad=sums.cells,
            initial_grad=initial_grad,
            sent=sent,
            heard_grad=heard_grad,
        )
        weight_grad = self._correlation(heard_grad, sent) if needed[1] else None
        return [source_grad, weight_grad, sums.gradient(), initial_grad]

    def _correlation(self, *pair: Tensor) -> Tensor:
        """Between their channels, summed over all else."""
        channels, inner = self.arguments["channels"], self.arguments["inner"]
        first, second = (x.view(-1, channels, inner) for x in pair)
        with torch.autocast("cpu", enabled=False):
            if inner < channels:  # a matrix for each frame would be larger than the frame
                return torch.tensordot(first, second, ([0, 2], [0, 2]))
            return (first @ second.mT).sum(0)

    def _empty(self, shape: Sequence[int], wanted: bool = True) -> Any:
        return simd.empty(shape, self.drive.dtype) if wanted else None

    def _launch(self, kernel: Any, pages: int, **arguments: Tensor | None) -> None:
        row = math.ceil(self.units / self.lanes) * self.lanes
        size = row * (2 + pages * (self.state_shape[1] + 2 * self.job.mixings))
        memory = {"scratch": self._empty((self.shares, size)), "scratch_size": size, "row": row}
        simd.launch(kernel, self.variant, self.drive.dtype, self.shares, **self.arguments, **arguments, **memory)
