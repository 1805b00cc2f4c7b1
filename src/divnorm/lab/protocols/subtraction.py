"""Does a layer subtract what it saw before? (Lange 2023, section 3.2.)"""

import torch
from torch import Tensor, nn

from divnorm.devices import device_of
from divnorm.lab.protocols.experiment import checked_images
from divnorm.temporal import evaluating


def subtraction_weight(layers: nn.Module, frames: Tensor) -> float:
    """How much of its response to an adapter a layer takes away from its response to the test frame.

    `frames` holds adapter, blank and test. They are shown as they are, and with the blank in the adapter's
    place. The weight is the least-squares slope of what the adapter removes at the test frame against what it
    adds at the first, over the units that respond to the test both times. A weight of 1 cancels the adapter.
    It is NaN if there are no such units.
    """
    frames = checked_images(frames, "frames")
    if frames.dim() < 2 or frames.shape[1] != 3:
        raise ValueError(f"frames must be [batch, 3, ...], for adapter, blank and test, not {list(frames.shape)}.")
    frames = frames.to(device_of(layers, frames.device))
    with evaluating(layers):
        adapted, rested = (layers(frames[:, order]).cpu().double() for order in ([0, 1, 2], [1, 1, 2]))
    return weight_between(adapted[:, 0] - rested[:, 0], adapted[:, 2], rested[:, 2])


def weight_between(added: Tensor, adapted: Tensor, rested: Tensor) -> float:
    """That weight, from what the adapter added and the responses to the test after it and after a blank."""
    unrectified = (adapted != 0) & (rested != 0)
    added, removed = added[unrectified].double(), (rested - adapted)[unrectified].double()
    return float(added @ removed / (added @ added))


def divisiveness(added: Tensor, adapted: Tensor, rested: Tensor) -> float:
    """0 if an adapter subtracts, and 1 if it divides, from the responses to two tests, each [2, ...].

    It is the share by which the adapter shrinks the difference between those responses, over the share by which
    it shrinks them. Units count by how much the adapter drove them.
    """
    weights = added.double().square() * torch.cat([adapted, rested]).ne(0).all(0)

    def loss(after: Tensor, before: Tensor) -> Tensor:
        return 1 - (weights * after * before).sum() / (weights * before * before).sum()

    adapted, rested = adapted.double(), rested.double()
    return float(loss(adapted.diff(dim=0), rested.diff(dim=0)) / loss(adapted, rested))
