"""Fits a graph's weights without its normalizer.

The model's score is linear in the weights, so the best ones solve a linear system. Near a bound, each variable's
share of the objective is weighted down to zero, or the result would be biased.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from divnorm.errors import ConvergenceError
from divnorm.spatial.graph.base import BaseMeasure
from divnorm.spatial.graph.terms import Products

_NUMBERS_AT_A_TIME = 1 << 18
_TOLERANCE, _MOST_STEPS = 1e-8, 2000


def matched_weights(index: Tensor, base: BaseMeasure, data: Tensor) -> Tensor:
    """The weights at β = 1, for data [variables, points]. Conjugate gradients never form the system's matrix."""
    from scipy.sparse.linalg import LinearOperator, cg

    terms = index.shape[1]
    chunks = [x.contiguous() for x in data.split(max(_NUMBERS_AT_A_TIME // max(terms, len(data)), 16), 1)]

    def parts() -> Iterator[tuple[Tensor, Products, Tensor, Tensor]]:
        return ((x, Products.at(index, x), *base.clearance(x)) for x in chunks)

    def times(vector: object) -> object:
        weights = torch.as_tensor(vector)
        return torch.stack([own.along(h * own.slope(weights)) for _, own, h, _ in parts()]).sum(0).numpy()

    wanted, sizes = torch.zeros(2, terms, dtype=torch.float64)
    for x, own, h, h_slope in parts():
        wanted += own.along(h * base.slope(x) + h_slope) + own.bends(h)
        sizes += own.along(h, power=2)
    system = LinearOperator((terms, terms), times, dtype=float)
    scaling = LinearOperator((terms, terms), lambda vector: vector / sizes.clamp_min(1e-300).numpy(), dtype=float)
    weights, failed = cg(system, wanted.numpy(), rtol=_TOLERANCE, maxiter=_MOST_STEPS, M=scaling)
    if failed:
        raise ConvergenceError("The data do not decide the weights. Give more points, or drop terms that say the same.")
    return torch.from_numpy(weights)
