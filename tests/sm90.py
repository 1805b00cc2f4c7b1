"""Compiles the kernels for an H100 without one. Everything but the launch itself is as on a GPU."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch

from divnorm._kernels import checks, dispatch
from divnorm._kernels.triton import launch


def compile_instead_of_launching(replace):
    """The list to which each kernel is then added. `replace` is like `setattr`."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernels = []
    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    run = triton.JITFunction.run
    replace(triton.runtime.driver, "_active", driver)
    replace(triton.JITFunction, "run", lambda *a, warmup, **k: kernels.append(run(*a, warmup=True, **k)))
    replace(dispatch, "kernels_on", lambda device: "gpu")
    replace(checks, "passes", lambda *arguments: True)  # no kernel runs, so none could pass its trial
    launch._jit_kernel.cache_clear()
    return kernels


def both_ways(model, shape, dtype=torch.float32):
    response = model(torch.empty(shape, dtype=dtype, requires_grad=True))
    response.backward(torch.empty_like(response))


def resources(kernel):
    """A thread's registers, and the bytes that it spills."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def loads(kernel):
    """The bytes that a thread gets from each of its loads."""
    found = re.findall(r"ld\.global(?:\.v(\d))?\.[bfu](\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]
