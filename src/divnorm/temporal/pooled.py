"""Divisive adaptation to the responses of a pool of units (Lange 2023, eq. 1.3)."""

from typing import Any

from torch import Tensor

from divnorm._kernels import Mixing, Reach, mix
from divnorm.parameters import Numbers, checked_reach
from divnorm.temporal.divisive import Divisive


class PooledDivisive(Divisive):
    """`Divisive`, with the sum over each unit's neighbours and itself in place of its own response.

        G(t) = (1-α) G(t-1) + α Σ_k R_k(t-1)

    Args:
        space: How many units the pool spans along each axis but the channels': an odd number, or "all".
        features: How many channels it spans: an odd number, or "all".
        k, sigma, alpha, options: See `Divisive`. A larger pool needs a larger K to adapt as much.
    """

    def __init__(
        self,
        k: Numbers = 0.3,
        sigma: Numbers = 0.3,
        alpha: Numbers = 0.1,
        *,
        space: Reach = 3,
        features: Reach = 1,
        **options: Any,
    ) -> None:
        super().__init__(k, sigma, alpha, **options)
        self.space = space
        self.features = features

    def _checked_setting(self, name: str, value: Any) -> Any:
        return checked_reach(name, value) if name in ("space", "features") else super()._checked_setting(name, value)

    def pool(self, response: Tensor) -> Tensor:
        return mix(response, self._mixing())

    def _mixing(self) -> Mixing:
        return Mixing(self.frame_axis, self.space, self.features)

    def settings(self) -> dict[str, Any]:
        return {"space": self.space, "features": self.features, **super().settings()}
