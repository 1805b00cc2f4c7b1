"""The networks of Lange (2023), section 2.1."""

from collections.abc import Sequence

from torch import nn

from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.sequential import Sequential


def noise_network(mechanism: Mechanism | None, image_shape: Sequence[int] = (3, 32, 32)) -> Sequential:
    """The noise-suppression network, with `mechanism` after its first convolution. Colour gets wider layers."""
    channels = (32, 32, 32) if image_shape[0] == 1 else (32, 64, 64)
    return _network(mechanism, image_shape, channels, kernels=(5, 5, 3))


def novel_object_network(mechanism: Mechanism | None) -> Sequential:
    """The network for 56x56 grey frames, with `mechanism` after its first convolution."""
    return _network(mechanism, (1, 56, 56), channels=(32, 32, 32, 32), kernels=(5, 5, 3, 3))


def _network(
    mechanism: Mechanism | None, image_shape: Sequence[int], channels: Sequence[int], kernels: Sequence[int]
) -> Sequential:
    depth, height, width = image_shape
    layers: list[nn.Module] = []
    for position, (maps, kernel) in enumerate(zip(channels, kernels, strict=True)):
        if position > 0:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        layers += [nn.Conv2d(depth, maps, kernel), mechanism if mechanism and position == 0 else nn.ReLU()]
        depth, height, width = maps, height - kernel + 1, width - kernel + 1
    if min(height, width) < 1:
        raise ValueError(f"Images of shape {list(image_shape)} are too small for this network.")
    # The thesis has no nonlinearity between its two linear layers.
    head = nn.Flatten(), nn.Dropout(0.5), nn.Linear(depth * height * width, 1024), nn.Linear(1024, 10)
    return Sequential(*layers, *head)
