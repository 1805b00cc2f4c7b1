"""Turn a kernel into machine code through Numba, once for each machine."""

import hashlib
import inspect
import os
import pickle
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.extending import intrinsic

from divnorm._kernels.simd.builder import Builder
from divnorm._kernels.simd.machine import VECTOR_BYTES
from divnorm._kernels.simd.value import Value

Kernel = Callable[[Builder, Any, Any], None]
"""`kernel(builder, constants, arguments)`. The repr of `constants` must identify them."""

Signature = tuple[tuple[str, torch.dtype | type | None], ...]
"""Each argument's name, with a tensor's dtype, `int`, or None for one that was left out."""


@cache
def compiled(kernel: Kernel, constants: Hashable, dtype: torch.dtype, signature: Signature) -> Any:
    """A C function of one int64 array: the next share to take, the number of shares, then the arguments.

    Any number of threads may call it on the same array. Together they do each share once.
    """

    def write(context: Any, code: Any, _: Any, inputs: Any) -> Any:
        k = Builder(code, dtype)
        block = k.pointer(code.ptrtoint(inputs[0], ir.IntType(64)), torch.int64)
        arguments = SimpleNamespace()
        for position, (name, kind) in enumerate(signature, start=2):
            word = block[position]
            value = k.pointer(word.ir, kind) if isinstance(kind, torch.dtype) else word
            setattr(arguments, name, None if kind is None else value)
        k.workers = block[1]
        with k.denormals_flushed():
            for _ in k.range(0, k.workers):
                k.worker = Value(code, code.atomic_rmw("add", block.address, k.index(1).ir, "monotonic"))
                with k.when(k.worker < k.workers):
                    kernel(k, constants, arguments)
        return context.get_dummy_value()

    @intrinsic  # type: ignore[untyped-decorator]
    def body(typing_context: Any, block: Any) -> Any:
        return numba.void(block), write

    # Numba files its cache under the function's name, so each variant gets a name of its own. So does each kind
    # of processor: two that share a cache and compile at once would both write the first file under that name.
    identity = (
        sources(kernel),
        kernel.__module__,
        kernel.__name__,
        constants,
        dtype,
        signature,
        VECTOR_BYTES,
        _processor(),
    )
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "_body": body})
    entry.__qualname__ = f"{kernel.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"
    try:
        return numba.cfunc("void(voidptr)", cache=True)(entry)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # a full, read-only or damaged cache
        return numba.cfunc("void(voidptr)")(entry)


_body: Callable[[int], None]


def _entry(block: int) -> None:
    _body(block)  # noqa: F821 (each copy of this function is given its own)


@cache
def _processor() -> tuple[str, ...]:
    """Identify the processor for which Numba compiles: this one, unless the environment names another."""
    chosen = (os.environ.get(name, "") for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"))
    return binding.get_process_triple(), binding.get_host_cpu_name(), str(_features()), *chosen


def _features() -> str | None:
    with suppress(RuntimeError):  # LLVM cannot list them on every system
        return binding.get_host_cpu_features().flatten()
    return None


@cache
def sources(kernel: Callable[..., Any]) -> str:
    """Return a digest of this package and of the whole one that holds the kernel, so that none is ever stale."""
    here, home = Path(__file__).parent, Path(inspect.getfile(kernel)).parent
    root = next((folder for folder in home.parents if folder.parent == here.parent), home)
    files = [file for folder in (here, root) for file in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
