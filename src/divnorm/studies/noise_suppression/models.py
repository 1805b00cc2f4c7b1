"""The models that the study compares."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from divnorm.lab import plots
from divnorm.temporal import Additive, Divisive, Mechanism


class Model(NamedTuple):
    label: str
    colour: str
    mechanism: Callable[[], Mechanism | None]


MODELS = {
    "none": Model("No adaptation", plots.GREY, lambda: None),
    "additive": Model("Additive", plots.BLUE, Additive),
    "divisive": Model("Divisive", plots.ORANGE, Divisive),
    # The forms in the author's experiments, which differ from the printed equations.
    "divisive-delay-1": Model("Divisive, delay 1", plots.PINK, partial(Divisive, delay=1)),
    "divisive-no-root": Model("Divisive, delay 1, no root", plots.GREEN, partial(Divisive, delay=1, root=False)),
}
THESIS_MODELS = ("none", "additive", "divisive")

PUBLISHED = {"alpha": 0.43, "beta": 4.14, "weight": 1.015}
"""What the thesis's additive model learned on CIFAR-10 (section 3.2), and α(1-α)β at those values."""
