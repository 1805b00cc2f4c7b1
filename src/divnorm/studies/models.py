"""The models that the studies of networks compare."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from divnorm.report import plots
from divnorm.report.page import Claim
from divnorm.temporal import Additive, Divisive, Lateral, Mechanism


class Model(NamedTuple):
    label: str
    colour: str
    mechanism: Callable[[], Mechanism | None]


MODELS = {
    "none": Model("No adaptation", plots.GREY, lambda: None),
    "additive": Model("Additive", plots.BLUE, Additive),
    "divisive": Model("Divisive", plots.ORANGE, Divisive),
    "lateral": Model("Lateral recurrence", plots.PURPLE, partial(Lateral, 32)),
    # The forms in the author's experiments, which differ from the printed equations.
    "divisive-delay-1": Model("Divisive, delay 1", plots.PINK, partial(Divisive, delay=1)),
    "divisive-no-root": Model("Divisive, delay 1, no root", plots.GREEN, partial(Divisive, delay=1, root=False)),
}
THESIS_MODELS = ("none", "additive", "divisive")
ADAPTING = THESIS_MODELS[1:]
EPOCH_SIZE = 60_000  # sequences, on every data set (Lange 2023, section 2.1)


def labelled(model: str, claims: Iterable[Claim]) -> list[Claim]:
    """Claims about one model, with its name before each."""
    return [replace(x, id=f"{model}/{x.id}", claim=f"{MODELS[model].label}: {x.claim}") for x in claims]
