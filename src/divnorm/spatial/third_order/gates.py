"""A proposal for the gates: for each stimulus, a mixture of Gaussians in z that adapts to its posterior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.third_order.log_weights import Draws, run

COMPONENTS = 8
"""Of equal weight. The first stays wider than the prior, which bounds the importance weights."""
# Its mean and standard deviation. It leans towards gates that are off, so that every pattern of them is tried.
_LEAN, _WIDE = -1.3, 1.6
_CLIPPED = 8  # so many of the largest weights are made equal, so that no few draws decide a fit
_SHRINKAGE = 2.0  # effective draws by which each component leans on the fit to all
_INFLATION = 1.15  # of variances


class GateProposal(NamedTuple):
    means: Tensor
    """[stimuli, components, gates]"""
    roots: Tensor
    """[stimuli, components, gates, gates]: Cholesky factors of the covariances."""

    @staticmethod
    def wide(stimuli: int, gates: int, device: torch.device) -> "GateProposal":
        roots = _WIDE * torch.eye(gates, dtype=torch.float32, device=device).expand(stimuli, COMPONENTS, -1, -1)
        return GateProposal(roots.new_full((stimuli, COMPONENTS, gates), _LEAN), roots)

    def place(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        """z for standard normal draws [gates, stimuli, copies, draws], and its log density.

        The components take turns along the draws.
        """
        turns = torch.eye(COMPONENTS).to(standard).repeat(1, standard.shape[3] // COMPONENTS)[:, None, None]
        result = run(_place, None, (), (*self._as_inputs(), standard, turns))
        return result[1:], result[0]

    def refitted(self, draws: Draws, first: bool = False) -> "GateProposal":
        """A step of EM towards the draws, favouring those with a small v_c, which dominate a response."""
        relative = draws.log_weight.log_softmax(-1)
        weights = relative.flatten(1).softmax(1) + (relative - draws.log_v[0]).flatten(1).softmax(1)
        largest, best = weights.topk(_CLIPPED)
        weights = weights.minimum(largest[:, -1:]) + 1e-12 * largest[:, -1:] + 1e-30
        weights = (weights / weights.sum(1, keepdim=True))[:, None]
        z, proposal = draws.z.flatten(2).transpose(0, 1), self
        powers = torch.cat([z, (z[:, None] * z[:, :, None]).flatten(1, 2)], 1).mT
        mean, covariance = _moments(weights @ powers, z.shape[1])
        if first:  # the components are all alike, so set them apart on the best draws
            seeds = z.gather(2, best[:, None, :COMPONENTS].expand(-1, z.shape[1], -1))
            proposal = GateProposal(seeds.mT, torch.linalg.cholesky(covariance).expand_as(self.roots))

        shares = run(_responsibilities, None, (), (*proposal._as_inputs(), draws.z))
        own = weights * shares.flatten(2).transpose(0, 1)
        mass = own.sum(2, keepdim=True)
        own_mean, own_covariance = _moments(own @ powers / mass, z.shape[1])
        trust = mass / (mass + _SHRINKAGE * weights.square().sum(2, keepdim=True))
        means = torch.lerp(mean, own_mean, trust.sqrt())
        roots = torch.linalg.cholesky(_INFLATION * torch.lerp(covariance, own_covariance, trust[..., None]))
        return GateProposal(torch.cat([self.means[:, :1], means], 1), torch.cat([self.roots[:, :1], roots], 1))

    def _as_inputs(self) -> list[Tensor]:
        """Means, roots, their inverses and each component's log scale, as [features, stimuli, 1, 1]."""
        gates = self.means.shape[2]
        inverses = torch.linalg.solve_triangular(self.roots, torch.eye(gates).to(self.roots), upper=False)
        scales = inverses.diagonal(0, 2, 3).log().sum(2) - gates / 2 * math.log(2 * math.pi) - math.log(COMPONENTS)
        return [x.flatten(1).T[..., None, None] for x in (self.means, self.roots, inverses, scales)]


def _moments(powers: Tensor, gates: int) -> tuple[Tensor, Tensor]:
    """A mean and a covariance, from the means of z and of its outer product."""
    mean, second = powers[..., :gates], powers[..., gates:].unflatten(-1, (gates, gates))
    return mean, second - mean[..., None] * mean[..., None, :] + 1e-3 * torch.eye(gates).to(mean)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each component's matrix, given flat, times [components or 1, gates, ...]."""
    return (matrices.unflatten(0, (COMPONENTS, vectors.shape[1], -1)) * vectors[:, None]).sum(2)


def _log_components(means: Tensor, inverses: Tensor, scales: Tensor, z: Tensor) -> Tensor:
    return scales - 0.5 * _times(inverses, z - means.unflatten(0, (COMPONENTS, -1))).square().sum(1)


def _place(
    _: None, means: Tensor, roots: Tensor, inverses: Tensor, scales: Tensor, standard: Tensor, turns: Tensor
) -> Tensor:
    z = (turns[:, None] * (means.unflatten(0, (COMPONENTS, -1)) + _times(roots, standard[None]))).sum(0)
    logs = _log_components(means, inverses, scales, z)
    return torch.cat([logs.amax(0, keepdim=True) + (logs - logs.amax(0)).exp().sum(0).log(), z])


def _responsibilities(_: None, means: Tensor, roots: Tensor, inverses: Tensor, scales: Tensor, z: Tensor) -> Tensor:
    """Those of the components that adapt. None is quite zero, so each has moments."""
    logs = _log_components(means, inverses, scales, z)[1:]
    shares = (logs - logs.amax(0)).exp() + 1e-6
    return shares / shares.sum(0)
