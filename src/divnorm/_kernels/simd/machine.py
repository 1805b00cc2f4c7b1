"""What this processor offers, and memory that suits it."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

VECTOR_BYTES, REGISTERS = {"AVX512": (64, 32), "AVX2": (32, 16)}.get(torch.backends.cpu.get_cpu_capability(), (16, 16))

_HUGE_PAGE = 2 << 20


def lanes_of(dtype: torch.dtype) -> int:
    """How many numbers of this type one vector holds."""
    return VECTOR_BYTES // dtype.itemsize


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, on huge pages: faulting in small ones takes longer than a kernel's own work."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.pythonapi.madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def dense(tensor: Tensor) -> Tensor:
    """Like `Tensor.contiguous`, on huge pages."""
    is_dense = tensor.is_contiguous() and not tensor.is_neg()
    return tensor if is_dense else empty(tensor.shape, tensor.dtype).copy_(tensor)
