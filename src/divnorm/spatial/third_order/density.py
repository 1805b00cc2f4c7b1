"""The third-order model's density: eq. 1 of Fei & Pitkow, completed so that it can be normalized.

    p(v, w) = exp(-Σ_j v_j² - Σ_i α_i w_i (v_c - v_i)²) Π_i p0(w_i) / Z
    π_i = w_i / (1 + Σ w)      g | w ~ N(0, P(w)⁻¹)      P(w) = (1 - Σ π) P_0 + Σ_i π_i P_i      k_j = v_j g_j

P_0 is block diagonal. P_i is P_0 with one dense block for the centre and surround group i. The latent variables
are log v, the centre's first, and for each gate a z that is standard normal under p0.
Tensors have the groups on their first axis, so that every operation runs along contiguous samples.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.rayleigh import SMALLEST_ENERGY
from divnorm.spatial.third_order.prior import Prior


class GivenGates(NamedTuple):
    """log p(k, log v, z) as a function of the mixers alone."""

    constant: Tensor
    energy: Tensor
    """For each group, k' P(w) k over its own block."""
    cross: Tensor
    """For each surround group, the same between it and the centre."""
    stiffness: Tensor
    """α w"""
    confinement: Tensor
    """The coefficient of each v²."""
    power: Tensor
    """Each group's size, less one for the change from v to log v."""

    def log_joint(self, log_v: Tensor) -> Tensor:
        v = log_v.exp()
        squared = v.square()
        own = 0.5 * self.energy / squared + self.power * log_v + self.confinement * squared
        shared = self.cross / (v[0] * v[1:]) + self.stiffness * (v[0] - v[1:]).square()
        return self.constant - own.sum(0) - shared.sum(0)


class Terms(NamedTuple):
    """All that the density needs of the parameters, once the quadratic forms are known.

    The tables hold each P_i - P_0, in a basis where P_0 is the identity and the surround block of P_i is diagonal.
    """

    sizes: tuple[int, ...]
    prior: Prior
    centres: Tensor
    """[centre², gates]"""
    diagonals: Tensor
    """[gates, widest group, 1]"""
    outer_products: Tensor
    """[centre², gates × widest group]: of each column between the centre and a surround group."""
    log_scale: Tensor
    """What depends on neither coefficients nor latent variables."""

    def given_gates(self, forms: Tensor, z: Tensor) -> GivenGates:
        """`forms` and `z` broadcast after their first axes. The work is done in the precision of `z`."""
        centre, surround, centre_joint, surround_joint, cross = forms.to(z.dtype).split([1, *[len(z)] * 4])
        w = self.prior.gates(z)
        rest = 1 / (1 + w.sum(0, keepdim=True))
        shares = w * rest
        stiffness, confinement = self.prior.mixer_terms(w)
        energy = [rest * centre + (shares * centre_joint).sum(0), torch.lerp(surround, surround_joint, shares)]
        constant = 0.5 * (self._log_determinant(shares) - z.square().sum(0)) + self.log_scale.to(z.dtype)
        power = z.new_tensor(self.sizes).view(-1, *[1] * (z.dim() - 1)) - 1
        return GivenGates(constant, torch.cat(energy), shares * cross, stiffness, confinement, power)

    def _log_determinant(self, shares: Tensor) -> Tensor:
        """log |P(w)| / |P_0|: that of the diagonal surround blocks, and of their Schur complement."""
        centres, diagonals, outer_products = (table.to(shares.dtype) for table in self[2:5])
        flat, size = shares.reshape(len(shares), 1, -1), self.sizes[0]
        surround = torch.addcmul(flat.new_ones(()), flat, diagonals)
        complement = torch.addmm(torch.eye(size).to(flat).view(-1, 1), centres, flat[:, 0])
        complement = complement.addmm(outer_products, (-flat.square() / surround).flatten(0, 1))
        # Gaussian elimination of all samples at once. A batched LAPACK call is far slower at this size.
        matrix, pivots = complement.view(size, size, -1), []
        for _ in range(size):
            pivots.append(matrix[0, 0])
            matrix = torch.addcmul(matrix[1:, 1:], matrix[0, 1:, None], matrix[:1, 1:] / pivots[-1], value=-1)
        # Logarithms are slow, and a product of four cannot overflow.
        first, second, third, fourth = surround.chunk(4, 1)
        return ((first * second * third * fourth).log().sum((0, 1)) + torch.stack(pivots).log().sum(0)).view(
            shares.shape[1:]
        )


