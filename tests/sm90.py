"""Helpers that compile the kernels for an H100 without having one. Everything but the launch is as on a GPU."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch

from divnorm._kernels import checks, dispatch
from divnorm._kernels.triton import launch


def compile_instead_of_launching(replace):
    """Patch Triton with `replace`, which acts like `setattr`, and return the list that collects compiled kernels."""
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
    """Return the number of registers that a thread uses, and the bytes that it spills."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def loads(kernel):
    """Return the number of bytes that a thread gets from each of its loads."""
    instructions = re.findall(r"ld\.global(?:\.v(\d))?\.[bfu](\d+)", kernel.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in instructions]
