"""What may safely be assumed of a torch layer. Nothing is assumed of a subclass, or of a layer with a hook."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from divnorm._hooks import is_divnorm_hook
from divnorm._kernels import PoolWindow, compat

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
DETERMINISTIC = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Upsample, nn.ZeroPad2d, nn.LayerNorm, nn.GroupNorm),
    *ACTIVATIONS,
)
STANDARD = frozenset((*DETERMINISTIC, *DROPOUTS, *BATCH_NORMS))
"""These are the types of layer whose behaviour divnorm knows. They all accept any memory layout."""

MAX_POOL_UNITS = 16
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def parts(layer: nn.Module) -> Iterable[nn.Module]:
    """Return a layer and all modules in it, sooner than `layer.modules()` does for the many that hold no others."""
    return layer.modules() if compat.may_have_children(layer) else (layer,)


def has_hooks(layer: nn.Module) -> bool:
    """Return whether a hook, or a `forward` that was assigned to it, expects this very layer to be called."""
    return "forward" in layer.__dict__ or compat.has_hooks(layer, ignoring=is_divnorm_hook)


def is_watched(layer: nn.Module) -> bool:
    """Return whether a hook on a layer, or on any module in it, expects to see every frame."""
    return any(has_hooks(part) for part in parts(layer))


def is_replaced(module: nn.Module, methods: Iterable[str], package: str) -> bool:
    """Return whether any of these methods was assigned on a module, or comes from outside the named package."""
    for name in methods:
        if name in vars(module):
            return True
        method = getattr(type(module), name, None)
        if method is not None and not getattr(method, "__globals__", {}).get("__name__", "").startswith(package):
            return True
    return False


def replaced_methods(module: nn.Module) -> list[str]:
    """Return the names of the methods that a user has assigned on this very module, such as `forward` or `step`."""
    methods = {name: method for name, method in vars(module).items() if callable(getattr(type(module), name, None))}
    # While a module is tapped, its forward may be divnorm's, which keeps any that it replaced.
    return sorted(name for name, x in methods.items() if not is_divnorm_hook(x) or getattr(x, "replaced", None))


def runs_torch_code(layer: nn.Module) -> bool:
    """Return whether a layer is computed by torch's own methods, which nobody has replaced."""
    return not is_replaced(layer, compat.FORWARD_METHODS, "torch.nn.")


def is_plain(layer: nn.Module, cls: type[nn.Module]) -> bool:
    """Return whether a layer is exactly of one of torch's classes, with no hook and no replaced method."""
    return type(layer) is cls and not has_hooks(layer) and runs_torch_code(layer)


def is_standard(layer: nn.Module) -> bool:
    """Return whether a layer is of a type whose behaviour divnorm knows, with no hook and no replaced method."""
    return type(layer) in STANDARD and not has_hooks(layer) and runs_torch_code(layer)


def is_repeatable(layer: nn.Module) -> bool:
    """Return whether a layer gives equal results for equal frames, so that it could compute only one of them."""
    is_random = isinstance(layer, DROPOUTS) and layer.training and layer.p > 0
    return is_standard(layer) and not is_random and not uses_batch_statistics(layer)


def uses_batch_statistics(layer: nn.Module) -> bool:
    """Return whether a norm in a layer takes or tracks statistics over the batch, as batch norm does in training."""
    for part in parts(layer):
        if isinstance(part, _INSTANCE_NORMS):
            if part.training and part.track_running_stats:
                return True
        elif "track_running_stats" in vars(part) and (part.training or getattr(part, "running_mean", None) is None):
            return True
    return False


def pool_window(layer: Any) -> PoolWindow | None:
    """Return the window of a small max-pool that tiles the image without padding, or None for any other layer."""
    if not is_plain(layer, nn.MaxPool2d) or layer.ceil_mode or layer.return_indices:
        return None
    size, stride, padding, dilation = map(_as_pair, (layer.kernel_size, layer.stride, layer.padding, layer.dilation))
    tiles_image = size == stride and padding == (0, 0) and dilation == (1, 1)
    return PoolWindow(*size) if tiles_image and 1 < size[0] * size[1] <= MAX_POOL_UNITS else None


def _as_pair(size: Any) -> tuple[int, int]:
    """Return one of a 2-D layer's sizes, which may be a single number, as a height and a width."""
    return (size[0], size[-1]) if isinstance(size, tuple | list) else (size, size)


def convolved_shape(layer: Any, frame_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the output shape of a 2-D convolution, or None if it has unusual options or the frame does not fit."""
    if len(frame_shape) != 3 or frame_shape[0] != layer.weight.shape[1]:
        return None
    has_pairs = all(isinstance(x, tuple) and len(x) == 2 for x in (layer.padding, layer.stride))
    if not has_pairs or (layer.padding_mode, layer.dilation, layer.groups) != ("zeros", (1, 1), 1):
        return None
    height, width = (
        (frame_shape[1 + i] + 2 * layer.padding[i] - layer.weight.shape[2 + i]) // layer.stride[i] + 1 for i in (0, 1)
    )
    return len(layer.weight), height, width
