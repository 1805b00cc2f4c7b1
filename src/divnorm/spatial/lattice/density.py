"""The lattice's density. For each site and orientation i, and each gate e between i and its neighbour j of the same
orientation:

    k_i = v_i g_i + noise        g_i ~ N(0, C)        u_i = log v_i
    p(u, w | a) ∝ Π_i exp(p u_i - c v_i²)  Π_e Gamma(w_e; shape, rate) exp(-(w_e + shift_e) (u_i - u_j)² / 2)
    shift_e = shape / rate × (floor + (a_i + a_j) / 2)

The products w u u and a u u are the third-order terms. Given the mixers, a gate is Gamma distributed again, and g
is Gaussian, so both are integrated out exactly. Tensors have their features on the first axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.lattice.sites import Half


class Parameters(NamedTuple):
    covariance: Tensor
    """[orientations, 8, 8]"""
    gates: Tensor
    """[shape, rate and floor, kinds]"""
    mixers: Tensor
    """[p and c, cardinal and oblique]"""

    def prior(self, half: Half) -> Tensor:
        """The tables of a `Prior`, [14, mixers]. A gate that does not exist has a shape of zero."""
        shape, rate, floor = self.gates[:, half.kinds]
        return torch.cat([shape * half.present, 1 / rate, floor, self.mixers[:, half.orientation % 2]]).float()


class Prior(NamedTuple):
    """Of some mixers, given their four neighbours."""

    neighbours: Tensor
    shift: Tensor
    """In units of shape / rate."""
    shape: Tensor
    scale: Tensor
    """1 / rate"""
    power: Tensor
    confinement: Tensor

    @staticmethod
    def of(neighbours: Tensor, attention: Tensor, tables: Tensor) -> "Prior":
        """`attention` is (a_i + a_j) / 2."""
        shape, scale, floor, power, confinement = tables.split([4, 4, 4, 1, 1])
        return Prior(neighbours, floor + attention, shape, scale, power, confinement)

    def strain(self, u: Tensor) -> Tensor:
        return 0.5 * self.scale * (u - self.neighbours).square()

    def log_density(self, u: Tensor) -> Tensor:
        strain = self.strain(u)
        ties = (self.shape * ((1 + strain).log() + self.shift * strain)).sum(0, keepdim=True)
        return self.power * u - self.confinement * (2 * u).exp() - ties

    def openness(self, u: Tensor) -> Tensor:
        """E[w + shift | u], over the E[w] between equal mixers."""
        return 1 / (1 + self.strain(u)) + self.shift


class Basis(NamedTuple):
    """For each orientation, coordinates in which the noise is white and C is diagonal."""

    whitening: Tensor
    variances: Tensor
    """[orientations, 8]"""

    @staticmethod
    def of(covariance: Tensor, noise: Tensor) -> "Basis":
        root = torch.linalg.inv(torch.linalg.cholesky(noise))
        variances, vectors = torch.linalg.eigh(root @ covariance @ root.mT)
        return Basis(vectors.mT @ root, variances)

    def inward(self, k: Tensor) -> Tensor:
        """[..., 8, orientations, rows, columns]"""
        return torch.einsum("oij,...jorc->...iorc", self.whitening.float(), k)

    def outward(self, y: Tensor) -> Tensor:
        return torch.einsum("oij,...jorc->...iorc", torch.linalg.inv(self.whitening).float(), y)


class Evidence(NamedTuple):
    """A site's coefficients y in the `Basis`."""

    squares: Tensor
    variances: Tensor

    def log_likelihood(self, u: Tensor) -> Tensor:
        total = 1 + self.variances * (2 * u).exp()
        first, second = total.chunk(2)  # logarithms are slow
        return -0.5 * ((self.squares / total).sum(0, keepdim=True) + (first * second).log().sum(0, keepdim=True))

    def gains(self, u: Tensor) -> Tensor:
        """E[g | y, u] / y"""
        v = u.exp()
        return self.variances * v / (1 + self.variances * v.square())
