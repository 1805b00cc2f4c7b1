"""Delayed normalization (Zhou et al. 2019; Groen et al. 2022)."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from divnorm.temporal.mechanism import Mechanism, Options, known
from divnorm.units import Numbers, Positive, power


class DelayedNormalization(Mechanism):
    """Each unit filters its rectified drive, and is divided by a slower copy of the result.

        L = drive * t exp(-t/τ1)        P = L * exp(-t/τ2)        R = L^n / (σ^n + P^n)

    Both kernels have unit sum over t = 0, 1, 2... The first is zero at t = 0, so a response starts one frame late.

    Args:
        tau1, tau2: In frames.
        sigma: The semi-saturation constant.
        exponent: n.
        options: See `Mechanism`.
    """

    class State(NamedTuple):
        smoothed: Tensor  # the drive after the first of the two equal stages that make up t exp(-t/τ1)
        linear: Tensor  # L
        pool: Tensor  # P

    def __init__(
        self,
        tau1: Numbers = 1.0,
        tau2: Numbers = 5.0,
        sigma: Numbers = 0.1,
        exponent: Numbers = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            tau1=Positive(tau1),
            tau2=Positive(tau2),
            sigma=Positive(sigma),
            exponent=Positive(exponent),
            **known(options),
        )

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        fast, slow = (-1 / p.tau1).exp(), (-1 / p.tau2).exp()
        smoothed = fast * state.smoothed + (1 - fast) * drive
        linear = fast * state.linear + (1 - fast) * state.smoothed
        pool = slow * state.pool + (1 - slow) * linear
        # In units of the larger term below, no power overflows or leaves 0 / 0.
        larger, smaller = pool.maximum(p.sigma), pool.minimum(p.sigma)
        response = power(linear / larger, p.exponent) / (1 + power(smaller / larger, p.exponent))
        return response, self.State(smoothed, linear, pool)
