"""Hands a kernel's source to Triton, and launches it. Triton is imported on first use."""

import atexit
import hashlib
import linecache
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from divnorm._kernels.triton.tiles import SIZES, Tile, Variant

_MOST_PROGRAMS = (1 << 31) - 1  # in one launch
# By default a subnormal state would count as zero in a root or a logarithm, but not in the test that guards it.
# Triton's default for fused multiply-adds differs between its releases.
_OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": True}


def launch(
    kernel: Callable[[Tile], None],
    variant: Variant,
    programs: int,
    tensors: Mapping[str, Tensor | None],
    sizes: Sequence[int],
) -> None:
    """Queue it on the tensors' device. `sizes` are the `SIZES` after the first."""
    given = {name: x for name, x in tensors.items() if x is not None}
    function = _written(kernel, variant, tuple(given))
    with torch.cuda.device_of(given["source"]):
        for first in range(0, programs, _MOST_PROGRAMS):
            _run(
                function,
                min(programs - first, _MOST_PROGRAMS),
                variant.warps,
                *given.values(),
                first,
                *sizes,
                maxnreg=variant.registers,
            )


@cache
def can_launch(device: torch.device) -> bool:
    """Whether Triton works on this CUDA device. It needs a recent one, and a C compiler for its launcher."""
    try:
        with torch.cuda.device(device):
            _run(_function("probe", ["target"], [], ["    tl.store(target, 1)"]), 1, 1, torch.empty(1, device=device))
    except torch.OutOfMemoryError:  # it may pass, so it must not be remembered
        raise
    except Exception as error:  # Triton's have no common base
        warnings.warn(
            f"Mechanisms on {device} run as a slower Python loop, because Triton does not work here ({error!r}). "
            "Install the triton release that this torch asks for, a C compiler, and Python's headers.",
            stacklevel=2,
        )
        return False
    return True


def _run(function: Any, programs: int, warps: int, *arguments: Tensor | int, **options: Any) -> Any:
    return function[(programs,)](*arguments, num_warps=warps, **_OPTIONS, **options)


@lru_cache(maxsize=1024)
def _written(kernel: Callable[[Tile], None], variant: Variant, tensors: tuple[str, ...]) -> Any:
    tile = Tile(variant, tensors)
    kernel(tile)
    return _function(f"scan_{kernel.__name__}", tensors, SIZES, tile.lines)


def _function(name: str, tensors: Sequence[str], sizes: Sequence[str], body: list[str]) -> Any:
    """Triton reads a function's source back through `linecache`, so it need not be in a file."""
    import triton

    _use_writable_cache()
    text = "\n".join([f"def {name}({', '.join([*tensors, *(f'{x}: tl.int64' for x in sizes)])}):", *body, ""])
    file = f"<divnorm {name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names = {"__name__": __name__, "tl": triton.language}
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name], do_not_specialize=sizes)


@cache
def _use_writable_cache() -> None:
    """Triton's cache is safe among processes, but it fails if it cannot write. Then this process gets its own."""
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        knobs.cache.dir = tempfile.mkdtemp(prefix="divnorm-triton-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
