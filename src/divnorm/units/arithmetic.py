"""The two operations of normalization that torch lacks."""

from numbers import Integral
from typing import Literal

from torch import Tensor
from torch.nn import functional

Reach = int | Literal["all"]
"""How many units a pool spans along an axis: an odd number, centred on the unit, or all."""


def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """A power of a base that is not negative, with a gradient of zero at zero where a root's is infinite."""
    is_fixed = isinstance(exponent, int | float)
    if is_fixed and exponent >= 1:
        return base if exponent == 1 else base**exponent
    silent = base == 0
    safe = base.masked_fill(silent, 1)
    if is_fixed:
        return (safe.sqrt() if exponent == 0.5 else safe**exponent).masked_fill(silent, 0)
    return (safe.log() * exponent).exp().masked_fill(silent, 0)


def checked_reach(name: str, reach: Reach) -> Reach:
    if reach != "all" and not (isinstance(reach, Integral) and reach > 0 and reach % 2):
        raise ValueError(f"{name} must be an odd number of units or 'all', not {reach!r}.")
    return reach if reach == "all" else int(reach)


def neighbourhood_sum(units: Tensor, space: Reach, features: Reach, channel_axis: int = 1) -> Tensor:
    """For each unit of [batch, ...], the sum over its neighbours and itself. It broadcasts against `units`."""
    reaches = {axis: features if axis == channel_axis % units.dim() else space for axis in range(1, units.dim())}
    if whole := [axis for axis, reach in reaches.items() if reach == "all"]:  # first, since it leaves less to sum
        units = units.sum(whole, keepdim=True)
    for axis, reach in reaches.items():
        if reach != "all" and reach > 1:
            padded = functional.pad(units, (0, 0) * (units.dim() - 1 - axis) + (reach // 2, reach // 2))
            first, *others = (padded.narrow(axis, shift, units.shape[axis]) for shift in range(reach))
            units = sum(others, first)
    return units
