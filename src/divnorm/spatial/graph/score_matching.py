"""Fits a graph's weights without its normalizer.

The model's score is linear in the weights, so the best ones solve a linear system. Near a bound, each variable's
share of the objective is weighted down to zero, or the result would be biased. Each share is also scaled by its
variable's variance, so that the fit does not depend on their units.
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
    balance = data.var(1, keepdim=True) / base.clearance(data)[0].mean(1, keepdim=True)
    balance = balance.nan_to_num(posinf=0)  # for a variable that is always on a bound

    def parts() -> Iterator[tuple[Tensor, Products, Tensor, Tensor]]:
        for x in chunks:
            h, h_slope = base.clearance(x)
            yield x, Products.at(index, x), balance * h, balance * h_slope

    wanted, sizes = torch.zeros(2, terms, dtype=torch.float64)
    for x, own, h, h_slope in parts():
        wanted += own.along(h * base.slope(x) + h_slope) + own.bends(h)
        sizes += own.along(h, power=2)
    if not sizes.all():
        raise ValueError(
            "For some term, the data all lie on a bound or at zero, where they say nothing of its weight. "
            "A graph is a density of continuous variables, and cannot be fitted to binary ones."
        )
    # In these units every term counts alike towards the residual, whatever the scale of the data.
    units = sizes.rsqrt()

    def times(vector: object) -> object:
        weights = units * torch.as_tensor(vector)
        return (units * torch.stack([own.along(h * own.slope(weights)) for _, own, h, _ in parts()]).sum(0)).numpy()

    system = LinearOperator((terms, terms), times, dtype=float)
    weights, failed = cg(system, (units * wanted).numpy(), rtol=_TOLERANCE, maxiter=_MOST_STEPS)
    if failed:
        raise ConvergenceError("The data do not decide the weights. Give more points, or drop terms that say the same.")
    return units * torch.from_numpy(weights)
