"""Hamiltonian Monte Carlo for many chains of many targets at once. Points are [variables, targets, chains]."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.graph.paths import Target
from divnorm.spatial.mcmc import DIVERGENT_ENERGY, StepTuner

_MOST_LEAPS = 24
_CAUTION = 0.6  # of the tuned step: tails that fall faster than a Gaussian's need a shorter one than the bulk


class Moved(NamedTuple):
    x: Tensor
    change: Tensor
    """In the log probability along each path, whether or not its end was accepted."""
    log_density: Tensor
    """At `x`, without tempering."""


def run_chains(target: Target, x: Tensor, draws: int, warmup: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the draws, [draws, *x.shape], and each chain's count of divergent paths among them."""
    x, step = _warm_up(target, x, warmup, generator)
    kept, divergences = [], torch.zeros_like(x[0], dtype=torch.int64)
    for _ in range(draws):
        x, change, _ = move(target, x, step, generator)
        kept.append(x)
        divergences += change < -DIVERGENT_ENERGY
    return torch.stack(kept), divergences


def run_tempered(
    target: Target, x: Tensor, powers: Tensor, draws: int, warmup: int, thinning: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """As `run_chains`, but each chain is a ladder of the density's `powers` [targets, rungs], which fall from 1.

    Low powers cross between modes, and neighbouring rungs swap their points, the odd and even pairs in turn.
    Every rung of a ladder starts at the same point, so ladders agree only once they have forgotten it.
    """
    rungs, flat = powers.shape[1], powers.reshape(-1, 1)
    ladders = target._replace(given=target.given.repeat_interleave(rungs, 1))
    x, step = _warm_up(ladders, x.repeat_interleave(rungs, 1), warmup, generator, flat)
    kept, divergences = [], torch.zeros_like(x[0, ::rungs], dtype=torch.int64)
    for number in range(-warmup * thinning, draws * thinning):
        x, change, log_density = move(ladders, x, step, generator, flat)
        points, logs = x.unflatten(1, (-1, rungs)), log_density.unflatten(0, (-1, rungs))
        cold, hot = slice(number % 2, rungs - 1, 2), slice(number % 2 + 1, rungs, 2)
        odds = (powers[:, cold] - powers[:, hot])[..., None] * (logs[:, hot] - logs[:, cold])
        stays = torch.empty_like(odds).uniform_(generator=generator).log() >= odds
        pairs = points[:, :, cold], points[:, :, hot]
        points[:, :, cold], points[:, :, hot] = torch.where(stays, *pairs), torch.where(~stays, *pairs)
        if number >= 0 and number % thinning == 0:
            kept.append(points[:, :, 0].clone())
            divergences += change[::rungs] < -DIVERGENT_ENERGY
    return torch.stack(kept), divergences


def move(
    target: Target,
    start: Tensor,
    step: Tensor,
    generator: torch.Generator,
    power: Tensor | float = 1.0,
    most_leaps: int = _MOST_LEAPS,
) -> Moved:
    """Make one move under the density to a `power`. Paths bounce off the bounds."""
    momentum = torch.randn(start.shape, generator=generator, dtype=torch.float32, device="cpu").double()
    jitter, chance = torch.rand(2, *start.shape[1:], generator=generator, dtype=start.dtype, device="cpu")
    leaps = int(torch.randint(1, most_leaps + 1, (), generator=generator, device="cpu"))
    # A lower power gives the same paths as more momentum does.
    paths = target.follow(start, momentum * power**-0.5, step * ((0.5 + jitter) * power**0.5), leaps)
    change = (power * paths.change).nan_to_num_(-math.inf)
    accepted = chance.log() < change
    return Moved(paths.end.where(accepted, start), change, paths.last.where(accepted, paths.first))


def _warm_up(
    target: Target, x: Tensor, warmup: int, generator: torch.Generator, power: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the points after the warm-up, and the step to sample with."""
    tuning = StepTuner(x, warmup)
    for _ in range(warmup):
        x, change, _ = move(target, x, tuning.step, generator, power)
        tuning.update(x, change.clamp_max(0).exp())
    return x, _CAUTION * tuning.step
