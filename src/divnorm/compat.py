"""Every use of a private name of torch, Numba or llvmlite, each with a fallback for releases that lack it."""
