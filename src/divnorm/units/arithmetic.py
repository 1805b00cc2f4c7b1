"""A power that is safe at zero, and the check of a pool's reach."""

from numbers import Integral

from torch import Tensor

from divnorm.scan import Reach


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
