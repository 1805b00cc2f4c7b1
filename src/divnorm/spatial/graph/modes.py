"""The search for a graph's modes, and the sampling of all of them. Points are `[free variables, targets, chains]`.

Chains that start near one mode agree with each other, however little of the mass it has. So short chains, called
scouts, first fall into modes from all over the region that can hold one. The real chains start at the scouts that lie
furthest apart. If they then disagree, parallel tempering weighs the modes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.errors import ConvergenceError
from divnorm.spatial.graph import hmc
from divnorm.spatial.graph.hmc import GraphTarget
from divnorm.spatial.graph.terms import TermProducts
from divnorm.spatial.mcmc import MIXED_R_HAT, chain_diagnostics

_FAILED_R_HAT = 1.1  # An R-hat above this after tempering is an error.
_HOPELESS_R_HAT = 1.5  # If it is above this after tempering, a longer attempt is of no use.
_ENOUGH_DRAWS = 100  # With fewer draws, R-hat can look like a failure by accident.
_FEWEST_CHAINS = 8
_FEWEST_SCOUTS = 64
_MAX_SCOUTS = 1024
_SCOUT_BUDGET = 1 << 15  # This bounds the scouts times the size of the graph, so a small graph gets more of them.
_SCOUT_MOVES = 40
_SCOUT_LEAPFROG_STEPS = 4
_FURTHEST_MODE = 1e8  # The search reaches this many times the base measure's scale.
_MAX_RUNGS = 48
_THINNINGS = (3, 12)  # Each attempt at tempering keeps one draw in this many.


class DiagnosedDraws(NamedTuple):
    """The draws `[draws, variables, targets, chains]` of a graph's free variables, with diagnostics of their mixing.

    A target is one case of the values of the given variables.
    """

    points: Tensor
    r_hat: Tensor
    """Split R-hat, as `[targets, variables]`."""
    effective_draws: Tensor
    """The effective number of draws, as `[targets, variables]`."""
    divergences: Tensor
    """The number of divergent paths for each target."""


def sample_one_mode(
    target: GraphTarget, free: int, draws: int, warmup: int, generator: torch.Generator
) -> DiagnosedDraws:
    """Sample the `free` variables of a graph that is known to have a single mode, so that no search is needed."""
    width = target.base.high - target.base.low
    radius = width if target.base.power is None and math.isfinite(width) else target.base.scale
    start = _scatter(target, target.weights.new_tensor(radius), free, generator)
    return _diagnose(*hmc.run_chains(target, start, draws, warmup, generator))


def sample_all_modes(
    target: GraphTarget, free: int, draws: int, warmup: int, generator: torch.Generator
) -> DiagnosedDraws:
    """Search for a graph's modes, and sample its `free` variables so that each mode gets its true weight."""
    _, targets, chains = target.given.shape
    affordable = min(_SCOUT_BUDGET // (targets * (free + len(target.terms))), _MAX_SCOUTS)
    scouts, depth = _scout(_with_chains(target, max(affordable, _FEWEST_SCOUTS, chains)), free, generator)
    target = _with_chains(target, max(chains, _FEWEST_CHAINS))
    start = _furthest_apart(scouts, target.given.shape[2])
    points, divergences = hmc.run_chains(target, start, draws, warmup, generator)
    result = _diagnose(points, divergences)
    for attempt, thinning in enumerate(_THINNINGS):
        unmixed = (result.r_hat.amax(1) >= MIXED_R_HAT).nonzero()[:, 0]
        if not len(unmixed) or (attempt > 0 and result.r_hat.max() > _HOPELESS_R_HAT):
            break
        subset = target._replace(given=target.given[:, unmixed])
        powers = _tempering_powers(depth[unmixed], free)
        tempered = hmc.run_tempered(subset, start[:, unmixed], powers, draws, warmup, thinning, generator)
        points[:, :, unmixed], divergences[unmixed] = tempered
        result = _diagnose(points, divergences)
    if draws >= _ENOUGH_DRAWS and result.r_hat.max() > _FAILED_R_HAT:
        raise ConvergenceError(
            f"The chains stay in different modes or regions, even with tempering (R-hat up to {result.r_hat.max():.2f}"
            "), so their draws would weigh those wrongly. Lower `beta`, raise `draws` and `warmup`, or give more of "
            "the variables.",
            tuple((result.r_hat.amax(1) > _FAILED_R_HAT).nonzero()[:, 0].tolist()),
        )
    return result if chains >= _FEWEST_CHAINS else _diagnose(points[..., :chains], divergences[:, :chains])


def _diagnose(points: Tensor, divergences: Tensor) -> DiagnosedDraws:
    """Add R-hat and the effective number of draws to a sampler's results, and total its divergences over the chains."""
    return DiagnosedDraws(points, *chain_diagnostics(points.permute(3, 0, 2, 1)), divergences.sum(1))


def _with_chains(target: GraphTarget, chains: int) -> GraphTarget:
    """Return the same graph to sample, with the values of its given variables repeated for another number of chains."""
    return target._replace(given=target.given[..., :1].repeat(1, 1, chains))


def _search_radius(target: GraphTarget, free: int) -> float:
    """Return a distance from zero beyond which no variable lies at any mode.

    Beyond it, the base measure pulls the largest variable inwards harder than all its terms could push it outwards.
    """
    base = target.base
    bound = max(abs(base.low), abs(base.high))
    order = int((target.terms < free).sum(1).max()) if len(target.terms) else 0
    if base.power is None or base.power <= order:
        if math.isfinite(bound):
            return bound
        # The terms of second order confine it, and the strongest term cannot push it further than the weakest allows.
        weights = target.weights.abs()[target.weights != 0]
        largest_given = float(target.given.abs().max()) if len(target.given) else 0
        return max(base.scale, float(weights.sum() / weights.min()) * max(largest_given, 1))
    radii = base.scale * torch.logspace(0, math.log10(_FURTHEST_MODE), 81, dtype=torch.float64, device="cpu")
    extremes = torch.cat([radii.expand(free, -1), target.given.abs().amax((1, 2))[:, None].expand(-1, len(radii))])
    first, second, third = target.terms.T
    pulls_inwards = (first == second) & (third == len(extremes)) & (target.weights > 0)
    outward_weights = target.weights.abs().masked_fill(pulls_inwards, 0)
    push = TermProducts(target.terms.T, extremes).gradient(outward_weights)[:free].amax(0)
    can_hold_mode = push >= base.power / base.scale * (radii / base.scale) ** (base.power - 1)
    if can_hold_mode[-1] and not math.isfinite(bound):
        raise ValueError(
            f"The terms can outweigh the base measure beyond {float(radii[-1]):g}, too far out to search for modes. "
            "Give the base measure a higher power or bounds, or rescale the variables."
        )
    return min(float(radii[1] / radii[0] * radii.where(can_hold_mode, base.scale).max()), bound)


def _scatter(target: GraphTarget, radius: Tensor, free: int, generator: torch.Generator) -> Tensor:
    """Draw uniform starting points for the chains, within the graph's bounds and within `radius` of zero on each axis.

    If zero is out of bounds, the nearest bound takes its place.
    """
    base = target.base
    middle = min(max(0, base.low), base.high)
    low = (middle - radius).clamp_min(base.low)
    high = (middle + radius).clamp_max(base.high)
    return low + (high - low) * radius.new_empty(free, *target.given.shape[1:]).uniform_(generator=generator)


def _scout(target: GraphTarget, free: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Search for a graph's modes, by running many short chains from widely scattered starts.

    Return the points where they end. Also return, for each case of the given values, how far the log density rose from
    a poor start to the best end, which tells how much tempering is needed.
    """
    radius = _search_radius(target, free)
    count = target.given.shape[2]
    log_nearest = math.log10(min(radius, target.base.scale) / 10)
    radii = torch.logspace(log_nearest, math.log10(radius), count // 2, dtype=torch.float64, device="cpu")
    radii = torch.cat([radii, radii.new_full((count - len(radii),), radius)])
    x = _scatter(target, radii, free, generator)
    # A mode in a corner has little of the volume about it, so a quarter of the scouts start near corners.
    low, high = x.aminmax()
    corners = x[..., -count // 4 :]
    corners.lerp_(torch.where(corners > (low + high) / 2, high, low), 0.9)
    initial = target.integrate(x, x, x, steps=0).start_log_density
    step = (0.1 * radii / (1 + (initial - initial.amax(1, keepdim=True)).abs()).sqrt()).expand_as(initial)
    for _ in range(_SCOUT_MOVES):
        x, change, log_density = hmc.move(target, x, step.expand_as(x), generator, max_steps=_SCOUT_LEAPFROG_STEPS)
        step = (1.5 * step).where(change > -1, 0.4 * step)
    return x, log_density.amax(1) - initial.quantile(0.25, dim=1)


def _furthest_apart(scouts: Tensor, count: int) -> Tensor:
    """Choose `count` well separated starting points among the `scouts`, which are points found in a search for modes.

    The scouts are `[variables, cases, points]`. For each case, every choice is the furthest from those before it.
    """
    spread = scouts.std(2, keepdim=True)
    scaled = scouts / spread.where(spread > 0, 1)
    distance = torch.full_like(scouts[0], math.inf)
    chosen = []
    for _ in range(count):
        chosen.append(distance.argmax(1, keepdim=True).expand(len(scouts), -1, -1))
        distance = distance.minimum((scaled - scaled.gather(2, chosen[-1])).square().sum(0))
    return scouts.gather(2, torch.cat(chosen, 2))


def _tempering_powers(depth: Tensor, free: int) -> Tensor:
    """Return the powers to which parallel tempering raises the density, as `[cases, powers]`.

    For each case of the given values, they fall geometrically from 1 to 1 / `depth`, which flattens a barrier of
    `depth` in the log density. More `free` variables need more powers.
    """
    span = depth.clamp_min(2).log()
    rungs = min(2 + math.ceil(float(span.max()) * math.sqrt(free + 1)), _MAX_RUNGS)
    return (-span[:, None] * torch.linspace(0, 1, rungs, dtype=torch.float64, device="cpu")).exp()
