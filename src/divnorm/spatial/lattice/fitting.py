"""The fit of the lattice by stochastic EM, which has no need of the density's normalizer.

Each image keeps a Markov chain over its mixers. Given a draw of them, C has an update in closed form. The prior learns
to tell each drawn mixer from a jittered copy, given its neighbours, which is conditional noise-contrastive estimation.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice.density import ConditionalPrior, LatticeParameters, WhitenedBasis
from divnorm.spatial.lattice.sampler import GibbsSampler, starting_points
from divnorm.spatial.lattice.sites import merge_halves
from divnorm.spatial.sampling import shuffled_batches

_SITES_PER_BATCH = 10_000
_SWEEPS_PER_VISIT = 4
_JITTER = 0.5  # This is the standard deviation of the noise that is added to u for the contrast.
_LEARNING_RATE = 0.05
# Eight coefficients tell u only to within 0.25. Stiffer gates would make finer distinctions, and slow the sampler.
_LEAST_GATE_RATE = 0.02


def fit_parameters(
    k: Tensor,
    noise: Tensor,
    start: LatticeParameters,
    steps: int,
    generator: torch.Generator,
    progress: Callable[[float], None] | None,
) -> LatticeParameters:
    """Fit the lattice to coefficients `[images, 8, orientations, rows, columns]`, given the covariance of their noise.

    Only the sites that have all four of their neighbours count.
    """
    covariance = start.covariance
    log_gates = start.gates.log().requires_grad_()
    log_mixers = start.mixers.log().requires_grad_()
    optimizer = torch.optim.Adam([log_gates, log_mixers], _LEARNING_RATE, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    basis = WhitenedBasis.from_covariances(covariance, noise)
    u = starting_points(basis, basis.whiten(k), 1, generator)
    batches = shuffled_batches(len(k), min(math.ceil(u[:, 0, 0].numel() / _SITES_PER_BATCH), len(k)), generator)
    for step in range(steps):
        batch = next(batches)
        parameters = LatticeParameters(covariance, log_gates.exp(), log_mixers.exp())
        with torch.no_grad():
            basis = WhitenedBasis.from_covariances(covariance, noise)
            y = basis.whiten(k[batch])
            sampler = GibbsSampler(parameters, basis, y.square(), u[batch], generator)
            for _ in range(_SWEEPS_PER_VISIT):
                sampler.sweep()
            u[batch] = merge_halves(sampler.u, *sampler.shape)
            estimate = _expected_covariance(basis, y[..., 1:-1, 1:-1], u[batch][..., 1:-1, 1:-1])
            covariance = covariance.lerp(estimate, 4 * schedule.get_last_lr()[0])
        optimizer.zero_grad()
        _contrastive_objective(parameters, sampler, colour=step % 2).backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            log_gates[1].clamp_(min=math.log(_LEAST_GATE_RATE))
        if progress is not None:
            progress((step + 1) / steps)
    return LatticeParameters(covariance, log_gates.detach().exp(), log_mixers.detach().exp())


def _expected_covariance(basis: WhitenedBasis, y: Tensor, u: Tensor) -> Tensor:
    """Return the M step's covariance of the Gaussian variables, E[g g'], as `[orientations, 8, 8]`.

    It is given the whitened coefficients `y` and a draw `u` of the log mixers. It is scaled to a mean variance of 1,
    since the mixers could take any other scale.
    """
    variances = basis.variances.T[..., None, None].float()
    posterior_variances = variances / (1 + variances * (2 * u).exp())
    g = (posterior_variances * u.exp() * y).transpose(0, 2).flatten(2).double()
    moments = g @ g.mT / g.shape[2] + torch.diag_embed(posterior_variances.mean((0, 3, 4)).T)
    colouring = torch.linalg.inv(basis.whitening)
    covariance = colouring @ moments @ colouring.mT
    return covariance / covariance.diagonal(0, 1, 2).mean(1)[:, None, None]


def _contrastive_objective(parameters: LatticeParameters, sampler: GibbsSampler, colour: int) -> Tensor:
    """Return the objective by which the lattice's prior is fitted, which needs no normalizer.

    It is the mean log probability with which the prior tells the sampler's mixers from copies with added noise, over
    the sites of one `colour` of the chequerboard.
    """
    half = sampler.halves[colour]
    u = sampler.u[colour][None]
    prior = ConditionalPrior(sampler.neighbours(colour), u.new_zeros(()), parameters.prior_table(half))
    jitter = _JITTER * torch.randn(u.shape, generator=sampler.generator, dtype=u.dtype).to(u.device)
    log_odds = prior.log_density(u) - prior.log_density(u + jitter)
    return functional.logsigmoid(log_odds)[..., half.has_neighbour.all(0)].mean()
