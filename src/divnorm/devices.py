"""Choose a device, and convert array-like arguments to tensors on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

Device = torch.device | str
CPU = torch.device("cpu")


def as_tensor(values: Any, dtype: torch.dtype | None = None, device: Device | None = None) -> Tensor:
    """Convert a tensor, an array, a table's column or nested sequences of numbers to a tensor.

    Arrays may have any strides or byte order, and may be read-only. The result does not depend on torch's default
    dtype: without `dtype`, an array keeps its own, and Python's floats become float64. A tensor keeps its gradient.
    The result may share memory with `values`, so it must not be written to.
    """
    if isinstance(values, list | tuple) and any(isinstance(item, Tensor) for item in values):
        values = torch.stack([as_tensor(item, dtype, device) for item in values])
    if not isinstance(values, Tensor):
        values = torch.from_numpy(_shareable(values))
    return values.to(device=device, dtype=dtype)


def _shareable(values: Any) -> np.ndarray:
    """Return the values as an array whose memory torch can share, and copy them only if that is needed."""
    if np.ma.is_masked(values):
        raise ValueError("This masked array hides some of its values. Fill them first, with its filled() method.")
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Expected numbers, but this {type(values).__name__} holds values of type {array.dtype}.")
    has_plain_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if has_plain_strides and array.dtype.isnative and array.flags.writeable and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def broadcasts_to(tensor: Tensor, shape: torch.Size) -> bool:
    """Return whether a tensor can be expanded to this shape."""
    if tensor.shape == shape:
        return True
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, target) for size, target in sizes)


def default_device() -> torch.device:
    """Return the device on which studies and fits work: CUDA's current GPU if torch can use it, or else the CPU.

    Set the environment variable `CUDA_VISIBLE_DEVICES` to an empty string to keep them on the CPU.

    Returns
    -------
    torch.device
        The GPU, with its index, or the CPU.

    Examples
    --------
    >>> import torch
    >>> import divnorm as dn
    >>> layer = dn.Additive().to(dn.default_device())
    >>> layer(torch.ones(1, 3, device=dn.default_device())).tolist()
    [[1.0, 0.5, 0.5]]
    """
    if not torch.cuda.is_available():
        return CPU
    device = torch.device("cuda", torch.cuda.current_device())
    return device if _can_compute_on(device) else CPU


@cache
def _can_compute_on(device: torch.device) -> bool:
    """Return whether torch can compute on a GPU. It also lists old ones for which its build has no kernels."""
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
    """Return the device of a model's parameters and buffers, or `otherwise` if it has none."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
    return next((x.device for x in tensors), otherwise)


def precision_of(model: torch.nn.Module, otherwise: torch.dtype) -> torch.dtype:
    """Return the floating-point dtype of a model's weights, or `otherwise` if it has none."""
    # Filters and matrices decide, because a mechanism's parameters are never in half precision.
    matrices = (x for x in model.parameters() if x.dim() >= 2)
    weights = chain(matrices, model.parameters())
    return next((x.dtype for x in weights if x.is_floating_point()), otherwise)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generators for the CPU and for one device within a block, and restore them after it."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        reseed(device, seed)
        yield


def reseed(device: torch.device, seed: int) -> None:
    """Seed torch's generators for the CPU and for one device, and leave those of other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def upload(values: Any, device: Device) -> Tensor:
    """Return array-like values as a tensor on a device, without waiting for the work that a GPU has queued."""
    tensor = as_tensor(values)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
