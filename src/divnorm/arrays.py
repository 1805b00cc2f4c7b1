"""The one place where a user's array-like argument becomes a tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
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
