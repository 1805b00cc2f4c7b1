"""Runs a step over time: a reference loop, and kernels derived from the same step."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from divnorm._kernels.cpu.mixed import Coupling, Reach, mix, mixed_program, mixed_scan
from divnorm._kernels.cpu.pooled_convolution import pooled_convolution
from divnorm._kernels.dispatch import (
    call_outside_compiler,
    can_use_cpu_kernels,
    can_use_scan_kernels,
    is_eager,
    reference_loop,
    without_autocast,
)
from divnorm._kernels.frames import Frames, channels_last, concat_time, output_buffer, row_major
from divnorm._kernels.fused import fused, working_dtype
from divnorm._kernels.pool import NO_POOL, PoolWindow, Totals
from divnorm._kernels.probe import NotFusable
from divnorm._kernels.programs import KernelFailure, program_for
from divnorm._kernels.reference import StepFunction, loop
from divnorm._kernels.trace import TracedStep

__all__ = [
    "NO_POOL",
    "Coupling",
    "Frames",
    "KernelFailure",
    "NotFusable",
    "PoolWindow",
    "Reach",
    "ScanResult",
    "StepFunction",
    "Totals",
    "TracedStep",
    "call_outside_compiler",
    "can_use_cpu_kernels",
    "can_use_scan_kernels",
    "channels_last",
    "concat_time",
    "conv_relu_pool",
    "couple",
    "coupled_scan",
    "elementwise_scan",
    "fused",
    "is_eager",
    "loop",
    "mix",
    "mixed_program",
    "mixed_scan",
    "output_buffer",
    "pooled_convolution",
    "program_for",
    "reference_loop",
    "reference_scan",
    "row_major",
    "trace_step",
    "without_autocast",
    "working_dtype",
]

conv_relu_pool = pooled_convolution
couple = mix
reference_scan = loop
_COUPLINGS: dict[object, int] = {}


class ScanResult(NamedTuple):
    """The response of a scan, and its final state and channel sums if they were requested."""

    frames: Frames
    state: Sequence[torch.Tensor] | None
    channel_sums: torch.Tensor | None


def trace_step(
    step: StepFunction,
    rest: Sequence[float],
    parameters: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
    *,
    couplings: int = 0,
    identity: Hashable = None,
) -> TracedStep | NotFusable:
    """Return the traced step, or the reason that the kernels cannot run it."""
    if not couplings:
        return program_for(step, rest, parameters, dtype, device or torch.device("cpu"), identity=identity)
    traced = mixed_program(step, rest, couplings, parameters, dtype, identity=identity)
    if isinstance(traced, TracedStep):
        _COUPLINGS[traced] = couplings
    return traced


def coupled_scan(
    step: StepFunction,
    traced: TracedStep,
    coupling: Coupling,
    drive: torch.Tensor,
    state: Sequence[torch.Tensor] | None,
    parameters: Sequence[torch.Tensor],
    *,
    keep_state: bool = False,
) -> tuple[torch.Tensor, Sequence[torch.Tensor] | None]:
    """Run a step that couples units over all frames, on the CPU's kernels."""
    return mixed_scan(step, traced, coupling, _COUPLINGS[traced], drive, state, parameters, keep_state)


def elementwise_scan(
    step: StepFunction,
    traced: TracedStep,
    frames: Frames,
    state: Sequence[torch.Tensor] | None,
    parameters: Sequence[torch.Tensor],
    *,
    convolution: torch.nn.Conv2d | None = None,
    window: PoolWindow = NO_POOL,
    last: bool = False,
    keep_state: bool = False,
    in_place: bool = False,
    channel_sums: Literal["signed", "absolute"] | None = None,
) -> ScanResult:
    """Run an elementwise step over all frames, on the kernels."""
    totals = None
    if channel_sums:
        channels = frames.rows.shape[1] if convolution is None else len(convolution.weight)
        sums = frames.rows.new_empty(frames.batch * frames.time, channels, dtype=working_dtype(frames.rows))
        totals = Totals(sums, channel_sums == "absolute")
    options: Any = {"window": window, "last": last, "keep_state": keep_state, "in_place": in_place}
    response, final = fused(step, traced, frames, state, parameters, before=convolution, totals=totals, **options)
    return ScanResult(response, final, None if totals is None else totals.sums)


Program = TracedStep  # SHIM
Window = PoolWindow  # SHIM
joined = concat_time  # SHIM
kernels_apply = can_use_cpu_kernels  # SHIM
scans_apply = can_use_scan_kernels  # SHIM
outside_compiler = call_outside_compiler  # SHIM
working_type = working_dtype  # SHIM
result_memory = output_buffer  # SHIM


class Mixing(Coupling):  # SHIM
    def __new__(cls, *fields: Any, hollow: bool = False, **named: Any) -> Any:  # SHIM
        return Coupling(*fields, include_self=not hollow, **named)  # SHIM
