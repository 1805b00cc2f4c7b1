"""Notices when a mechanism on its own is given channels where it expects time."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from divnorm.temporal.layers import ACTIVATIONS, BATCH_NORMS, DROPOUTS

_CONVOLUTIONS = (nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d)
_KEEPING_AXES = (
    *(*ACTIVATIONS, *DROPOUTS, *BATCH_NORMS, nn.Identity, nn.PReLU, nn.ReLU6),
    *(nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm3d),
    *(nn.MaxPool1d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool3d, nn.ConstantPad1d, nn.ConstantPad3d),
)
_NODES_KEEPING_AXES = ("Relu", "LeakyRelu", "Elu", "Gelu", "Silu", "Softplus", "Sigmoid", "Tanh", "NativeBatchNorm")
_MOST_CALLS = 24  # on the stack, between a mechanism and the containers around it


def check_time_axis(mechanism: nn.Module, drive: Tensor) -> None:
    """Refuse input that is evidently [batch, channels, ...]."""
    name = type(mechanism).__name__
    escape = "If this is a sequence after all, give the layer a channel_dim."
    if drive.dim() == 4:
        raise ValueError(
            f"Input of shape {list(drive.shape)} looks like a batch of images, but {name} takes [batch, time, ...]. "
            f"Build the network with dn.Sequential, not nn.Sequential. {escape}"
        )
    is_doubtful = drive.dim() in (3, 5) and not torch.compiler.is_compiling()
    if is_doubtful and (_comes_from_convolution(drive) or _follows_convolution(mechanism)):
        raise ValueError(
            f"Input of shape {list(drive.shape)} comes from a convolution, which puts its channels on axis 1, "
            f"but {name} takes [batch, time, ...]. If the convolution is over time, swap the axes with "
            f"x.transpose(1, 2). If it is over one frame, build the network with dn.Sequential. {escape}"
        )


def _comes_from_convolution(drive: Tensor) -> bool:
    """Ask autograd, which knows in any model, but only while it records."""
    node = drive.grad_fn
    while node is not None and node.name().partition("Backward")[0] in _NODES_KEEPING_AXES:
        node = node.next_functions[0][0]
    return node is not None and node.name().endswith("ConvolutionBackward0")


def _follows_convolution(mechanism: nn.Module) -> bool:
    """Ask each `nn.Sequential` that is calling the mechanism what it has run just before."""
    call, inner = inspect.currentframe(), mechanism
    for _ in range(_MOST_CALLS):
        call = call and call.f_back
        if call is not None and call.f_code is nn.Sequential.forward.__code__:
            container = call.f_locals["self"]
            layers = list(container)
            if inner not in layers:
                return False
            for layer in _backwards(layers[: layers.index(inner)]):
                if not isinstance(layer, _KEEPING_AXES):
                    return isinstance(layer, _CONVOLUTIONS)
            inner = container
    return False


def _backwards(layers: list[nn.Module]) -> Iterator[nn.Module]:
    for layer in reversed(layers):
        yield from _backwards(list(layer)) if type(layer) is nn.Sequential else [layer]
