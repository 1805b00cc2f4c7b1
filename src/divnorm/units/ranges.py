"""The ranges of parameters.

An optimizer moves a raw number, which is reflected at the ends of the range. Inside the range the raw number
is the value itself, so learning is as fast as without a constraint, and unlike a clamp, an end never traps it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Numbers = float | Sequence[float] | Tensor
"""One number, or one for each channel."""


@dataclass
class Real:
    """A parameter that may be any number, with its initial value."""

    value: Numbers
    description = "finite"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return value.isfinite()

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        return raw


class Fraction(Real):
    """A parameter that stays between 0 and 1, ends included."""

    description = "between 0 and 1"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return (value >= 0) & (value <= 1)

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        folded = raw.remainder(2)
        return folded.where(folded <= 1, 2 - folded)


_SMALLEST = 1e-6  # its reciprocal squared is far from overflow in float32


class Positive(Real):
    """A parameter that stays above 0."""

    description = f"positive (at least {_SMALLEST})"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return (value.float() >= _SMALLEST) & value.isfinite()

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        return torch.where(raw >= _SMALLEST, raw, 2 * _SMALLEST - raw)
