"""The kernels that run a mechanism over time on NVIDIA GPUs. They are written in Triton, from its recorded step."""
