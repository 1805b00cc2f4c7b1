"""A graph's terms: their values and derivatives, and the fit of their weights by score matching.

Each term is a product of up to three variables, and all costs are in proportion to the number of terms. Points are
`[variables, points]`. An `index` `[3, terms]` lists each term's factors. A missing factor has the number after the last
variable's, which stands for the constant 1.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.errors import ConvergenceError
from divnorm.spatial.graph.base_measure import BaseMeasure

_OTHER_FACTORS = ((1, 2), (0, 2), (0, 1))
_CHUNK_NUMBERS = 1 << 18  # A fit works on about this many numbers at a time.
_CG_TOLERANCE = 1e-8
_MAX_CG_STEPS = 2000


class TermProducts:
    """The factors of every term of a graph at some points, from which the energy and its derivatives follow."""

    def __init__(self, index: Tensor, x: Tensor) -> None:
        self._index = index
        self._variables = len(x)
        self._factors = self._per_factor(x, missing=1)

    def energy(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the terms at each point."""
        return weights @ (self._factors[0] * self._factors[1] * self._factors[2])

    def gradient(self, weights: Tensor) -> Tensor:
        """Return the gradient of the weighted sum of the terms, as `[variables, points]`."""
        gradient = self._factors.new_zeros(self._variables + 1, self._factors.shape[2])
        for variables, (first, second) in zip(self._index, _OTHER_FACTORS, strict=True):
            gradient.index_add_(0, variables, weights[:, None] * self._factors[first] * self._factors[second])
        return gradient[:-1]

    def sum_derivatives(self, coefficients: Tensor, power: int = 1) -> Tensor:
        """Return Σ c (∂t/∂x)^power for each term t, summed over its factors x and over the points, for score matching.

        The weights c are the `coefficients`, `[variables, points]`.
        """
        derivatives = ((self._factors[first] * self._factors[second]) ** power for first, second in _OTHER_FACTORS)
        pairs = zip(self._per_factor(coefficients), derivatives, strict=True)
        return torch.stack([(coefficient * derivative).sum(1) for coefficient, derivative in pairs]).sum(0)

    def sum_second_derivatives(self, coefficients: Tensor) -> Tensor:
        """Return Σ c ∂²t/∂x² for each term t, summed over the variables x and over the points, for score matching.

        The weights c are the `coefficients`, `[variables, points]`.
        """
        per_factor = self._per_factor(coefficients)
        total = torch.zeros_like(self._factors[0, :, 0])
        for third, (first, second) in enumerate(_OTHER_FACTORS):
            is_square = self._index[first] == self._index[second]
            total += (2 * (per_factor[first] * self._factors[third]).sum(1)).where(is_square, 0)
        return total

    def _per_factor(self, values: Tensor, missing: float = 0) -> Tensor:
        """Gather the row of `values` `[variables, points]` for each factor of each term, as `[3, terms, points]`.

        A term with fewer than three factors gets the number `missing` for the rest.
        """
        return functional.pad(values, (0, 0, 0, 1), value=missing)[self._index]


def fit_by_score_matching(index: Tensor, base: BaseMeasure, data: Tensor) -> Tensor:
    """Return the weights that best match the score of data `[variables, points]`, at an inverse temperature of 1.

    The score is the gradient of the log density, which needs no normalizer. It is linear in the weights, so the best
    weights solve a linear system. Conjugate gradients solve that without ever forming its matrix.

    Each variable's part of the objective has a weight h. That falls to zero at a bound, or the result would be biased.
    It is also scaled by the variable's variance, so that the fit does not depend on the variables' units.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    terms = index.shape[1]
    chunks = [x.contiguous() for x in data.split(max(_CHUNK_NUMBERS // max(terms, len(data)), 16), 1)]
    balance = data.var(1, keepdim=True) / base.clearance(data)[0].mean(1, keepdim=True)
    balance = balance.nan_to_num(posinf=0)  # It is infinite for a variable that is always on a bound.

    def weighted_chunks() -> Iterator[tuple[Tensor, TermProducts, Tensor, Tensor]]:
        for x in chunks:
            h, h_derivative = base.clearance(x)
            yield x, TermProducts(index, x), balance * h, balance * h_derivative

    right_side, diagonal = torch.zeros(2, terms, dtype=torch.float64)
    for x, products, h, h_derivative in weighted_chunks():
        right_side += products.sum_derivatives(h * base.gradient(x) + h_derivative) + products.sum_second_derivatives(h)
        diagonal += products.sum_derivatives(h, power=2)
    if not diagonal.all():
        raise ValueError(
            "For some term, the data all lie on a bound or at zero, where they say nothing of its weight. "
            "Leave that term out."
        )
    # In these units every term counts alike towards the residual, whatever the scale of the data.
    units = diagonal.rsqrt()

    def multiply(vector: object) -> object:
        weights = units * torch.as_tensor(vector)
        sums = [products.sum_derivatives(h * products.gradient(weights)) for _, products, h, _ in weighted_chunks()]
        return (units * torch.stack(sums).sum(0)).numpy()

    system = LinearOperator((terms, terms), multiply, dtype=float)
    solution, failed = cg(system, (units * right_side).numpy(), rtol=_CG_TOLERANCE, maxiter=_MAX_CG_STEPS)
    if failed:
        raise ConvergenceError("The data do not decide the weights. Give more points, or drop terms that say the same.")
    return units * torch.from_numpy(solution)
