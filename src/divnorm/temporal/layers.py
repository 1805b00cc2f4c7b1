"""What may safely be assumed of a torch layer. A subclass or an unknown layer gets the benefit of no doubt."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from divnorm import _kernels
from divnorm._hooks import hooking
from divnorm._kernels import Window, compat

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh)
DETERMINISTIC = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Upsample, nn.ZeroPad2d, nn.LayerNorm, nn.GroupNorm),
    *ACTIVATIONS,
)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_KNOWN = frozenset((*DETERMINISTIC, *DROPOUTS, *BATCH_NORMS))


def has_hooks(layer: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` expects this very layer to be called."""
    return "forward" in layer.__dict__ or compat.has_hooks(layer, ignoring=hooking.is_ours)


def parts(layer: nn.Module) -> Iterable[nn.Module]:
    """`layer.modules()`, without its cost for the many layers that hold no others."""
    return layer.modules() if compat.may_have_children(layer) else (layer,)


def is_watched(layer: nn.Module) -> bool:
    """Whether somebody expects the layer, or a part of it, to be called with every frame."""
    return any(has_hooks(part) for part in parts(layer))


def uses_batch_statistics(layer: nn.Module) -> bool:
    """Whether the layer pools over the batch, so that folding time into it would show it the future."""
    return any(
        (part.training and part.track_running_stats)
        if isinstance(part, _INSTANCE_NORMS)
        else "track_running_stats" in vars(part) and (part.training or getattr(part, "running_mean", None) is None)
        for part in parts(layer)
    )


def is_known(layer: nn.Module) -> bool:
    """Whether the layer is one of torch's own that take any memory layout, and nobody is watching it."""
    return type(layer) in _KNOWN and not has_hooks(layer) and not compat.is_patched(layer)


def in_suitable_layout(layer: nn.Module, batch: int, fast: bool) -> Callable[[Tensor], Any]:
    """Return a function that calls the layer with its input in a memory layout that is quick and safe for it."""
    if fast and is_plain(layer, nn.Conv2d):
        return lambda rows: layer(_kernels.channels_last(rows))
    if batch == 1 and (isinstance(layer, BATCH_NORMS) or not is_known(layer)):
        return partial(_call_in_row_major, layer)
    if isinstance(layer, nn.GroupNorm) and torch.is_grad_enabled():
        # With the channels last, torch's backward pass crashes if only the weights need a gradient.
        return lambda rows: layer(rows if rows.requires_grad and is_known(layer) else _kernels.row_major(rows))
    if fast and not is_known(layer):
        return lambda rows: layer(rows.contiguous())  # other people's code may call view()
    return layer


def _call_in_row_major(layer: nn.Module, rows: Tensor) -> Any:
    output = layer(_kernels.row_major(rows))
    return _kernels.row_major(output) if isinstance(output, Tensor) else output


def is_repeatable(layer: nn.Module) -> bool:
    """Whether equal frames give equal results, and computing only one of them would go unnoticed."""
    is_random = isinstance(layer, DROPOUTS) and layer.training and layer.p > 0
    return is_known(layer) and not is_random and not uses_batch_statistics(layer)


def is_plain(layer: nn.Module | None, kind: type[nn.Module]) -> bool:
    return layer is not None and type(layer) is kind and not has_hooks(layer) and not compat.is_patched(layer)


def pool_window(layer: Any) -> Window | None:
    """The window of a max-pool that tiles the image without padding, or None for any other layer."""
    if not is_plain(layer, nn.MaxPool2d) or layer.ceil_mode or layer.return_indices:
        return None
    size, stride, padding, dilation = (
        (x[0], x[-1]) if isinstance(x, tuple | list) else (x, x)
        for x in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    )
    tiles = size == stride and padding == (0, 0) and dilation == (1, 1)
    return Window(*size) if tiles and 1 < size[0] * size[1] <= 16 else None


def map_shape(layer: Any, frame: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The output shape of an ordinary 2-D convolution, or None for any other layer or an unfit frame."""
    if not is_plain(layer, nn.Conv2d) or len(frame) != 3 or frame[0] != layer.weight.shape[1]:
        return None
    has_pairs = all(isinstance(x, tuple) and len(x) == 2 for x in (layer.padding, layer.stride))
    if not has_pairs or (layer.padding_mode, layer.dilation, layer.groups) != ("zeros", (1, 1), 1):
        return None
    height, width = (
        (frame[1 + i] + 2 * layer.padding[i] - layer.weight.shape[2 + i]) // layer.stride[i] + 1 for i in (0, 1)
    )
    return len(layer.weight), height, width
