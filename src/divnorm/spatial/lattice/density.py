"""The lattice's density, and the layer of attention above it.

For each site and orientation i, and each gate e between i and its neighbour j of the same orientation:

    k_i = v_i g_i + noise        g_i ~ N(0, C)        u_i = log v_i
    p(u, w | a) ∝ Π_i exp(p u_i - c v_i²)  Π_e Gamma(w_e; shape, rate) exp(-(w_e + shift_e) (u_i - u_j)² / 2)
    shift_e = shape / rate × (floor + (a_i + a_j) / 2)

The products w u u and a u u are the third-order terms. Given the mixers, a gate is Gamma distributed again, and g
is Gaussian, so both are integrated out exactly. Tensors have their features on the first axis.

Attention a is set by a cue, or is inferred. An inferred a lies from 0 to 1, and has the further energy β a (θ - r m).
The relevance r is observed, and so is the match m between the site's contrast energy and the relevant orientations.
The third-order term r a m rewards attention to what is both relevant and there.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice.sites import Half

_ATTENTION_BETA = 200.0  # This β is enough to outweigh the gates, which resist being held open across an edge.
_MATCH_THRESHOLD = 0.4  # This θ lies between the match of noise, about 0.3, and that of a relevant grating, about 0.8.
_VISIBLE = 5.0  # Below this many standard deviations of the noise, a site has no orientation to speak of.


class LatticeParameters(NamedTuple):
    """The numbers that a fit of the lattice learns."""

    covariance: Tensor
    """The covariance C of a site's Gaussian variables, as `[orientations, 8, 8]`."""
    gates: Tensor
    """The shape, rate and floor of each type of gate, as `[3, gate types]`."""
    mixers: Tensor
    """The prior's p and c, for cardinal and for oblique filters, as `[2, 2]`."""

    def prior_table(self, half: Half) -> Tensor:
        """Return the prior's parameters for each mixer in one half of the chequerboard, as `[14, 1, 1, mixers]`.

        The rows are the shape, inverse rate and floor of its four gates, and then its own prior's two numbers, as
        `ConditionalPrior` reads them. A gate that would lead out of the image has a shape of zero, which removes it.
        """
        shape, rate, floor = self.gates[:, half.gate_types]
        rows = [shape.where(half.has_neighbour, 0), 1 / rate, floor, self.mixers[:, half.orientation % 2]]
        return torch.cat(rows).float()[:, None, None]


class ConditionalPrior:
    """The prior of some log mixers u, given those of their four neighbours, with the gates integrated out.

    `attention` is the mean attention at the two ends of each of the four gates, and `table` is from
    `LatticeParameters.prior_table`.
    """

    def __init__(self, neighbours: Tensor, attention: Tensor, table: Tensor) -> None:
        self.neighbours = neighbours
        self.shape, self.inverse_rate, floor, self.power, self.confinement = table.split([4, 4, 4, 1, 1])
        self.shift = floor + attention  # This is in units of shape / rate.

    def strain(self, u: Tensor) -> Tensor:
        """Return how hard each of its four gates is pulled by a log mixer `u` that differs from its neighbour's.

        That is their squared difference over twice the rate of the gate's Gamma prior. A large strain closes the gate.
        """
        return 0.5 * self.inverse_rate * (u - self.neighbours).square()

    def log_density(self, u: Tensor) -> Tensor:
        """Return the log prior density of each log mixer `u` given its four neighbours, up to a constant."""
        strain = self.strain(u)
        ties = (self.shape * ((1 + strain).log() + self.shift * strain)).sum(0, keepdim=True)
        return self.power * u - self.confinement * (2 * u).exp() - ties

    def openness(self, u: Tensor) -> Tensor:
        """Return how far the gates from each log mixer `u` to its four neighbours are open, from 0 to about 1 or more.

        That is the gate's posterior mean plus its shift, which attention raises, over its mean between two equal
        mixers.
        """
        return 1 / (1 + self.strain(u)) + self.shift

    def draw_attention(self, cost: Tensor, u: Tensor, uniform: Tensor) -> Tensor:
        """Turn uniform random numbers into draws of the inferred attention a, given the mixers and the cost of a = 1.

        All the energy is linear in a, so its conditional distribution is an exponential, truncated to lie from 0 to 1.
        """
        rate = cost + 0.5 * (self.shape * self.strain(u)).sum(0)
        steepness = rate.abs().clamp_min(1e-4)
        distance = -(uniform * (-steepness).expm1()).log1p() / steepness
        return torch.where(rate > 0, distance, 1 - distance)


class WhitenedBasis(NamedTuple):
    """For each orientation, the basis in which a site's noise is white and its signal's covariance is diagonal."""

    whitening: Tensor
    variances: Tensor
    """The diagonal of C in these coordinates, as `[orientations, 8]`."""

    @staticmethod
    def from_covariances(covariance: Tensor, noise: Tensor) -> "WhitenedBasis":
        """Return the basis that diagonalizes the covariance of g and whitens that of the noise."""
        root = torch.linalg.inv(torch.linalg.cholesky(noise))
        variances, vectors = torch.linalg.eigh(root @ covariance @ root.mT)
        return WhitenedBasis(vectors.mT @ root, variances)

    def whiten(self, k: Tensor) -> Tensor:
        """Transform coefficients `[..., 8, orientations, rows, columns]` into this basis."""
        return torch.einsum("oij,...jorc->...iorc", self.whitening.float(), k)

    def unwhiten(self, y: Tensor) -> Tensor:
        """Transform `[..., 8, orientations, rows, columns]` from this basis back into that of the filters."""
        return torch.einsum("oij,...jorc->...iorc", torch.linalg.inv(self.whitening).float(), y)


class SiteLikelihood(NamedTuple):
    """The likelihood of each site's log mixer u, given the site's 8 coefficients in the `WhitenedBasis`.

    It needs only their `squares`, and the `variances` of the Gaussian variables in that basis.
    """

    squares: Tensor
    variances: Tensor

    def log_likelihood(self, u: Tensor) -> Tensor:
        """Return the log density of each site's whitened coefficients given its log mixer `u`, up to a constant."""
        total = 1 + self.variances * (2 * u).exp()
        first, second = total.chunk(2)  # Logarithms are slow, so each is taken of a product of two.
        return -0.5 * ((self.squares / total).sum(0, keepdim=True) + (first * second).log().sum(0, keepdim=True))

    def gains(self, u: Tensor) -> Tensor:
        """Return the factor that turns each whitened coefficient y into E[g | y, u], given the site's log mixer `u`."""
        v = u.exp()
        return self.variances * v / (1 + self.variances * v.square())


def attention_cost(k: Tensor, noise: float, relevance: Tensor) -> Tensor:
    """Return the energy that full attention costs at each site and orientation, which is negative where it pays.

    It is β (θ - r m), for constants β and θ, the task's `relevance` r, and the match m between the site's contrast
    energy and the relevant orientations. The coefficients `k` are `[images, 8, orientations, rows, columns]`.
    """
    energy = k.square().mean(1)
    fractions = energy / (energy.sum(1, keepdim=True) + (_VISIBLE * noise) ** 2)
    match = (functional.normalize(relevance, dim=0) * fractions).sum(1, keepdim=True)
    return _ATTENTION_BETA * (_MATCH_THRESHOLD - relevance * match)
