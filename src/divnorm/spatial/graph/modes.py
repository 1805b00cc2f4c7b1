"""Finds a graph's modes, and samples all of them. Points are [variables, targets, chains].

Chains that start near one mode agree with each other, however little of the mass it has. So scouts first fall into
modes from all over the region that can hold one, and the chains start at the scouts that lie furthest apart. If
they then disagree, parallel tempering weighs the modes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.errors import ConvergenceError
from divnorm.spatial.graph import hmc
from divnorm.spatial.graph.paths import Target
from divnorm.spatial.graph.terms import Products
from divnorm.spatial.mcmc import chain_diagnostics

MIXED = 1.05
"""The R-hat below which chains are taken to agree."""
_APART, _HOPELESS = 1.1, 1.5  # R-hats after tempering: an error, and no use in trying for longer
_ENOUGH_DRAWS = 100  # with fewer, R-hat can be that high by chance
_FEWEST_CHAINS = 8
_FEWEST_SCOUTS, _MOST_SCOUTS, _SCOUT_WORK = 64, 1024, 1 << 15  # a small graph can afford more
_SCOUT_MOVES, _SCOUT_LEAPS = 40, 4
_FURTHEST = 1e8  # of the base measure's scale
_MOST_RUNGS, _THINNINGS = 48, (3, 12)


class Drawn(NamedTuple):
    points: Tensor
    """[draws, variables, targets, chains]"""
    r_hat: Tensor
    """[targets, variables]"""
    effective_draws: Tensor
    divergences: Tensor
    """[targets]"""


def sample(target: Target, free: int, draws: int, warmup: int, generator: torch.Generator, has_one_mode: bool) -> Drawn:
    """Sample the `free` variables, in as many chains as the target's given values have."""
    chains = target.given.shape[2]
    if has_one_mode:
        width = target.base.high - target.base.low
        reach = width if target.base.power is None and math.isfinite(width) else target.base.scale
        start = _scattered(target, target.weights.new_tensor(reach), free, generator)
        return _diagnosed(*hmc.run_chains(target, start, draws, warmup, generator))

    affordable = min(_SCOUT_WORK // (target.given.shape[1] * (free + len(target.terms))), _MOST_SCOUTS)
    scouts, depth = _scout(_with_chains(target, max(affordable, _FEWEST_SCOUTS, chains)), free, generator)
    target = _with_chains(target, max(chains, _FEWEST_CHAINS))
    start = _furthest_apart(scouts, target.given.shape[2])
    points, divergences = hmc.run_chains(target, start, draws, warmup, generator)
    drawn = _diagnosed(points, divergences)
    for attempt, thinning in enumerate(_THINNINGS):
        worst = drawn.r_hat.amax(1)
        if not len(apart := (worst >= MIXED).nonzero()[:, 0]) or (attempt and worst.max() > _HOPELESS):
            break
        some, powers = target._replace(given=target.given[:, apart]), _powers(depth[apart], free)
        tempered = hmc.run_tempered(some, start[:, apart], powers, draws, warmup, thinning, generator)
        points[:, :, apart], divergences[apart] = tempered
        drawn = _diagnosed(points, divergences)
    if (highest := float(drawn.r_hat.max())) > (_APART if draws >= _ENOUGH_DRAWS else math.inf):
        raise ConvergenceError(
            f"The chains stay in different modes or regions, even with tempering (R-hat up to {highest:.2f}), so "
            "their draws would weigh those wrongly. Lower beta, raise draws and warmup, or give more of the variables.",
            tuple((drawn.r_hat.amax(1) > _APART).nonzero()[:, 0].tolist()),
        )
    return drawn if chains >= _FEWEST_CHAINS else _diagnosed(points[..., :chains], divergences[:, :chains])


def _diagnosed(points: Tensor, divergences: Tensor) -> Drawn:
    return Drawn(points, *chain_diagnostics(points.permute(3, 0, 2, 1)), divergences.sum(1))


def _with_chains(target: Target, chains: int) -> Target:
    return target._replace(given=target.given[..., :1].repeat(1, 1, chains))


def _reach(target: Target, free: int) -> float:
    """Return a distance from zero beyond which no variable lies at any mode.

    There, the base measure pulls the largest variable inwards harder than all its terms could push it.
    """
    base = target.base
    bounds = max(abs(base.low), abs(base.high))
    order = int((target.terms < free).sum(1).max()) if len(target.terms) else 0
    if base.power is None or base.power <= order:
        if math.isfinite(bounds):
            return bounds
        # The terms of second order confine it, and the strongest term cannot push it further than the weakest allows.
        weights = target.weights.abs()[target.weights != 0]
        given = float(target.given.abs().max()) if len(target.given) else 0
        return max(base.scale, float(weights.sum() / weights.min()) * max(given, 1))
    sizes = base.scale * torch.logspace(0, math.log10(_FURTHEST), 81, dtype=torch.float64, device="cpu")
    largest = torch.cat([sizes.expand(free, -1), target.given.abs().amax((1, 2))[:, None].expand(-1, len(sizes))])
    first, second, third = target.terms.T
    pulls_inwards = (first == second) & (third == len(largest)) & (target.weights > 0)
    push = Products.at(target.terms.T, largest).slope(target.weights.abs() * ~pulls_inwards)[:free].amax(0)
    possible = push >= base.power / base.scale * (sizes / base.scale) ** (base.power - 1)
    if possible[-1] and not math.isfinite(bounds):
        raise ValueError(
            f"The terms can outweigh the base measure beyond {float(sizes[-1]):g}, too far out to search for modes. "
            "Give the base measure a higher power or bounds, or rescale the variables."
        )
    return min(float(sizes[1] / sizes[0] * (sizes * possible).max().clamp_min(base.scale)), bounds)


def _scattered(target: Target, reach: Tensor, free: int, generator: torch.Generator) -> Tensor:
    """Return uniform points within the bounds, and within `reach` of the point there that is nearest to zero."""
    base = target.base
    middle = min(max(0, base.low), base.high)
    low, high = (middle - reach).clamp_min(base.low), (middle + reach).clamp_max(base.high)
    return low + (high - low) * reach.new_empty(free, *target.given.shape[1:]).uniform_(generator=generator)


def _scout(target: Target, free: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return points that have fallen into modes, and for each target the range of log densities that they met."""
    reach, count = _reach(target, free), target.given.shape[2]
    nearest = math.log10(min(reach, target.base.scale) / 10)
    radii = torch.logspace(nearest, math.log10(reach), count // 2, dtype=torch.float64, device="cpu")
    radii = torch.cat([radii, radii.new_full((count - len(radii),), reach)])
    x = _scattered(target, radii, free, generator)
    # A mode in a corner has little of the volume about it, so a quarter of the scouts start near corners.
    corners, (low, high) = x[..., -count // 4 :], x.aminmax()
    corners.lerp_(torch.where(corners > (low + high) / 2, high, low), 0.9)
    lowest = target.follow(x, x, x, 0).first
    step = (0.1 * radii / (1 + (lowest - lowest.amax(1, keepdim=True)).abs()).sqrt()).expand_as(lowest)
    for _ in range(_SCOUT_MOVES):
        x, change, log_density = hmc.move(target, x, step.expand_as(x), generator, most_leaps=_SCOUT_LEAPS)
        step = (1.5 * step).where(change > -1, 0.4 * step)
    return x, log_density.amax(1) - lowest.quantile(0.25, dim=1)


def _furthest_apart(scouts: Tensor, count: int) -> Tensor:
    """Choose some of the scouts, each as far as can be from those before it."""
    spread = scouts.std(2, keepdim=True)
    scaled = scouts / spread.where(spread > 0, 1)
    distance, chosen = torch.full_like(scouts[0], math.inf), []
    for _ in range(count):
        chosen.append(distance.argmax(1, keepdim=True).expand(len(scouts), -1, -1))
        distance = distance.minimum((scaled - scaled.gather(2, chosen[-1])).square().sum(0))
    return scouts.gather(2, torch.cat(chosen, 2))


def _powers(depth: Tensor, free: int) -> Tensor:
    """Return each target's ladder, [targets, rungs], down to a power that flattens log densities of this range."""
    span = depth.clamp_min(2).log()
    rungs = min(2 + math.ceil(float(span.max()) * math.sqrt(free + 1)), _MOST_RUNGS)
    return (-span[:, None] * torch.linspace(0, 1, rungs, dtype=torch.float64, device="cpu")).exp()
