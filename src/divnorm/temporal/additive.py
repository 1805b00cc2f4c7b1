"""Additive adaptation (Lange 2023, eqs 2.2 and 2.3, after Vinken et al. 2020)."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from divnorm.parameters import Fraction, Numbers
from divnorm.temporal.mechanism import Mechanism, Options, known


class Additive(Mechanism):
    """Each unit subtracts a running average of its own past responses from its rectified drive L.

        G(t) = α G(t-1) + (1-α) R(t-1)
        R(t) = relu(L(t) - β G(t))

    Under a constant drive the response settles at L / (1 + β) if -1 < β < (1+α) / (1-α). It oscillates
    above that range and diverges below it.

    Args:
        alpha: The share of G that is *kept* at each frame, from 0 to 1. (In `Divisive` it is the share taken in.)
        beta: The strength of suppression. A negative value enhances.
        options: See `Mechanism`.
    """

    class State(NamedTuple):
        feedback: Tensor  # G
        response: Tensor  # R

    def __init__(self, alpha: Numbers = 0.5, beta: Numbers = 1.0, **options: Unpack[Options]) -> None:
        super().__init__(alpha=Fraction(alpha), beta=beta, **known(options))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        feedback = p.alpha * state.feedback + (1 - p.alpha) * state.response
        response = (drive - p.beta * feedback).relu()
        return response, self.State(feedback, response)
