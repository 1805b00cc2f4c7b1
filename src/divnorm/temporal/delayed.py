"""Delayed normalization (Zhou et al. 2019; Groen et al. 2022)."""

from typing import Any, NamedTuple, Unpack

from torch import Tensor

from divnorm.parameters import Numbers, Positive, safe_power
from divnorm.temporal.mechanism import Mechanism, Options, known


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

    derived = "fast", "slow"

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

    def derive(self, p: Any) -> tuple[Tensor, Tensor]:
        """The share that each filter keeps from one frame to the next."""
        return (-1 / p.tau1).exp(), (-1 / p.tau2).exp()

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        smoothed = p.fast * state.smoothed + (1 - p.fast) * drive
        linear = p.fast * state.linear + (1 - p.fast) * state.smoothed
        pool = p.slow * state.pool + (1 - p.slow) * linear
        # In units of the larger term below, no power overflows or leaves 0 / 0.
        unit, smaller = pool.maximum(p.sigma).reciprocal(), pool.minimum(p.sigma)
        response = safe_power(linear * unit, p.exponent) / (1 + safe_power(smaller * unit, p.exponent))
        return response, self.State(smoothed, linear, pool)