class Density:
    """Built from the blocks of P_0, the dense blocks of each P_i, and the prior, all in float64."""

    def __init__(self, own: Sequence[Tensor], joint: Sequence[Tensor], prior: Prior) -> None:
        self.own, self.joint, self.prior = own, joint, prior
        self.sizes, self.gates = [len(block) for block in own], len(joint)

    def forms(self, groups: Sequence[Tensor]) -> Tensor:
        """All that the density needs of the coefficients: 1 + 4 quadratic forms for each gate, as [forms, ...]."""
        centre, size = groups[0], self.sizes[0]
        pairs = list(zip(self.joint, groups[1:], strict=True))

        def form(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
            return (left @ matrix.to(left.dtype) * right).sum(-1)

        squares = [
            *(form(k, block, k) for block, k in zip(self.own, groups, strict=True)),
            *(form(centre, block[:size, :size], centre) for block, _ in pairs),
            *(form(k, block[size:, size:], k) for block, k in pairs),
        ]
        products = [form(centre, block[:size, size:], k) for block, k in pairs]
        return torch.cat([torch.stack(squares).clamp_min(SMALLEST_ENERGY), torch.stack(products)])

    def log_joint(self, forms: Tensor, log_v: Tensor, z: Tensor) -> Tensor:
        return self.terms.given_gates(forms, z).log_joint(log_v)

    def precision(self, w: Tensor) -> Tensor:
        """P(w) in full, as [n, size, size], for gates [gates, n]."""
        base, centre = torch.block_diag(*self.own), torch.arange(self.sizes[0])
        changes = base.new_zeros(self.gates, *base.shape)
        groups = torch.arange(len(base)).split(self.sizes)[1:]
        for change, block, group in zip(changes, self.joint, groups, strict=True):
            both = torch.cat([centre, group])
            change[both[:, None], both] = block - base[both[:, None], both]
        return base + torch.einsum("in,ijk->njk", w / (1 + w.sum(0)), changes)

    @cached_property
    def terms(self) -> Terms:
        size, widest = self.sizes[0], 4 * math.ceil(max(self.sizes[1:]) / 4)
        whitening = [torch.linalg.inv(torch.linalg.cholesky(block)) for block in self.own]
        centres, diagonals, columns = [], [], []
        for block, surround in zip(self.joint, whitening[1:], strict=True):
            basis = torch.block_diag(whitening[0], surround)
            change = basis @ block @ basis.T - torch.eye(len(block)).to(block)
            values, vectors = torch.linalg.eigh(change[size:, size:])
            padding = (0, widest - len(values))
            centres.append(change[:size, :size].flatten())
            diagonals.append(functional.pad(values, padding))
            columns.append(functional.pad(change[:size, size:] @ vectors, padding))
        between = torch.cat(columns, 1)
        gaussians = (sum(self.sizes) + self.gates) / 2 * math.log(2 * math.pi)
        log_scale = sum(torch.logdet(block) / 2 for block in self.own) - gaussians - self.prior.log_normalizer()
        tables = torch.stack(centres, 1), torch.stack(diagonals)[..., None], (between[:, None] * between).flatten(0, 1)
        return Terms(tuple(self.sizes), self.prior, *tables, log_scale)


def features(forms: Tensor, sizes: list[int]) -> Tensor:
    """The quadratic forms on scales that suit a network. The first are half of each mixer's estimate of log v."""
    gates = len(sizes) - 1
    own, centre, surround, cross = forms.split([gates + 1, gates, gates, gates])
    alone = 0.5 * (own / own.new_tensor(sizes)[:, None]).log()
    return torch.cat(
        [alone / 2, (centre / own[0]).log(), (surround / own[1:]).log(), cross / (centre * surround).sqrt()]
    )
