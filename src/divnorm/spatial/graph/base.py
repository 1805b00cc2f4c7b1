"""The density that a graph has without its terms. Here a point is a column: [variables, points]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from divnorm.parameters import checked_flag


@dataclass(frozen=True)
class BaseMeasure:
    """b(x) = exp(-Σ |x_i / scale|^power), for x_i from `low` to `high`. With no power, it is flat.

    If `isotropic`, it is exp(-‖x / scale‖^power), with the Euclidean norm.
    """

    power: float | None = None
    scale: float = 1.0
    isotropic: bool = False
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        checked_flag("isotropic", self.isotropic)
        if self.power is not None and not 2 <= self.power < math.inf:
            raise ValueError(f"power must be at least 2, or None for a flat measure, not {self.power}.")
        if not (0 < self.scale < math.inf and self.low < self.high):
            raise ValueError(f"scale must be positive and low below high, not as in {self}.")

    def tames(self, order: int) -> bool:
        """Whether terms of this order leave a density, whatever their weights."""
        return self.high - self.low < math.inf or (self.power or 0) > order

    def contains(self, x: Tensor) -> Tensor:
        return ((x >= self.low) & (x <= self.high)).all(0)

    def log_density(self, x: Tensor) -> Tensor:
        value = torch.zeros_like(x[0]) if self.power is None else -self._squares(x).pow(self.power / 2).sum(0)
        return value.where(self.contains(x) | x.isnan().any(0), -math.inf)

    def slope(self, x: Tensor) -> Tensor:
        if self.power is None:
            return torch.zeros_like(x)
        return -self.power / self.scale**2 * self._squares(x).pow(self.power / 2 - 1) * x

    def clearance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The product of each variable's distances to its finite bounds, and the slope of that."""
        value, slope = torch.ones_like(x), torch.zeros_like(x)
        for bound, sign in (self.low, 1), (self.high, -1):
            if math.isfinite(bound):
                value, slope = value * sign * (x - bound), sign * (slope * (x - bound) + value)
        return value, slope

    def _squares(self, x: Tensor) -> Tensor:
        squares = (x / self.scale).square()
        return squares.sum(0, keepdim=True) if self.isotropic else squares
