"""Products of up to three variables, at a cost in proportion to their number. A point is a column."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_OTHERS = ((1, 2), (0, 2), (0, 1))  # of each factor


class Products(NamedTuple):
    index: Tensor  # type: ignore[assignment]
    """[3, terms]. A missing factor has the number after the last variable's, which stands for 1."""
    factors: Tensor
    """[3, terms, points]"""
    variables: int

    @staticmethod
    def at(index: Tensor, x: Tensor) -> "Products":
        return Products(index, functional.pad(x, (0, 0, 0, 1), value=1)[index], len(x))

    def total(self, weights: Tensor) -> Tensor:
        return weights @ (self.factors[0] * self.factors[1] * self.factors[2])

    def slope(self, weights: Tensor) -> Tensor:
        """That of the `total`, [variables, points]."""
        slope = self.factors.new_zeros(self.variables + 1, self.factors.shape[2])
        for own, (one, other) in zip(self.index, _OTHERS, strict=True):
            slope.index_add_(0, own, weights[:, None] * self.factors[one] * self.factors[other])
        return slope[:-1]

    def along(self, directions: Tensor, power: int = 1) -> Tensor:
        """Each product's slope, or a power of it, along [variables, points], summed over the points."""
        spread = functional.pad(directions, (0, 0, 0, 1))[self.index]
        partials = ((self.factors[one] * self.factors[other]) ** power for one, other in _OTHERS)
        return torch.stack([(own * x).sum(1) for own, x in zip(spread, partials, strict=True)]).sum(0)

    def bends(self, weights: Tensor) -> Tensor:
        """Each product's second derivative in each variable, times [variables, points], summed over both."""
        spread, total = functional.pad(weights, (0, 0, 0, 1))[self.index], torch.zeros_like(self.factors[0, :, 0])
        for third, (one, other) in enumerate(_OTHERS):
            total += 2 * (self.index[one] == self.index[other]) * (spread[one] * self.factors[third]).sum(1)
        return total
