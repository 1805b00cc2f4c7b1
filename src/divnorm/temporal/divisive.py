"""Divisive adaptation (Lange 2023, eqs 1.2, 1.3, 2.4 and 2.5, after Heeger 1992)."""

import math
from typing import Any, NamedTuple, Unpack

from torch import Tensor, nn

from divnorm.parameters import Fraction, Numbers, Positive, checked_flag, safe_power
from divnorm.temporal.mechanism import Mechanism, Options, known


class Divisive(Mechanism):
    """Each unit's gain on its rectified drive L falls with a running average of its own past responses.

        G(t) = (1-α) G(t-1) + α R(t-1)
        R(t) = (L(t) sqrt(max(K - G(t-1), 0)) / σ) ^ exponent

    With the default options, the response to a constant drive settles only if L < 2σ sqrt(K / (α (2+α))), which is
    0.72 for the default parameters. Above that it oscillates for ever.

    Args:
        k: The level of G at which a unit falls silent. Positive.
        sigma: The semi-saturation constant. Positive.
        alpha: The share of R that is *taken in* at each frame, from 0 to 1. (In `Additive` it is the share kept.)
        exponent: 1 is the thesis's eq. 2.4, and 2 is its eq. 1.2.
        delay: The frames until a response first acts on the gain: 2 as printed, or 1 to feed R(t) into G(t).
        root: Whether to take the square root.
        options: See `Mechanism`.
    """

    class State(NamedTuple):
        feedback: Tensor  # G
        response: Tensor  # R

    _step_methods = "step", "pool"

    def __init__(
        self,
        k: Numbers = 0.3,
        sigma: Numbers = 0.3,
        alpha: Numbers = 0.1,
        *,
        exponent: float = 1,
        delay: int = 2,
        root: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(k=Positive(k), sigma=Positive(sigma), alpha=Fraction(alpha), **known(options))
        self.exponent = exponent
        self.delay = delay
        self.root = root

    def _checked_setting(self, name: str, value: Any) -> Any:
        if name == "exponent":
            if isinstance(value, nn.Parameter) or not 0 < value < math.inf:
                raise ValueError(f"exponent must be positive and finite, and is not learned. It cannot be {value}.")
            return float(value)
        if name == "delay":
            if value not in (1, 2):
                raise ValueError(f"delay must be 1 or 2 frames, not {value}.")
            return int(value)
        return checked_flag(name, value) if name == "root" else super()._checked_setting(name, value)

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        headroom = (p.k - state.feedback).relu()
        gain = safe_power(headroom, 0.5 if self.root else 1) * p.sigma.reciprocal()
        response = safe_power(drive * gain, self.exponent)
        taken_in = self.pool(response if self.delay == 1 else state.response)
        return response, self.State((1 - p.alpha) * state.feedback + p.alpha * taken_in, response)

    def pool(self, response: Tensor) -> Tensor:
        """What each unit adapts to: here, itself."""
        return response

    def settings(self) -> dict[str, Any]:
        return {"exponent": self.exponent, "delay": self.delay, "root": self.root, **super().settings()}
