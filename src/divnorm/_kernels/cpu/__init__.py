"""The kernels for the CPU, which Numba compiles."""
