"""Whether a layer's channels are on its last axis, as those of tokens and of ConvNeXt's blocks are."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import nn

from divnorm.temporal.base import Temporal
from divnorm.temporal.outputs import activation

NOTE = "_has_channels_last"
"""The attribute in which `adapt` notes this on the modules of its copy."""


def has_channels_last(model: nn.Module, layer: nn.Module, frame_rank: int) -> bool:
    """Where nothing tells, frames with two axes are [tokens, channels], unless the model has a Conv1d."""
    if (given := getattr(layer, "channel_dim", None)) is not None:
        return given in (-1, frame_rank + 1)
    if hasattr(layer, NOTE) or type(layer) in (nn.Linear, nn.LayerNorm):
        return getattr(layer, NOTE, True)
    return frame_rank == 2 and not any(isinstance(part, nn.Conv1d) for part in model.modules())


@contextmanager
def watching_layouts(model: nn.Module) -> Iterator[dict[nn.Module, bool]]:
    """Learns it for each module that runs in the block, from the width of the last convolution or linear layer."""
    found: dict[nn.Module, bool] = {}
    latest: tuple[int, bool] | None = None

    def watch(module: Any, _: Any, output: Any) -> None:
        nonlocal latest
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            latest = len(module.weight), isinstance(module, nn.Linear)
        with suppress(TypeError):  # it may have no activation
            if latest and len(shape := activation(output).shape) > 2:
                width, was_last = latest
                is_clear = (shape[1] == width) != (shape[-1] == width)
                found[module] = shape[-1] == width if is_clear else was_last

    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, Temporal):
                hooks.enter_context(module.register_forward_hook(watch))
        yield found
