"""Which device to work on, and how to get numbers there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from divnorm.arrays import as_tensor

Device = torch.device | str
CPU = torch.device("cpu")


def default_device() -> torch.device:
    """CUDA's current device if torch can use it, and otherwise the CPU. An empty `CUDA_VISIBLE_DEVICES` hides it."""
    if not torch.cuda.is_available():
        return CPU
    device = torch.device("cuda", torch.cuda.current_device())
    return device if _can_compute_on(device) else CPU


@cache
def _can_compute_on(device: torch.device) -> bool:
    """Torch lists every NVIDIA GPU, including old ones for which its build has no kernels."""
    try:
        torch.ones(1, device=device).exp().item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        logging.getLogger("divnorm").warning(
            "Working on the CPU, because this build of torch has no kernels for %s. Install a build that has.", device
        )
        return False
    return True


def device_of(model: object, otherwise: torch.device = CPU) -> torch.device:
    """Where a model keeps its numbers, if it has any."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
    return next((x.device for x in tensors), otherwise)


def precision_of(model: torch.nn.Module, otherwise: torch.dtype) -> torch.dtype:
    """That of a model's weights. Filters and matrices come first, since a mechanism is never in half precision."""
    weights = (x for least in (2, 0) for x in model.parameters() if x.dim() >= least and x.is_floating_point())
    return next((x.dtype for x in weights), otherwise)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Within the block, torch's generators for the CPU and for this device start from a seed."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        reseed(device, seed)
        yield


def reseed(device: torch.device, seed: int) -> None:
    """Start those two generators again, and no other device's."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def upload(values: Any, device: Device) -> Tensor:
    """An array or a tensor on a device. The host does not wait for the work that a GPU has yet to do."""
    tensor = as_tensor(values)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
