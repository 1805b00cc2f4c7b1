"""The two ways to run a mechanism's step over time on kernels: for independent units, and for units that interact.

The kernels see the axes of each frame in memory order, so channels-last tensors are permuted on the way in and out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from divnorm._kernels import dispatch
from divnorm._kernels.autograd import run_operation
from divnorm._kernels.cpu.scan import CoupledLaunch, ElementwiseLaunch
from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.frames import Frames, is_channels_last
from divnorm._kernels.planner import NO_POOL, ChannelSums, PoolWindow, ScanPlan
from divnorm._kernels.reference import Coupling, StepFunction
from divnorm._kernels.tracer import TracedStep
from divnorm._kernels.triton.scan import GpuLaunch


class ScanResult(NamedTuple):
    """A mechanism's response from a kernel, with its final state and each channel's summed responses if requested."""

    frames: Frames
    state: Sequence[Tensor] | None
    channel_sums: Tensor | None
    """The sums are `[batch × time, channels]`, and have no gradients."""


def working_dtype(drive: Tensor) -> torch.dtype:
    """Return the dtype in which to compute: at least float32, since a half-precision state would stop decaying."""
    return torch.promote_types(drive.dtype, torch.float32)


def elementwise_scan(
    step: StepFunction,
    traced: TracedStep,
    frames: Frames,
    state: Sequence[Tensor] | None,
    parameters: Sequence[Tensor],
    *,
    convolution: nn.Conv2d | None = None,
    window: PoolWindow = NO_POOL,
    last: bool = False,
    keep_state: bool = False,
    in_place: bool = False,
    channel_sums: ChannelSums = None,
) -> ScanResult:
    """Run a mechanism's elementwise step over all frames on a kernel, and max-pool the response over `window`.

    The state and the parameters must have the `working_dtype`, and a `state` of None starts at rest. With `last`, only
    the last frame's response is returned. With a `convolution`, the frames are its input, and must be padded already
    and need no gradients. `in_place` allows the frames to be overwritten, and rules out gradients and any option that
    changes their shape. A GPU takes no convolution, and needs every frame stored, even a repeated one.
    """
    on_gpu = dispatch.kernels_on(frames.rows.device) == "gpu"
    rows = frames.rows if on_gpu else frames.rows.to(working_dtype(frames.rows))  # A GPU widens numbers as it loads.
    is_moved = convolution is not None or window != NO_POOL or is_channels_last(rows)

    def to_memory_order(x: Tensor) -> Tensor:
        return x.movedim(1, -1) if is_moved else x

    def from_memory_order(x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if is_moved else x

    source = rows
    geometry = filters = None
    if convolution is None:
        source = to_memory_order(rows)
    else:
        geometry = ThinConvolution(tuple(rows.shape[1:]), tuple(convolution.weight.shape), convolution.stride)
        filters = geometry.pack_filters(convolution.weight, convolution.bias)
    initial = torch.stack([to_memory_order(x) for x in state], 1) if state else None
    inputs = source, filters, to_memory_order(_stack_parameters(parameters, source)), initial
    plan = ScanPlan(
        GpuLaunch if on_gpu else ElementwiseLaunch,
        step,
        traced,
        tuple(source.shape[1:]) if geometry is None else geometry.output,
        frames.batch,
        frames.time,
        keep_state,
        runs=frames.runs,
        skipped=frames.time - 1 if last else 0,
        convolution=geometry,
        window=window,
        in_place=in_place,
        channel_sums=channel_sums,
        needs_checkpoints=on_gpu and torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs),
    )
    response, final, sums = run_operation(plan, *inputs)
    return ScanResult(
        Frames(from_memory_order(response).to(frames.rows.dtype), frames.batch, frames.time - plan.skipped),
        [from_memory_order(final[:, i]) for i in range(traced.states)] if keep_state else None,
        None if sums is None else sums.detach(),
    )


def coupled_scan(
    step: StepFunction,
    traced: TracedStep,
    coupling: Coupling,
    drive: Tensor,
    state: Sequence[Tensor] | None,
    parameters: Sequence[Tensor],
    *,
    keep_state: bool = False,
) -> tuple[Tensor, Sequence[Tensor] | None]:
    """Run a step whose units interact through `coupling` over all frames, on a CPU kernel.

    The drive is `[batch, time, ...]` in float32 or float64. Return the response and the final state, which is None
    unless `keep_state` is set.
    """
    batch, time = drive.shape[:2]
    first_frame = drive[:, 0]
    is_moved = is_channels_last(first_frame)
    if is_moved:  # Axis 1 of a frame becomes its last, and the later axes move down by one.
        rank = drive.dim() - 1
        coupling = coupling._replace(axis=(coupling.axis % rank - 2) % (rank - 1) + 1)

    def to_memory_order(x: Tensor, channel_axis: int) -> Tensor:
        return x.movedim(channel_axis, -1) if is_moved else x

    def from_memory_order(x: Tensor) -> Tensor:
        return x.movedim(-1, 2) if is_moved else x

    source = to_memory_order(drive, 2)
    weight = None if coupling.weight is None else coupling.weight.to(drive.dtype)
    stacked = to_memory_order(_stack_parameters(parameters, first_frame), 1)
    initial = to_memory_order(torch.stack(list(state), 1), 2) if state else None
    plan = ScanPlan(CoupledLaunch, step, traced, tuple(source.shape[2:]), batch, time, keep_state, coupling=coupling)
    response, final, _ = run_operation(plan, source, weight, stacked, initial)
    return from_memory_order(response), from_memory_order(final).unbind(1) if keep_state else None


def _stack_parameters(parameters: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Stack the parameters on a new first axis, with axes of length 1 added so that each has the rank of `rows[0]`."""
    aligned = torch.broadcast_tensors(*parameters)
    stacked = torch.stack(aligned) if aligned else rows.new_zeros(0, dtype=working_dtype(rows))
    return stacked.view(len(stacked), *[1] * (rows.dim() - stacked.dim()), *stacked.shape[1:])
