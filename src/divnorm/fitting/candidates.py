"""The models that are fitted to a recording, and the space in which their parameters are searched."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm.parameters import Fraction, Positive
from divnorm.temporal import Additive, DelayedNormalization, Divisive, Mechanism, PowerLaw

Stack = Sequence[Mechanism]
"""Mechanisms in series. Their learned parameters are fitted."""


class Recurrence(Mechanism):
    """What `Lateral` comes to for a single time course: R(t) = relu(x(t) + w R(t-1))."""

    class State(NamedTuple):
        response: Tensor

    def __init__(self) -> None:
        super().__init__(weight=Fraction(0.5))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        response = drive + p.weight * state.response
        return response, self.State(response)


def usual_models(step: float) -> dict[str, Stack]:
    """No mechanism, each alone, each twice, and each after delayed normalization, for samples `step` seconds apart."""
    makers: dict[str, Callable[[], Mechanism]] = {
        "additive": Additive,
        "divisive": lambda: Divisive(k=1, learn=["sigma", "alpha"]),  # K would only trade against σ and the gain
        "power law": PowerLaw,
        "recurrence": Recurrence,
        "delayed": lambda: DelayedNormalization(tau1=0.02 / step, tau2=0.1 / step),
    }
    stacks = [*([x] for x in makers), *([x, x] for x in makers), *(["delayed", x] for x in makers)]
    return {"none": [], **{" + ".join(stack): [makers[name]() for name in stack] for stack in stacks}}


class Axis(NamedTuple):
    """One parameter, on a scale where a step of 1 is a large change anywhere."""

    name: str
    natural: Callable[[Tensor], Tensor]
    starts: tuple[float, float]
    bounds: tuple[float, float]


def axes_of(mechanism: Mechanism) -> list[Axis]:
    if mechanism.channels is not None or mechanism.why_not_fused():
        raise ValueError(
            f"{type(mechanism).__name__} cannot be fitted to single time courses, since "
            f"{mechanism.why_not_fused() or 'it has parameters for each channel'}."
        )
    found = []
    for name in mechanism.learned:
        kind, value = mechanism.ranges[name], getattr(mechanism, name).item()
        if kind is Fraction:
            found.append(Axis(name, torch.sigmoid, (-7, 7), (-12, 12)))
        elif kind is Positive and name == "exponent":
            found.append(Axis(name, torch.exp, (-0.3, 1.2), (math.log(0.1), math.log(10))))
        elif kind is Positive:
            middle = math.log(max(value, 1e-3))
            found.append(Axis(name, torch.exp, (middle - 2.5, middle + 2.5), (middle - 6.5, middle + 9)))
        else:
            middle = math.asinh(value)
            found.append(Axis(name, torch.sinh, (middle - 1.5, middle + 2.5), (middle - 8, middle + 8)))
    return found
