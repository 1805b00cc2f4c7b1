"""The paper's inference: the No-U-Turn sampler, on the same density as everything else."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.devices import as_tensor
from divnorm.errors import ConvergenceError
from divnorm.spatial.estimation import MOST_DRAWS, Responses
from divnorm.spatial.filters import Filters, in_precision_of
from divnorm.spatial.mcmc import chain_diagnostics, run_nuts
from divnorm.spatial.model import centre_pairs, over_pairs
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.third_order import importance
from divnorm.spatial.third_order.density import Density, GivenGates
from divnorm.spatial.third_order.mixers import Peak

CHAINS, WARMUP = 4, 300


class Chains(NamedTuple):
    """Draws are [latent variables, chains, draws, copies], and diagnostics are for the worst variable."""

    log_v: Tensor
    z: Tensor
    r_hat: float
    effective_draws: float
    diverging: Tensor
    """[chains, draws, copies]"""


def run_chains(
    density: Density, forms: Tensor, draws: int, chains: int, warmup: int, seed: int, max_draws: int = MOST_DRAWS
) -> Chains:
    """`draws` in each chain, for one stimulus whose copies have `forms` [forms, copies]."""
    if min(draws, warmup) < 4 or chains < 1:
        raise ValueError("NUTS needs at least one chain, with at least 4 draws and 4 steps of warm-up.")
    groups = density.gates + 1

    def log_density(x: Tensor) -> Tensor:
        target = density.terms.given_gates(forms[..., None], x[groups:])
        frame = _frame(target)
        return target.log_joint(frame.place(x[:groups])) - frame.log_scale

    starts = starting_points(density, forms, chains, seed, max_draws).permute(1, 2, 0)
    points, diverging = run_nuts(log_density, starts, draws, warmup, generator_for(seed, 1))
    standard, z = points.permute(1, 3, 0, 2).split([groups, density.gates])
    log_v = _frame(density.terms.given_gates(forms[:, None, None], z)).place(standard)
    r_hat, effective = chain_diagnostics(torch.cat([log_v, z]).movedim(0, 2))
    return Chains(log_v, z, float(r_hat.max()), float(effective.min()), diverging.permute(2, 0, 1))


def starting_points(density: Density, forms: Tensor, chains: int, seed: int, max_draws: int = MOST_DRAWS) -> Tensor:
    """[chains, coordinates, copies], from importance sampling.

    NUTS rarely crosses from one pattern of gates to another. From the prior, all chains can settle in a pattern
    that has no mass, and then agree with each other.
    """
    points = []
    for own in forms.T:
        if (pool := importance.resampled(density, own, chains, max_draws, generator_for(seed))) is None:
            raise ConvergenceError("No starting point for NUTS was found. Try another seed, or raise max_draws.")
        log_v, z, _ = pool
        points.append(torch.cat([_frame(density.terms.given_gates(own[:, None], z)).standardize(log_v), z]).T)
    return torch.stack(points, -1)


def responses(
    model: Any,
    filters: Filters,
    cells: int,
    patches: Any,
    *,
    draws: int = 300,
    chains: int = 2,
    warmup: int = WARMUP,
    noise_pairs: int = 4,
    seed: int = 0,
    gates: bool = False,
) -> Responses:
    """Each stimulus is sampled under `noise_pairs` opposite patterns of observation noise."""
    if noise_pairs < 2:
        raise ValueError("noise_pairs must be at least 2, for the error to be estimated.")
    density, noise = model.density(), filters.draw_noise(noise_pairs, generator_for(seed))
    pixels = as_tensor(patches)
    noisy = filters.coefficients(pixels)[:, None] + torch.cat([noise, -noise])
    runs = [run_chains(density, density.forms(model.split(k)), draws, chains, warmup, seed) for k in noisy]
    diagnostics(runs)
    gains, openness = noisy.new_empty(noisy.shape[:2]), noisy.new_empty(*noisy.shape[:2], density.gates)
    for number, run in enumerate(runs):
        w = density.prior.gates(run.z)
        gains[number], openness[number] = (-run.log_v[0]).exp().mean((0, 1)), (w / (1 + w)).mean((1, 2)).T
    pairs = centre_pairs(noisy, gains, cells)
    if gates:
        pairs = torch.cat([pairs, functional.pad(over_pairs(openness)[..., None], (0, 1))], 2)
    value = pairs.mean(1).norm(dim=2)
    error = (pairs.var(1).sum(2) / noise_pairs).sqrt() if runs else value
    spent = torch.full((len(noisy),), 2 * noise_pairs * chains * draws, device=noisy.device)
    return Responses.of(in_precision_of(pixels, value), in_precision_of(pixels, error), spent, cells)


def _frame(target: GivenGates) -> Peak:
    """Smooth coordinates in which the mixers are roughly standard normal whatever the gates.

    In log v itself, a gate that turns on narrows the posterior tenfold, and NUTS diverges in that funnel.
    """
    alone, own = 0.5 * (target.energy / (target.power + 1)).log(), 2 * (target.power + 1)
    tie = 2 * target.stiffness * (alone[0] + alone[1:]).exp()
    slope = tie / (tie + own[1:])
    precision = own[:1] + (slope * own[1:]).sum(0)
    centre = (own[0] * alone[0] + (slope * own[1:] * alone[1:]).sum(0)) / precision
    mode = torch.cat([centre, alone[1:] + slope * (centre - alone[1:])])
    return Peak.at(mode, torch.cat([precision, tie + own[1:]]), slope)


def diagnostics(runs: list[Chains]) -> dict[str, list[float]]:
    """Each stimulus's, with a warning that names those whose chains cannot be relied on."""
    found = {
        "r_hat": [run.r_hat for run in runs],
        "effective_draws": [run.effective_draws for run in runs],
        "divergences": [float(run.diverging.sum()) for run in runs],
    }
    poor = [
        f"{number} (R-hat {run.r_hat:.2f}, {int(run.diverging.sum())} divergences)"
        for number, run in enumerate(runs)
        if not run.r_hat < 1.05 or run.diverging.any()
    ]
    if poor:
        warnings.warn(
            f"NUTS mixed poorly for stimuli {', '.join(poor)}. Raise draws and warmup, or use the default method.",
            stacklevel=3,
        )
    return found
