"""Closed forms for k = v g, with g ~ N(0, C) in n dimensions and p(v) = v exp(-v²/2).

Below, λ² = k' C⁻¹ k, and K is the modified Bessel function of the second kind.
"""

import math

import torch
from torch import Tensor

from divnorm.spatial.bessel import scaled_log_k
from divnorm.spatial.sampling import from_grid

SMALLEST_ENERGY = 1e-24
"""A floor under λ², so that k = 0, where the density diverges, gives finite answers."""
_LEAST_EIGENVALUE = 1e-11  # of a correlation matrix


class Evidence:
    """What some coefficients [n, size] say about their mixer."""

    def __init__(self, coefficients: Tensor, covariance: Tensor) -> None:
        self.coefficients, self.size = coefficients, len(covariance)
        root = torch.linalg.cholesky(covariance.double())
        whitening = torch.linalg.solve_triangular(root, torch.eye(self.size).to(root), upper=False)
        self.length = torch.linalg.vector_norm(coefficients @ whitening.T, dim=-1).clamp_min(SMALLEST_ENERGY**0.5)
        self.order = self.size / 2 - 1
        self._log_k, self._ratio = scaled_log_k(self.order, self.length)
        self._log_normalizer = self.size / 2 * math.log(2 * math.pi) + root.diagonal().log().sum()

    def log_prob(self) -> Tensor:
        """p(k) = (2π)^(-n/2) |C|^(-1/2) λ^(1-n/2) K_{n/2-1}(λ)"""
        return self._log_k - self.length - self.order * self.length.log() - self._log_normalizer

    def gain(self) -> Tensor:
        """E[1/v | k] = λ^(-1/2) K_{(n-1)/2}(λ) / K_{n/2-1}(λ)"""
        return (scaled_log_k(self.order + 0.5, self.length)[0] - self._log_k).exp() / self.length.sqrt()

    def updated_covariance(self, weights: Tensor) -> Tensor:
        """One step of EM on weighted samples.

        It also fits the mixer's scale and moves that into the covariance (parameter-expanded EM, Liu, Rubin &
        Wu 1998), which has the same fixed point and reaches it far sooner.
        """
        shares = weights / weights.sum()
        inverse_square = self._ratio / self.length  # E[v⁻² | k]
        square = self.length * self._ratio - 2 * self.order  # E[v² | k]
        moments = (self.coefficients.T * (shares * inverse_square)) @ self.coefficients
        return _invertible((moments + moments.T) / 2 * (shares @ square / 2))

    def draw_mixers(self, count: int, generator: torch.Generator) -> Tensor:
        """[n, count] draws of v from its posterior."""
        if count < 1:
            raise ValueError(f"A posterior needs at least one draw, not {count}.")
        energy, power = self.length[:, None] ** 2, self.size - 2
        hypotenuse = (power**2 + 4 * energy).sqrt()
        mode = 0.5 * (2 * energy / (power + hypotenuse) if power > 0 else (hypotenuse - power) / 2).log()
        # Steps widen away from the mode, since with few dimensions a tail can be very long.
        width = (2 * hypotenuse).rsqrt().clamp_max(1)
        grid = mode + width * torch.linspace(-4.5, 4.5, 513, dtype=torch.float64).to(mode).sinh()
        log_density = -power * grid - (energy * (-2 * grid).exp() + (2 * grid).exp()) / 2
        return from_grid(grid, log_density, count, generator).exp()


def _invertible(covariance: Tensor) -> Tensor:
    """Bound a covariance's condition. Rows that lie exactly in a subspace would let EM flatten it without limit."""
    scales = covariance.diagonal().sqrt()
    smallest = torch.linalg.eigvalsh(covariance / scales / scales[:, None])[0]
    return covariance + (_LEAST_EIGENVALUE - smallest).clamp_min(0) * scales.square().diag()


def sample(covariance: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The length of a standard normal pair is Rayleigh distributed."""
    normal = torch.randn(count, len(covariance) + 2, generator=generator, dtype=covariance.dtype).to(covariance)
    return normal[:, :2].norm(dim=1, keepdim=True) * normal[:, 2:] @ torch.linalg.cholesky(covariance).T
