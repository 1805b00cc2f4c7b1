"""Does a layer subtract what it saw before? (Lange 2023, section 3.2.)"""

from torch import Tensor, nn

from divnorm.lab.behaviour import evaluating


def subtraction_weight(layers: nn.Module, frames: Tensor) -> float:
    """How much of its response to an adapter a layer takes away from its response to the test frame.

    `frames` holds adapter, blank and test. They are shown as they are, and with the blank in the adapter's
    place. The weight is the least-squares slope of what the adapter removes at the test frame against what it
    adds at the first, over the units that respond to the test both times. A weight of 1 cancels the adapter.
    It is NaN if there are no such units.
    """
    with evaluating(layers):
        adapted, rested = layers(frames).double(), layers(frames[:, [1, 1, 2]]).double()
    unrectified = (adapted[:, 2] > 0) & (rested[:, 2] > 0)
    added, removed = (adapted[:, 0] - rested[:, 0])[unrectified], (rested[:, 2] - adapted[:, 2])[unrectified]
    return float(added @ removed / (added @ added))
