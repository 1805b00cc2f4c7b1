"""The density that a graph has without its terms, and the checks that it can still be normalized with them.

In this module a point is a column, so points are `[variables, points]`. The terms are given as an `index`
`[3, terms]` of their factors, in which a missing factor has the number after the last variable's.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from divnorm.parameters import checked_flag


@dataclass(frozen=True)
class BaseMeasure:
    """The factor b(x) in the density of a `Graph`, which keeps its variables from running off to infinity.

        b(x) = exp(-Σ_i |x_i / scale|^power)        for every x_i from low to high

    Parameters
    ----------
    power : float, optional
        The exponent, which is at least 2. By default there is none, and the measure is flat. Terms of third order
        need a power above 3, or both bounds.
    scale : float
        The width of the measure, in the units of the variables.
    isotropic : bool
        Whether to use the Euclidean norm of the whole point, as in exp(-‖x / scale‖^power).
    low, high : float
        The bounds of every variable. By default there are none.

    Examples
    --------
    Terms of third order need a measure that decays faster than they can grow.

    >>> import divnorm as dn
    >>> dn.BaseMeasure(power=2).tames(order=3), dn.BaseMeasure(power=4).tames(order=3)
    (False, True)
    """

    power: float | None = None
    scale: float = 1.0
    isotropic: bool = False
    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        checked_flag("isotropic", self.isotropic)
        if self.power is not None and not 2 <= self.power < math.inf:
            raise ValueError(f"`power` must be at least 2, or None for a flat measure, not {self.power}.")
        if not (0 < self.scale < math.inf and self.low < self.high):
            raise ValueError(f"`scale` must be positive and `low` below `high`, not as in {self}.")

    def tames(self, order: int) -> bool:
        """Return whether a graph with terms of up to this order can be normalized, whatever their weights are."""
        return self.high - self.low < math.inf or (self.power or 0) > order

    def contains(self, x: Tensor) -> Tensor:
        """Return whether each column of `[variables, points]` lies within the bounds."""
        return ((x >= self.low) & (x <= self.high)).all(0)

    def log_density(self, x: Tensor) -> Tensor:
        """Return log b for each column of `[variables, points]`, which is minus infinity outside the bounds."""
        value = torch.zeros_like(x[0]) if self.power is None else -self._squares(x).pow(self.power / 2).sum(0)
        return value.where(self.contains(x) | x.isnan().any(0), -math.inf)

    def gradient(self, x: Tensor) -> Tensor:
        """Return the gradient of log b at each column of `[variables, points]`, in that same shape."""
        if self.power is None:
            return torch.zeros_like(x)
        return -self.power / self.scale**2 * self._squares(x).pow(self.power / 2 - 1) * x

    def clearance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the product of each value's distances to the finite bounds, and the derivative of that product.

        Score matching weighs the data by it, because it falls to zero at a bound.
        """
        product = torch.ones_like(x)
        derivative = torch.zeros_like(x)
        for bound, sign in (self.low, 1), (self.high, -1):
            if math.isfinite(bound):
                derivative = sign * (derivative * (x - bound) + product)
                product = product * sign * (x - bound)
        return product, derivative

    def _squares(self, x: Tensor) -> Tensor:
        """Return the squares of x / scale, summed over the variables if the measure is isotropic."""
        squares = (x / self.scale).square()
        return squares.sum(0, keepdim=True) if self.isotropic else squares


def check_confined(index: NDArray[np.int64], weights: NDArray[np.float64], base: BaseMeasure, variables: int) -> None:
    """Raise a `ValueError` unless the terms of first and second order make the density fall in every direction."""
    curvature = _curvature(index, weights, base, variables)
    if _is_positive_definite(curvature):
        return
    if not (math.isfinite(base.low) or math.isfinite(base.high)):
        raise ValueError(
            "The terms of second order are not positive definite, so the density cannot be normalized. "
            "Raise the weights of the squares, or give a base measure with a power above 2."
        )
    # With one bound, it is enough that no product falls, and that each variable has a term that rises.
    is_linear = (index[0] < variables) & (index[1] == variables)
    outwards = 1 if math.isfinite(base.low) else -1
    rises = (curvature.diagonal() > 0) | (
        outwards * np.bincount(index[0, is_linear], weights[is_linear], variables) > 0
    )
    has_one_sign = base.low >= 0 or base.high <= 0
    if not (has_one_sign and curvature.min() >= 0 and rises.all()):
        raise ValueError(
            "The terms of second order are not positive definite, and with one bound divnorm cannot tell whether "
            "the density can be normalized. Give the base measure both bounds, or a power above 2."
        )


def is_log_concave(index: NDArray[np.int64], weights: NDArray[np.float64], base: BaseMeasure, variables: int) -> bool:
    """Return whether the density is sure to have one mode. Every base measure has, so only the terms can add more."""
    if weights[index[2] < variables].any():
        return False
    return not weights[index[1] < variables].any() or _is_positive_definite(_curvature(index, weights, base, variables))


def _curvature(index: NDArray[np.int64], weights: NDArray[np.float64], base: BaseMeasure, variables: int) -> Any:
    """Return the sparse matrix of the energy's quadratic form, including that of a Gaussian base measure."""
    from scipy import sparse

    is_pair = (index[1] < variables) & (index[2] == variables)
    pairs = sparse.coo_array((weights[is_pair] / 2, tuple(index[:2, is_pair])), (variables, variables))
    gaussian = 1 / base.scale**2 if base.power == 2 else 0.0
    return sparse.csc_array(pairs + pairs.T + gaussian * sparse.eye_array(variables))


def _is_positive_definite(matrix: Any) -> bool:
    """Return whether a sparse symmetric matrix is positive definite.

    Gershgorin's discs often decide that in one pass. Otherwise the pivots of a factorization do.
    """
    from scipy.sparse.linalg import splu

    diagonal = matrix.diagonal()
    if (2 * diagonal > (1 + 1e-12) * abs(matrix).sum(1)).all():
        return True
    if not (diagonal > 0).all():
        return False
    try:
        factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # The matrix is singular.
        return False
    pivots = factors.U.diagonal()[factors.perm_c]
    return bool((factors.perm_r == factors.perm_c).all() and (pivots > 1e-12 * diagonal).all())
