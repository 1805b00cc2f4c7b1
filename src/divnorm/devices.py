"""Which device to work on, and how to get numbers there."""

from typing import Any

import torch
from torch import Tensor

Device = torch.device | str
CPU = torch.device("cpu")


def default_device() -> torch.device:
    """CUDA's current device if there is one, and otherwise the CPU. An empty `CUDA_VISIBLE_DEVICES` hides them."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def device_of(model: object) -> torch.device:
    """Where a model keeps its numbers. One that has none, or a plain function, is on the CPU."""
    tensors = (*model.parameters(), *model.buffers()) if isinstance(model, torch.nn.Module) else ()
    return tensors[0].device if tensors else CPU


def upload(values: Any, device: Device) -> Tensor:
    """An array or a tensor on a device. The host does not wait for the work that a GPU has yet to do."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
