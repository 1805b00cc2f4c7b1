"""The kernels for the CPU, which are written with `simd` and compiled by Numba."""
