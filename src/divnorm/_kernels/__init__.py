"""Runs a step over time: a reference loop, and kernels derived from the same step."""

from divnorm._kernels.cpu.mixed import Mixing, Reach, mix, mixed_program, mixed_scan
from divnorm._kernels.cpu.pooled_convolution import pooled_convolution
from divnorm._kernels.dispatch import (
    is_eager,
    kernels_apply,
    outside_compiler,
    reference_loop,
    scans_apply,
    without_autocast,
)
from divnorm._kernels.frames import Frames, channels_last, joined, result_memory, row_major
from divnorm._kernels.fused import fused, working_type
from divnorm._kernels.pool import NO_POOL, Totals, Window
from divnorm._kernels.probe import NotFusable
from divnorm._kernels.programs import KernelFailure, program_for
from divnorm._kernels.reference import Step, loop
from divnorm._kernels.trace import Program

__all__ = [
    "NO_POOL",
    "Frames",
    "KernelFailure",
    "Mixing",
    "NotFusable",
    "Program",
    "Reach",
    "Step",
    "Totals",
    "Window",
    "channels_last",
    "fused",
    "is_eager",
    "joined",
    "kernels_apply",
    "loop",
    "mix",
    "mixed_program",
    "mixed_scan",
    "outside_compiler",
    "pooled_convolution",
    "program_for",
    "reference_loop",
    "result_memory",
    "row_major",
    "scans_apply",
    "without_autocast",
    "working_type",
]
