"""Stochastic gradient ascent on the third-order model's parameters."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from divnorm.errors import ConvergenceError
from divnorm.spatial.mgsm import MGSM
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.third_order.density import Density
from divnorm.spatial.third_order.objectives import Elbo, Likelihood
from divnorm.spatial.third_order.prior import Family, Prior
from divnorm.spatial.third_order.symmetry import Symmetry

OBJECTIVES = {"likelihood": Likelihood, "elbo": Elbo}
_ROWS_TO_START = 20_000


class Parameters(nn.Module):
    """Each precision block is (A R)' (A R), where R comes from an MGSM and A starts as the identity."""

    def __init__(self, start: MGSM, prior: Prior, family: Family, symmetry: Symmetry | None) -> None:
        super().__init__()
        # A Rayleigh mixer has four times the mean square of this model's.
        self.roots = [torch.linalg.inv(torch.linalg.cholesky(4 * block)) for block in (*start.own, *start.joint)]
        self.factors = nn.ParameterList(torch.eye(len(root)).to(root) for root in self.roots)
        self.log_scales = nn.Parameter(self.roots[0].new_zeros(len(self.roots)))
        # Coupling is learned as the stiffness α w of a gate that is on, which the data pin down far better.
        self.log_stiffness = nn.Parameter(prior.coupling.log() + prior.gate[0])
        self.gate = nn.Parameter(prior.gate.clone())
        self.is_learned = torch.tensor(family.learned, device=prior.gate.device)
        self.groups, self.preserve_variance, self.symmetry = len(start.groups), prior.preserve_variance, symmetry

    def density(self) -> Density:
        roots = [
            scale.exp() * a @ root for scale, a, root in zip(self.log_scales, self.factors, self.roots, strict=True)
        ]
        blocks = [root.T @ root for root in roots]
        gate = self.gate.where(self.is_learned, self.gate.detach())
        prior = Prior((self.log_stiffness - gate[0]).exp(), gate, self.preserve_variance)
        density = Density(blocks[: self.groups], blocks[self.groups :], prior)
        return self.symmetry.tied(density) if self.symmetry else density


def fit_density(
    groups: list[Tensor],
    prior: Prior,
    family: Family,
    symmetry: Symmetry | None,
    objective: str,
    steps: int,
    batch_size: int,
    seed: int,
    progress: Callable[[float], None] | None,
) -> Density:
    """Start from a rough MGSM, and from `prior`, which stays in its `family`."""
    generator, rows = generator_for(seed), len(groups[0])
    sample = torch.cat(groups, 1)[torch.randperm(rows, generator=generator)[:_ROWS_TO_START]]
    start = MGSM([group.shape[1] for group in groups]).to(sample.device).fit(sample, tolerance=0.05)
    parameters = Parameters(start, prior, family, symmetry)
    climbed = OBJECTIVES[objective](parameters.density(), rows, generator)

    if objective == "elbo":  # the paper's rate
        rates = [{"params": [*parameters.parameters(), *climbed.parameters()], "lr": 1e-3}]
    else:
        numbers = [*parameters.parameters(recurse=False)]
        rates = [{"params": parameters.factors, "lr": 0.01}, {"params": numbers, "lr": 0.05}]
    optimizer = torch.optim.Adam(rates, maximize=True, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    batches: list[Tensor] = []
    for step in range(steps):
        batches = batches or [*torch.randperm(rows, generator=generator).tensor_split(math.ceil(rows / batch_size))]
        batch, density = batches.pop().to(sample.device), parameters.density()
        value = climbed(density, density.forms([group[batch] for group in groups]), batch)
        if not value.isfinite():
            raise ConvergenceError(
                f"The fit diverged at step {step}. Try a larger batch_size, or add a little noise to the coefficients."
            )
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            parameters.log_stiffness.clamp_(max=math.log(family.most_coupling) + parameters.gate[0])
        if progress is not None:
            progress((step + 1) / steps)
    return parameters.requires_grad_(False).density()
