"""Where the base measure does not see to it, the terms of second order must confine every direction."""

import math
from typing import Any

import numpy as np

from divnorm.spatial.graph.base import BaseMeasure


def check_confined(index: Any, weights: Any, base: BaseMeasure, variables: int) -> None:
    """For `index` [3, terms], in which a missing factor has the number `variables`."""
    curvature = _curvature(index, weights, base, variables)
    if _is_positive_definite(curvature):
        return
    if not (math.isfinite(base.low) or math.isfinite(base.high)):
        raise ValueError(
            "The terms of second order are not positive definite, so the density cannot be normalized. "
            "Raise the weights of the squares, or give a base measure with a power above 2."
        )
    # With one bound, it is enough that no product falls, and that each variable has a term that rises.
    is_single = (index[0] < variables) & (index[1] == variables)
    slopes = np.bincount(index[0, is_single], weights[is_single], variables) * (1 if math.isfinite(base.low) else -1)
    from_zero = base.low >= 0 or base.high <= 0
    if not (from_zero and curvature.min() >= 0 and ((curvature.diagonal() > 0) | (slopes > 0)).all()):
        raise ValueError(
            "The terms of second order are not positive definite, and with one bound divnorm cannot tell whether "
            "the density can be normalized. Give the base measure both bounds, or a power above 2."
        )


def is_log_concave(index: Any, weights: Any, base: BaseMeasure, variables: int) -> bool:
    """Whether the density surely has a single mode. Every base measure does, so only the terms can add more."""
    if weights[index[2] < variables].any():
        return False
    return not weights[index[1] < variables].any() or _is_positive_definite(_curvature(index, weights, base, variables))


def _curvature(index: Any, weights: Any, base: BaseMeasure, variables: int) -> Any:
    """Return the matrix of the quadratic form in the energy, with that of a Gaussian base measure."""
    from scipy import sparse

    is_pair = (index[1] < variables) & (index[2] == variables)
    pairs = sparse.coo_array((weights[is_pair] / 2, tuple(index[:2, is_pair])), (variables, variables))
    return sparse.csc_array(pairs + pairs.T + (base.power == 2) / base.scale**2 * sparse.eye_array(variables))


def _is_positive_definite(matrix: Any) -> bool:
    """By Gershgorin's discs if they decide, which takes one pass, and otherwise by the pivots of a factorization."""
    from scipy.sparse.linalg import splu

    diagonal = matrix.diagonal()
    if (2 * diagonal > (1 + 1e-12) * abs(matrix).sum(1)).all():
        return True
    if not (diagonal > 0).all():
        return False
    try:
        factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # it is singular
        return False
    pivots = factors.U.diagonal()[factors.perm_c]
    return bool((factors.perm_r == factors.perm_c).all() and (pivots > 1e-12 * diagonal).all())
