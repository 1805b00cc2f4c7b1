"""Handing a kernel's source to Triton, and launching it. Triton itself is imported on first use."""

import atexit
import hashlib
import linecache
import shutil
import tempfile
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GpuKernel = Callable[[Any, tuple[str, ...]], list[str]]
"""A function that returns the lines of a kernel's body, given its constants and the names of its tensors."""

_MAX_PROGRAMS_PER_LAUNCH = (1 << 31) - 1
# By default a subnormal state would count as zero in a root or a logarithm, but not in the test that guards it.
# Triton's default for fused multiply-adds differs between its releases.
_COMPILER_OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": True}


def launch(
    kernel: GpuKernel,
    constants: Hashable,
    tensors: Mapping[str, Tensor | None],
    sizes: Mapping[str, int],
    *,
    programs: int,
    warps: int,
    max_registers: int | None,
) -> None:
    """Queue a kernel on the device of the tensor called "source", and compile it first if it is new.

    The kernel's arguments are the tensors that are not None, then `first_program`, and then the sizes. If there are
    too many programs for one launch, `first_program` tells each launch where to start.
    """
    present = {name: x for name, x in tensors.items() if x is not None}
    function = _jit_kernel(kernel, constants, tuple(present), ("first_program", *sizes))
    with torch.cuda.device_of(present["source"]):
        for first in range(0, programs, _MAX_PROGRAMS_PER_LAUNCH):
            count = min(programs - first, _MAX_PROGRAMS_PER_LAUNCH)
            _run(function, count, warps, *present.values(), first, *sizes.values(), maxnreg=max_registers)


@cache
def can_launch(device: torch.device) -> bool:
    """Return whether Triton works on a CUDA device, and warn if not. It needs a recent device and a C compiler."""
    try:
        with torch.cuda.device(device):
            _run(_jit("probe", ["target"], [], ["    tl.store(target, 1)"]), 1, 1, torch.empty(1, device=device))
    except torch.OutOfMemoryError:  # Memory may be free next time, so this is not remembered.
        raise
    except Exception as error:  # Triton's errors have no common base class.
        warnings.warn(
            f"Mechanisms on {device} run as a slower Python loop, because Triton does not work here ({error!r}). "
            "Install the triton release that this torch asks for, a C compiler, and Python's headers.",
            stacklevel=2,
        )
        return False
    return True


def _run(function: Any, programs: int, warps: int, *arguments: Tensor | int, **options: Any) -> Any:
    return function[(programs,)](*arguments, num_warps=warps, **_COMPILER_OPTIONS, **options)


@lru_cache(maxsize=1024)
def _jit_kernel(kernel: GpuKernel, constants: Hashable, tensors: tuple[str, ...], sizes: tuple[str, ...]) -> Any:
    """Write a kernel's source for these constants and arguments, and return it as a Triton function."""
    return _jit(f"scan_{kernel.__name__}", tensors, sizes, kernel(constants, tensors))


def _jit(name: str, tensors: Sequence[str], sizes: Sequence[str], body: list[str]) -> Any:
    """Turn lines of source into a Triton function. Triton reads them back through `linecache`, so no file is needed."""
    import triton

    _use_writable_cache()
    parameters = ", ".join([*tensors, *(f"{size}: tl.int64" for size in sizes)])
    text = "\n".join([f"def {name}({parameters}):", *body, ""])
    file = f"<divnorm {name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace = {"__name__": __name__, "tl": triton.language}
    exec(compile(text, file, "exec"), namespace)
    return triton.jit(namespace[name], do_not_specialize=sizes)


@cache
def _use_writable_cache() -> None:
    """Give this process a temporary cache for Triton if the usual one cannot be written, since Triton would fail."""
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        knobs.cache.dir = tempfile.mkdtemp(prefix="divnorm-triton-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
