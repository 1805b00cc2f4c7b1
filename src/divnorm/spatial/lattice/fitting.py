"""Stochastic EM, with no need of the normalizer.

Each image keeps a chain over its mixers. Given a draw, C has a closed-form update. The prior learns to tell each
drawn mixer from a jittered copy, given its neighbours, which is conditional noise-contrastive estimation.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice.density import Basis, Parameters, Prior
from divnorm.spatial.lattice.sampler import Chains, starting_points
from divnorm.spatial.lattice.sites import joined

_SITES_AT_A_TIME = 10_000
_SWEEPS = 4  # on each visit to an image
_JITTER = 0.5  # of u
_LEARNING_RATE = 0.05
# Eight coefficients tell u only to within 0.25. Stiffer gates make finer distinctions, and slow the sampler.
_LEAST_RATE = 0.02


def fit_parameters(
    k: Tensor,
    noise: Tensor,
    start: Parameters,
    steps: int,
    generator: torch.Generator,
    progress: Callable[[float], None] | None,
) -> Parameters:
    """For coefficients [images, 8, orientations, rows, columns]. Only sites with all their neighbours count."""
    covariance, logs = start.covariance, [x.log().requires_grad_() for x in start[1:]]
    optimizer = torch.optim.Adam(logs, _LEARNING_RATE, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    basis = Basis.of(covariance, noise)
    u, batches = starting_points(basis, basis.inward(k), 1, generator), list[Tensor]()
    for step in range(steps):
        parts = min(math.ceil(u[:, 0, 0].numel() / _SITES_AT_A_TIME), len(k))
        batches = batches or [*torch.randperm(len(k), generator=generator).tensor_split(parts)]
        batch, parameters = batches.pop(), Parameters(covariance, logs[0].exp(), logs[1].exp())
        with torch.no_grad():
            basis = Basis.of(covariance, noise)
            y = basis.inward(k[batch])
            chains = Chains(parameters, basis, y.square(), u[batch], generator)
            for _ in range(_SWEEPS):
                chains.sweep()
            u[batch] = joined(chains.u, *chains.shape)
            share = 4 * schedule.get_last_lr()[0]
            covariance = covariance.lerp(_covariance(basis, y[..., 1:-1, 1:-1], u[batch][..., 1:-1, 1:-1]), share)
        optimizer.zero_grad()
        _contrast(parameters, chains, step % 2).backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            logs[0][1].clamp_(min=math.log(_LEAST_RATE))
        if progress is not None:
            progress((step + 1) / steps)
    return Parameters(covariance, *(x.detach().exp() for x in logs))


def _covariance(basis: Basis, y: Tensor, u: Tensor) -> Tensor:
    """E[g g'], scaled to a mean variance of 1, since the mixers could take any other scale."""
    variances = basis.variances.T[..., None, None].float()
    left = variances / (1 + variances * (2 * u).exp())
    g = (left * u.exp() * y).transpose(0, 2).flatten(2).double()
    moments = g @ g.mT / g.shape[2] + torch.diag_embed(left.mean((0, 3, 4)).T)
    colouring = torch.linalg.inv(basis.whitening)
    covariance = colouring @ moments @ colouring.mT
    return covariance / covariance.diagonal(0, 1, 2).mean(1)[:, None, None]


def _contrast(parameters: Parameters, chains: Chains, colour: int) -> Tensor:
    half, u = chains.halves[colour], chains.u[colour][None]
    prior = Prior.of(chains.neighbours(colour), u.new_zeros(()), parameters.prior(half)[:, None, None])
    jitter = _JITTER * torch.randn(u.shape, generator=chains.generator, dtype=u.dtype).to(u.device)
    return functional.logsigmoid(prior.log_density(u) - prior.log_density(u + jitter))[..., half.present.all(0)].mean()
