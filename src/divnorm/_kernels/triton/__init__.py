"""The kernels of an elementwise scan for NVIDIA GPUs, written in Triton from the same traced step as the CPU's."""
