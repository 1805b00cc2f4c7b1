"""The base class of every module that takes sequences, and the checks that its input is one."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from divnorm import _hooks
from divnorm._hooks import Carry
from divnorm.temporal.layers import ACTIVATIONS, BATCH_NORMS, CONVOLUTIONS, DROPOUTS

_AXIS_KEEPING_LAYERS = (
    *(*ACTIVATIONS, *DROPOUTS, *BATCH_NORMS, nn.Identity, nn.PReLU, nn.ReLU6),
    *(nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm3d),
    *(nn.MaxPool1d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool3d, nn.ConstantPad1d, nn.ConstantPad3d),
)
_AXIS_KEEPING_NODES = ("Relu", "LeakyRelu", "Elu", "Gelu", "Silu", "Softplus", "Sigmoid", "Tanh", "NativeBatchNorm")
_MAX_STACK_DEPTH = 24  # This many calls are searched for the containers around a mechanism.


class Temporal(nn.Module):
    """A module that takes whole sequences of shape `[batch, time, ...]`, and can also take them chunk by chunk.

    A subclass defines `forward(sequence, *, carry=None)`, where `carry` brings the state in and takes it out again.
    """

    runs_own_taps = True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            if _hooks.OPEN_BLOCKS or _hooks.has_tap_memories(getattr(options.get("carry"), "state", None)):
                return _hooks.call_with_taps(self, super().__call__, *arguments, **options)
            return super().__call__(*arguments, **options)
        except TypeError as error:
            if "unexpected keyword argument 'carry'" not in str(error):
                raise
            raise TypeError(
                f"{type(self).__name__} cannot stream or be part of a network, since its forward does not pass the "
                "state on. Write forward(self, x, **options), and call super().forward(x, **options)."
            ) from None

    def stream(self, chunk: Tensor, state: Any = None) -> tuple[Any, Any]:
        """Respond to the next frames of some sequences, starting from the state that the earlier frames left.

        Parameters
        ----------
        chunk : Tensor
            The next frames, of shape `[batch, time, ...]`.
        state : tuple, optional
            The state that the previous call returned. By default the sequences start at rest.

        Returns
        -------
        response : Tensor
            The response to these frames. Chunks give the same responses as the whole sequence would.
        state : tuple
            The state to pass in with the next chunk. It carries gradients until it is cut off with `dn.detach`.
        """
        carry = Carry(state, is_stream=True)
        return self(chunk, carry=carry), carry.state


def check_sequence(sequence: Tensor) -> None:
    """Raise an error unless the input is a tensor with at least a batch axis and a time axis."""
    if not isinstance(sequence, Tensor):
        raise TypeError(f"Expected a tensor, not {type(sequence).__name__}. Convert it with torch.as_tensor.")
    if sequence.dim() < 2:
        raise ValueError(
            f"Expected a sequence of shape [batch, time, ...], not {list(sequence.shape)}. "
            "For a single time course, pass x[None]."
        )


def check_time_axis(mechanism: nn.Module, drive: Tensor) -> None:
    """Refuse input that is evidently `[batch, channels, ...]`, whose channels a mechanism would take for time."""
    name = type(mechanism).__name__
    advice = "If this is a sequence after all, give the layer a channel_dim."
    if drive.dim() == 4:
        raise ValueError(
            f"Input of shape {list(drive.shape)} looks like a batch of images, but {name} takes [batch, time, ...]. "
            f"Build the network with dn.Sequential, not nn.Sequential. {advice}"
        )
    is_doubtful = drive.dim() in (3, 5) and not torch.compiler.is_compiling()
    if is_doubtful and (_comes_from_convolution(drive) or _follows_convolution(mechanism)):
        raise ValueError(
            f"Input of shape {list(drive.shape)} comes from a convolution, which puts its channels on axis 1, "
            f"but {name} takes [batch, time, ...]. If the convolution is over time, swap the axes with "
            f"x.transpose(1, 2). If it is over one frame, build the network with dn.Sequential. {advice}"
        )


def _comes_from_convolution(drive: Tensor) -> bool:
    """Return whether autograd's graph shows that a convolution made a tensor. Without gradients it shows nothing."""
    node = drive.grad_fn
    while node is not None and node.name().partition("Backward")[0] in _AXIS_KEEPING_NODES:
        node = node.next_functions[0][0]
    return node is not None and node.name().endswith("ConvolutionBackward0")


def _follows_convolution(mechanism: nn.Module) -> bool:
    """Return whether an `nn.Sequential` on the call stack has run a convolution just before this mechanism."""
    call = inspect.currentframe()
    callee = mechanism
    for _ in range(_MAX_STACK_DEPTH):
        call = call and call.f_back
        if call is None or call.f_code is not nn.Sequential.forward.__code__:
            continue
        container = call.f_locals["self"]
        layers = list(container)
        if callee not in layers:
            return False
        for layer in _reversed_layers(layers[: layers.index(callee)]):
            if not isinstance(layer, _AXIS_KEEPING_LAYERS):
                return isinstance(layer, CONVOLUTIONS)
        callee = container
    return False


def _reversed_layers(layers: list[nn.Module]) -> Iterator[nn.Module]:
    """Yield layers from the last to the first, with each nested `nn.Sequential` replaced by its own layers."""
    for layer in reversed(layers):
        if type(layer) is nn.Sequential:
            yield from _reversed_layers(list(layer))
        else:
            yield layer
