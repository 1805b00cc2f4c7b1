"""Does a layer subtract what it saw before? (Lange 2023, section 3.2.)"""

from typing import NamedTuple

from torch import Tensor, nn

from divnorm.temporal import evaluating


class Subtraction(NamedTuple):
    weight: float
    fit: float
    """The share of what the adapter removes that this weight explains. It is low where the adapter divides."""

    @staticmethod
    def between(added: Tensor, adapted: Tensor, rested: Tensor) -> "Subtraction":
        """From what an adapter added to the response, and the responses to a test after it and after a blank."""
        unrectified = (adapted != 0) & (rested != 0)
        added, removed = added[unrectified].double(), (rested - adapted)[unrectified].double()
        weight = added @ removed / (added @ added)
        return Subtraction(float(weight), float(weight * (added @ removed) / (removed @ removed)))


def subtraction_weight(layers: nn.Module, frames: Tensor) -> float:
    """How much of its response to an adapter a layer takes away from its response to the test frame.

    `frames` holds adapter, blank and test. They are shown as they are, and with the blank in the adapter's
    place. The weight is the least-squares slope of what the adapter removes at the test frame against what it
    adds at the first, over the units that respond to the test both times. A weight of 1 cancels the adapter.
    It is NaN if there are no such units.
    """
    with evaluating(layers):
        adapted, rested = layers(frames).double(), layers(frames[:, [1, 1, 2]]).double()
    return Subtraction.between(adapted[:, 0] - rested[:, 0], adapted[:, 2], rested[:, 2]).weight
