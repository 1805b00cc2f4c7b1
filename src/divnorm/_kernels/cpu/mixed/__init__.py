"""Scans whose step is elementwise but for one linear mixing of a frame's units. They have kernels on the CPU."""

from divnorm._kernels.cpu.mixed.mixing import Coupling, Reach, mix
from divnorm._kernels.cpu.mixed.sweep import mixed_program, mixed_scan

__all__ = ["Coupling", "Reach", "mix", "mixed_program", "mixed_scan"]
