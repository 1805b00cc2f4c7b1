"""Run a kernel on torch's threads."""

import ctypes
import os
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor

from divnorm._kernels import compat
from divnorm._kernels.simd.compile import Kernel, compiled

_WORTH_A_THREAD = 1 << 14  # numbers to process
_PROCESS = os.getpid()

# After each of its own operations, torch's OpenMP threads spin for a while. Threads of ours would
# fight them for the cores, so we hand our work to those same threads wherever their runtime is in reach.
_openmp = compat.openmp_parallel()
_threads = ThreadPoolExecutor(os.cpu_count(), "divnorm")  # elsewhere: they start on first use, and are kept


def count_workers(items: int, work: int) -> int:
    """Into how many parts to split `items` that hold `work` numbers in all."""
    if os.getpid() != _PROCESS:  # threads do not survive a fork
        return 1
    return max(1, min(torch.get_num_threads(), items, work // _WORTH_A_THREAD))


def launch(
    kernel: Kernel, constants: Hashable, dtype: torch.dtype, shares: int, /, **arguments: Tensor | int | None
) -> None:
    """Run `kernel`, compiling it first if these constants and argument types are new.

    Tensors must be contiguous and on the CPU. They reach the kernel as `Pointer`s, and ints as `Value`s.
    """
    words = [0, shares]
    signature: list[tuple[str, torch.dtype | type | None]] = []
    for name, argument in arguments.items():
        if isinstance(argument, Tensor):
            if not (argument.is_cpu and argument.is_contiguous()) or argument.is_neg():
                raise ValueError(f"Kernel argument {name!r} must be a contiguous tensor on the CPU.")
            words.append(argument.data_ptr())
            signature.append((name, argument.dtype))
        else:
            words.append(argument or 0)
            signature.append((name, None if argument is None else int))

    function = compiled(kernel, constants, dtype, tuple(signature))
    block = (ctypes.c_int64 * len(words))(*words)
    if shares == 1:
        function.ctypes(block)
    elif _openmp is not None:
        _openmp(ctypes.c_void_p(function.address), block, torch.get_num_threads(), 0)
    else:
        helpers = [_threads.submit(function.ctypes, block) for _ in range(shares - 1)]
        try:
            function.ctypes(block)
        finally:
            wait(helpers)
