"""Running a mechanism over time on a GPU, with each thread's work sized to its registers. The host never waits."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm._kernels.checks import OptionalTensors
from divnorm._kernels.planner import NO_POOL, TRIAL_FRAMES, ScanInputs, ScanPlan
from divnorm._kernels.tracer import TracedStep
from divnorm._kernels.triton import kernels
from divnorm._kernels.triton.kernels import GpuVariant, ParameterAxis
from divnorm._kernels.triton.launch import GpuKernel, launch

_THREADS_PER_WARP = 32
_WARPS_PER_PROGRAM = 4
# A thread may hold this much of a segment. With more, too few threads fit a multiprocessor to hide each other's waits.
_FORWARD_BYTES = 4 * 90
_TAPE_BYTES = 4 * 160
_SMALL_TAPE_BYTES = 4 * 80
_SMALL_TAPE_REGISTERS = 96  # With this many registers for each thread, five programs fit a multiprocessor.
_MAX_SEGMENT_FRAMES = 10
_MAX_UNROLLED_STEPS = 28  # Compiling takes time in proportion to the square of the steps written out in a segment.
_MAX_LOAD_BYTES = 16


class GpuLaunch:
    """The launch of the Triton kernels that run a mechanism over time, for units that do not interact.

    It takes no fused convolution, and every frame must be stored, even a repeated one. The input may be in half
    precision. The kernels compute in the parameters' dtype, which is at least float32.
    """

    def __init__(self, plan: ScanPlan, inputs: ScanInputs) -> None:
        """View each frame as a matrix, and choose how many frames and outputs each GPU thread takes at a time."""
        self.plan = plan
        self.source = inputs.source.contiguous()
        self.parameters = inputs.parameters
        self.initial = None if inputs.initial is None else inputs.initial.contiguous()
        self.dtype = self.parameters.dtype
        self.parameter_axis, split = _split_frame(tuple(self.parameters.shape[1:]), plan.window != NO_POOL)
        self.lines = math.prod(plan.output[:split])
        self.columns = math.prod(plan.output[split:])
        # The kernel reads a value of each parameter for every line, or for every column, if it varies with those.
        self.parameter_shape = tuple(
            size if self.parameter_axis == ("line" if axis < split else "column") else 1
            for axis, size in enumerate(plan.output)
        )
        self.budget = _thread_budget(plan.traced, plan.window.size, self.dtype.itemsize, plan.time)
        self.segments = math.ceil(plan.time / self.budget.segment_frames)
        self.forward_variant = self._variant(self.budget.forward_outputs)
        self.identity = self.forward_variant, self.segments > 1, plan.keep_state, plan.needs_checkpoints

    @staticmethod
    def trial_frames(plan: ScanPlan) -> int:
        """Return the number of frames on which to check a plan's kernels against plain torch.

        It is the length of a short sequence that compiles to the same kernels, in float32 and in float64.
        """

        def segmentation(time: int) -> list[tuple[_ThreadBudget, bool, bool]]:
            budgets = (_thread_budget(plan.traced, plan.window.size, itemsize, time) for itemsize in (4, 8))
            return [(x, time % x.segment_frames > 0, time > x.segment_frames) for x in budgets]

        lengths = range(min(TRIAL_FRAMES, plan.time), plan.time + 1)
        return next(time for time in lengths if segmentation(time) == segmentation(plan.time))

    def forward(self) -> tuple[OptionalTensors, Tensor | None]:
        """Run the forward kernel, and return the response, the final state and each channel's summed responses.

        A second result holds the state at every few frames, from which the backward kernel recomputes the others.
        """
        plan = self.plan
        variant = self.forward_variant
        empty = self.parameters.new_empty
        response = self.source if plan.in_place else self.source.new_empty(plan.response_shape)
        final = empty(plan.state_shape) if plan.keep_state else None
        count = self.segments - 1 if self.initial is None else self.segments  # The resting state needs no checkpoint.
        checkpoints = empty(count, *plan.state_shape) if count and plan.needs_checkpoints else None
        sums = empty(plan.batch * plan.time, variant.grid[0], self.columns) if plan.channel_sums else None
        self._launch(
            kernels.forward, variant, response=response, final=final, checkpoints=checkpoints, channel_sums=sums
        )
        return (response, final, None if sums is None else sums.sum(1)), checkpoints

    def backward(self, gradients: OptionalTensors, needed: Sequence[bool], saved: Tensor | None) -> OptionalTensors:
        """Return the gradient of each of the `ScanInputs`, given the states that the forward kernel `saved`."""
        plan = self.plan
        response_grad, final_grad, _ = (None if x is None else x.resolve_neg().contiguous() for x in gradients)
        needs_source, _, needs_parameters, needs_initial = needed
        source_grad = torch.empty_like(self.source) if needs_source else None
        if source_grad is not None and plan.leaves_units_unpooled:
            source_grad[:, plan.output[0] * plan.window.height :].zero_()
            source_grad[:, :, plan.output[1] * plan.window.width :].zero_()
        initial_grad = self.parameters.new_empty(plan.state_shape) if needs_initial else None
        variant = self._variant(self.budget.backward_outputs)
        if self.source.itemsize < self.dtype.itemsize:  # The compiler spends more registers on widening than it needs.
            variant = variant._replace(max_registers=self.budget.max_registers)
        down, across = variant.grid
        parts = plan.batch * {None: down * across, "line": across, "column": down}[self.parameter_axis]
        sums_shape = parts, len(self.parameters), *self.parameter_shape
        sums = self.source.new_empty(sums_shape, dtype=torch.float64) if needs_parameters else None
        self._launch(
            kernels.backward,
            variant,
            checkpoints=saved,
            response_grad=self.source.new_zeros(plan.response_shape) if response_grad is None else response_grad,
            final_grad=final_grad,
            source_grad=source_grad,
            parameter_grad=sums,
            initial_grad=initial_grad,
        )
        parameter_grad = None if sums is None else sums.sum_to_size(self.parameters.shape).to(self.dtype)
        return source_grad, None, parameter_grad, initial_grad

    def _variant(self, outputs_per_thread: int) -> GpuVariant:
        """Return the settings to compile into a kernel, given how many outputs each GPU thread is to compute."""
        plan = self.plan
        tile, warps = _tile_shape(self.lines, self.columns, outputs_per_thread, self.parameter_axis)
        return GpuVariant(
            traced=plan.traced,
            window=plan.window,
            element=f"tl.float{8 * self.dtype.itemsize}",
            lines=self.lines,
            columns=self.columns,
            units=math.prod(plan.frame),
            unpooled_width=0 if plan.window == NO_POOL else plan.frame[1],
            tile=tile,
            warps=warps,
            parameter_axis=self.parameter_axis,
            segment_frames=self.budget.segment_frames,
            has_short_segment=plan.time % self.budget.segment_frames > 0,
            skips_frames=plan.skipped > 0,
            channel_sums=plan.channel_sums,
        )

    def _launch(self, kernel: GpuKernel, variant: GpuVariant, **tensors: Tensor | None) -> None:
        """Queue a kernel on the GPU, with the mechanism's input, parameters and initial state, and further `tensors`.

        One Triton program runs for each sample and each block of a frame's outputs.
        """
        parameters = self.parameters.expand(-1, *self.parameter_shape).contiguous() if len(self.parameters) else None
        tensors = {"source": self.source, "parameters": parameters, "initial": self.initial} | tensors
        sizes = {"time": self.plan.time, "skipped": self.plan.skipped}
        count = self.plan.batch * math.prod(variant.grid)
        launch(
            kernel, variant, tensors, sizes, programs=count, warps=variant.warps, max_registers=variant.max_registers
        )


@lru_cache(maxsize=256)
def _split_frame(parameter_shape: tuple[int, ...], is_pooled: bool) -> tuple[ParameterAxis, int]:
    """Choose how to flatten a frame into a matrix of lines and columns, so that parameters vary along only one.

    Return "line" or "column" for that one, or None for scalar parameters, and the first axis of the frame that goes
    into the columns.
    """
    varying = [axis for axis, size in enumerate(parameter_shape) if size > 1]
    if not varying:
        return None, 2 if is_pooled else 0
    return ("column", varying[0]) if varying[-1] == len(parameter_shape) - 1 else ("line", varying[-1] + 1)


class _ThreadBudget(NamedTuple):
    """How much one GPU thread holds in registers at a time: how many frames, and how many outputs in each pass."""

    segment_frames: int
    forward_outputs: int
    backward_outputs: int
    max_registers: int | None
    """The backward pass can keep to this limit without spilling. There is one only if its tape is small."""


@lru_cache(maxsize=1024)
def _thread_budget(traced: TracedStep, window_size: int, itemsize: int, time: int) -> _ThreadBudget:
    """Choose how many frames and outputs of a mechanism's step one GPU thread can hold in its registers at a time.

    More frames come first, because fewer states must then be saved for the backward pass. Registers that are left go to
    more outputs, which make loads wider.
    """
    frame_bytes = itemsize * (window_size * _values_on_tape(traced) + 1)
    frames_that_fit = _TAPE_BYTES // frame_bytes
    longest = max(min(frames_that_fit, _MAX_SEGMENT_FRAMES, _MAX_UNROLLED_STEPS // window_size), 1)
    segment = math.ceil(time / math.ceil(time / longest))
    forward = _FORWARD_BYTES // (itemsize * window_size * (segment + 2 * traced.states))
    forward = _previous_power_of_two(min(forward, _MAX_LOAD_BYTES // itemsize))
    backward = 2 if frames_that_fit >= 2 * max(segment, 3) else 1
    is_small = backward == 2 and backward * segment * frame_bytes <= _SMALL_TAPE_BYTES
    return _ThreadBudget(segment, forward, backward, _SMALL_TAPE_REGISTERS if is_small else None)


@lru_cache(maxsize=1024)
def _tile_shape(lines: int, columns: int, per_thread: int, axis: ParameterAxis) -> tuple[tuple[int, int], int]:
    """Return the shape of the block that one Triton program takes of a `[lines, columns]` frame, and its warp count.

    The block is as wide as it can be without many idle threads. If the parameters vary by column, each program stores a
    partial gradient for every column, so its block is only as wide as a full memory transaction needs.
    """
    size = _THREADS_PER_WARP * _WARPS_PER_PROGRAM * per_thread
    across = min(_THREADS_PER_WARP if axis == "column" and lines > 1 else size, _next_power_of_two(columns))
    while across > _THREADS_PER_WARP and lines > 1 and -columns % across > columns / 16:
        across //= 2
    down = min(size // across, _next_power_of_two(lines))
    return (down, across), max(down * across // (_THREADS_PER_WARP * per_thread), 1)


def _values_on_tape(traced: TracedStep) -> int:
    """Count the values of a step's forward pass that its backward pass uses, for one unit and one frame.

    Each takes up a GPU register. Values that depend only on parameters are the same in all frames, and do not count.
    """
    forward = traced.forward
    varying = set(forward.inputs[: 1 + traced.states])
    for operation in forward.operations:
        if varying.intersection(operation.operands):
            varying.add(operation.result)
    # A state variable is counted once, as an output of the frame before.
    as_output: dict[object, object] = dict(zip(forward.inputs[1:], forward.outputs[1:], strict=False))
    used = {x for operation in traced.backward.operations for x in operation.operands if x in varying}
    return max(len({as_output.get(x, x) for x in used}), 1)


def _previous_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
