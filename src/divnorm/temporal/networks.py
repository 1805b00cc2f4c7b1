"""The convolutional networks of Lange (2023), section 2.1, with a mechanism of your choice."""

import copy
from collections.abc import Sequence

from torch import nn

from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.sequential import Sequential


def noise_network(mechanism: Mechanism | None, image_shape: Sequence[int] = (3, 32, 32)) -> Sequential:
    """Build the untrained three-convolution network that classifies an image hidden in noise.

    Parameters
    ----------
    mechanism : Mechanism or None
        The layer that follows the first convolution. None puts a ReLU there, so that nothing adapts.
    image_shape : sequence of int, default (3, 32, 32)
        The shape `[channels, height, width]` of one frame. Colour images get wider layers than grey ones.

    Returns
    -------
    Sequential
        A network that maps `[batch, time, channels, height, width]` to the logits `[batch, time, 10]`.

    References
    ----------
    Lange (2023), section 2.1.

    Examples
    --------
    >>> import divnorm as dn
    >>> from divnorm.temporal.networks import noise_network
    >>> noise_network(dn.Additive(), (1, 28, 28))[1]
    Additive(alpha=0.5, beta=1)
    """
    channels = (32, 32, 32) if image_shape[0] == 1 else (32, 64, 64)
    return _classifier([mechanism, None, None], image_shape, channels, kernel_sizes=(5, 5, 3))


def novel_object_network(
    mechanism: Mechanism | None, frame_shape: Sequence[int] = (1, 56, 56), *, every_layer: bool = False
) -> Sequential:
    """Build the untrained four-convolution network that names the object which has appeared last in a scene.

    Parameters
    ----------
    mechanism : Mechanism or None
        The layer that follows the first convolution. None puts a ReLU there, so that nothing adapts.
    frame_shape : sequence of int, default (1, 56, 56)
        The shape `[channels, height, width]` of one frame.
    every_layer : bool, default False
        Whether each of the other three convolutions is followed by a copy of the mechanism, with its own parameters.

    Returns
    -------
    Sequential
        A network that maps `[batch, time, channels, height, width]` to the logits `[batch, time, 10]`.

    References
    ----------
    Lange (2023), section 2.1.

    Examples
    --------
    >>> import divnorm as dn
    >>> from divnorm.temporal.networks import novel_object_network
    >>> net = novel_object_network(dn.Divisive(), every_layer=True)
    >>> [position for position, layer in enumerate(net) if isinstance(layer, dn.Divisive)]
    [1, 4, 7, 10]
    """
    later = [copy.deepcopy(mechanism) if every_layer else None for _ in range(3)]
    return _classifier([mechanism, *later], frame_shape, channels=(32, 32, 32, 32), kernel_sizes=(5, 5, 3, 3))


def _classifier(
    mechanisms: Sequence[Mechanism | None],
    image_shape: Sequence[int],
    channels: Sequence[int],
    kernel_sizes: Sequence[int],
) -> Sequential:
    """Build convolutions that are each followed by a mechanism or a ReLU, with max-pools between, and a linear head."""
    inputs, height, width = image_shape
    layers: list[nn.Module] = []
    for mechanism, outputs, kernel_size in zip(mechanisms, channels, kernel_sizes, strict=True):
        if layers:
            layers.append(nn.MaxPool2d(2))
            height //= 2
            width //= 2
        layers += [nn.Conv2d(inputs, outputs, kernel_size), mechanism or nn.ReLU()]
        inputs = outputs
        height -= kernel_size - 1
        width -= kernel_size - 1
    if min(height, width) < 1:
        raise ValueError(f"Images of shape {list(image_shape)} are too small for this network.")
    # The thesis has no nonlinearity between its two linear layers.
    head = nn.Flatten(), nn.Dropout(0.5), nn.Linear(inputs * height * width, 1024), nn.Linear(1024, 10)
    return Sequential(*layers, *head)
