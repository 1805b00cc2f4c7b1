"""The networks of Lange (2023), section 2.1."""

import copy
from collections.abc import Sequence

from torch import nn

from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.sequential import Sequential


def noise_network(mechanism: Mechanism | None, image_shape: Sequence[int] = (3, 32, 32)) -> Sequential:
    """The noise-suppression network, with `mechanism` after its first convolution. Colour gets wider layers."""
    channels = (32, 32, 32) if image_shape[0] == 1 else (32, 64, 64)
    return _network([mechanism, None, None], image_shape, channels, kernels=(5, 5, 3))


def novel_object_network(
    mechanism: Mechanism | None, frame_shape: Sequence[int] = (1, 56, 56), *, every_layer: bool = False
) -> Sequential:
    """The novel-object network, with `mechanism` after its first convolution.

    With `every_layer`, each of the other three convolutions gets a copy with parameters of its own.
    """
    later = [copy.deepcopy(mechanism) if every_layer else None for _ in range(3)]
    return _network([mechanism, *later], frame_shape, channels=(32, 32, 32, 32), kernels=(5, 5, 3, 3))


def _network(
    mechanisms: Sequence[Mechanism | None], image_shape: Sequence[int], channels: Sequence[int], kernels: Sequence[int]
) -> Sequential:
    depth, height, width = image_shape
    layers: list[nn.Module] = []
    for mechanism, maps, kernel in zip(mechanisms, channels, kernels, strict=True):
        if layers:
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        layers += [nn.Conv2d(depth, maps, kernel), mechanism or nn.ReLU()]
        depth, height, width = maps, height - kernel + 1, width - kernel + 1
    if min(height, width) < 1:
        raise ValueError(f"Images of shape {list(image_shape)} are too small for this network.")
    # The thesis has no nonlinearity between its two linear layers.
    head = nn.Flatten(), nn.Dropout(0.5), nn.Linear(depth * height * width, 1024), nn.Linear(1024, 10)
    return Sequential(*layers, *head)
