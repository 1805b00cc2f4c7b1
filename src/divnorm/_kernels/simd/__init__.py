"""Vector kernels for the CPU, written as Python functions and compiled by Numba.

A kernel runs once, at compile time, on symbolic values. Loops over `k.range` and arithmetic on `Value`s
become machine code; ordinary Python loops and conditions are unrolled and resolved on the spot.
"""

from divnorm._kernels.simd.builder import Builder, Pointer
from divnorm._kernels.simd.elementary import constant_power
from divnorm._kernels.simd.launch import count_workers, launch
from divnorm._kernels.simd.machine import REGISTERS, dense, empty, lanes_of
from divnorm._kernels.simd.samplewise import samplewise
from divnorm._kernels.simd.value import Value

__all__ = [
    "REGISTERS",
    "Builder",
    "Pointer",
    "Value",
    "constant_power",
    "count_workers",
    "dense",
    "empty",
    "lanes_of",
    "launch",
    "samplewise",
]

shares_for = count_workers  # SHIM
