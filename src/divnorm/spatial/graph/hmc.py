"""Hamiltonian Monte Carlo on a graph, for many chains of many targets at once.

A target is the graph's density under one case of its given variables. Points are `[free variables, targets, chains]`.
The paths are followed by a compiled kernel, which has one chain in each vector lane.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.simd import Builder, Value
from divnorm.spatial.graph.base_measure import BaseMeasure
from divnorm.spatial.mcmc import DIVERGENT_ENERGY, StepTuner

_MAX_LEAPFROG_STEPS = 24
_STEP_FRACTION = 0.6  # Tails that fall faster than a Gaussian's need a shorter step than was tuned on the bulk.


class Trajectories(NamedTuple):
    """The outcome of following one Hamiltonian path from each point."""

    end: Tensor
    change: Tensor
    """The change along the path in the log probability of position and momentum together."""
    start_log_density: Tensor
    end_log_density: Tensor


class GraphTarget(NamedTuple):
    """A graph that is ready to be sampled: its free variables come first, and its numbers are float64 on the CPU."""

    base: BaseMeasure
    terms: Tensor
    """The factors of each term, as `[terms, 3]`. A missing factor has the number after the last variable's."""
    weights: Tensor
    """The weight of each term, times the inverse temperature."""
    given: Tensor
    """The values of the given variables, as `[given variables, targets, chains]`."""

    def integrate(self, start: Tensor, momentum: Tensor, step: Tensor, steps: int) -> Trajectories:
        """Follow a Hamiltonian path from each point, for so many leapfrog `steps`. Paths bounce off the bounds."""
        start, momentum, step = (x.contiguous() for x in (start, momentum, step))
        result = Trajectories(torch.empty_like(start), *(torch.empty_like(start[0]) for _ in range(3)))
        variables = len(start) + len(self.given)
        points = start[0].numel()
        lanes = simd.lanes_of(start.dtype)
        vectors = math.ceil(points / lanes)
        workers = simd.count_workers(vectors, points * steps * (variables + len(self.terms)))
        tensors = {"terms": self.terms, "weights": self.weights, "given": self.given.contiguous(), **result._asdict()}
        tensors |= {"start": start, "momentum": momentum, "step": step}
        tensors["scratch"] = start.new_empty(workers, variables + 1, 4, lanes)
        sizes = {"free": len(start), "variables": variables, "points": points, "vectors": vectors, "steps": steps}
        simd.launch(_leapfrog_kernel, self.base, start.dtype, workers, **tensors, **sizes, term_count=len(self.terms))
        return result


def run_chains(
    target: GraphTarget, x: Tensor, draws: int, warmup: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample a graph by Hamiltonian Monte Carlo from the starting points `x`, after `warmup` moves of tuning.

    Return the draws `[draws, *x.shape]`, and the number of paths that diverged in each chain.
    """
    x, step = _warm_up(target, x, warmup, generator)
    positions = []
    divergences = torch.zeros_like(x[0], dtype=torch.int64)
    for _ in range(draws):
        x, change, _ = move(target, x, step, generator)
        positions.append(x)
        divergences += change < -DIVERGENT_ENERGY
    return torch.stack(positions), divergences


def run_tempered(
    target: GraphTarget, x: Tensor, powers: Tensor, draws: int, warmup: int, thinning: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample by parallel tempering, and return the draws `[draws, *x.shape]` and the divergences per chain.

    Each chain becomes a ladder of the density's `powers` `[targets, rungs]`, which fall from 1. Low powers cross
    between modes, and neighbouring rungs swap their points, the odd and the even pairs in turn. Every rung of a ladder
    starts at the same point, so ladders agree only once they have forgotten it.
    """
    rungs = powers.shape[1]
    rung_powers = powers.reshape(-1, 1)
    ladders = target._replace(given=target.given.repeat_interleave(rungs, 1))
    x, step = _warm_up(ladders, x.repeat_interleave(rungs, 1), warmup, generator, rung_powers)
    positions = []
    divergences = torch.zeros_like(x[0, ::rungs], dtype=torch.int64)
    for number in range(-warmup * thinning, draws * thinning):
        x, change, log_density = move(ladders, x, step, generator, rung_powers)
        points = x.unflatten(1, (-1, rungs))  # This is a view, so the swaps below change x.
        log_density = log_density.unflatten(0, (-1, rungs))
        cold, hot = slice(number % 2, rungs - 1, 2), slice(number % 2 + 1, rungs, 2)
        log_odds = (powers[:, cold] - powers[:, hot])[..., None] * (log_density[:, hot] - log_density[:, cold])
        stays = torch.empty_like(log_odds).uniform_(generator=generator).log() >= log_odds
        pairs = points[:, :, cold], points[:, :, hot]
        points[:, :, cold], points[:, :, hot] = torch.where(stays, *pairs), torch.where(~stays, *pairs)
        if number >= 0 and number % thinning == 0:
            positions.append(points[:, :, 0].clone())
            divergences += change[::rungs] < -DIVERGENT_ENERGY
    return torch.stack(positions), divergences


def move(
    target: GraphTarget,
    start: Tensor,
    step: Tensor,
    generator: torch.Generator,
    power: Tensor | float = 1.0,
    max_steps: int = _MAX_LEAPFROG_STEPS,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make one move of Hamiltonian Monte Carlo, under the density raised to a `power`.

    Return the next points, the change in log probability along each path whether or not its end was accepted, and the
    log density at the next points without the power.
    """
    momentum = torch.randn(start.shape, generator=generator, dtype=torch.float32, device="cpu").double()
    jitter, uniform = torch.rand(2, *start.shape[1:], generator=generator, dtype=start.dtype, device="cpu")
    steps = int(torch.randint(1, max_steps + 1, (), generator=generator, device="cpu"))
    # A lower power gives the same paths as more momentum does.
    paths = target.integrate(start, momentum * power**-0.5, step * ((0.5 + jitter) * power**0.5), steps)
    change = (power * paths.change).nan_to_num_(-math.inf)
    accepted = uniform.log() < change
    return paths.end.where(accepted, start), change, paths.end_log_density.where(accepted, paths.start_log_density)


def _warm_up(
    target: GraphTarget, x: Tensor, warmup: int, generator: torch.Generator, power: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Make `warmup` moves while tuning the step size. Return the points after them, and the step to sample with."""
    tuner = StepTuner(x, warmup)
    for _ in range(warmup):
        x, change, _ = move(target, x, tuner.step, generator, power)
        tuner.update(x, change.clamp_max(0).exp())
    return x, _STEP_FRACTION * tuner.step


class _Integrator:
    """A code generator that writes the leapfrog steps of Hamiltonian Monte Carlo into a compiled CPU kernel.

    The code that it writes advances several chains at once, one in each SIMD lane, in one thread's scratch memory.
    """

    def __init__(self, k: Builder, base: BaseMeasure, args: Any) -> None:
        self.k = k
        self.base = base
        self.args = args

    def slots(self, variable: Value) -> list[simd.Pointer]:
        """Return pointers to one variable's position, force, momentum and step size, in the thread's scratch memory."""
        first = self.args.scratch + 4 * self.k.lanes * (self.k.worker * (self.args.variables + 1) + variable)
        return [first + i * self.k.lanes for i in range(4)]

    def log_density(self) -> Value:
        """Write code that gives the log density at the current positions, and stores its gradient as the forces."""
        k, args, base = self.k, self.args, self.base
        total = k.variable(k.zero)
        squared_norm = k.variable(k.zero)
        if base.isotropic:
            for i in k.range(0, args.variables):
                x = self.slots(i)[0].load()
                squared_norm.add_product(x, x)
        for i in k.range(0, args.variables):
            position, force, *_ = self.slots(i)
            x = position.load()
            pull = k.zero
            if base.power is not None:
                square = (squared_norm.value if base.isotropic else x * x) * base.scale**-2
                pull = simd.constant_power(square, base.power / 2 - 1) * x * -(base.scale**-2)
                total.add_product(pull, x)
            force.store(pull * (base.power or 0))
        for term in k.range(0, args.term_count):
            weight = k.broadcast(args.weights[term])
            factors = [self.slots(args.terms[3 * term + i]) for i in range(3)]
            x, y, z = (position.load() for position, *_ in factors)
            derivatives = weight * y * z, weight * x * z, weight * x * y
            for (_, force, *_), derivative in zip(factors, derivatives, strict=True):
                force.store(force.load() - derivative)
            total.value -= weight * x * y * z
        return total.value

    def kick(self, drift: bool) -> Value:
        """Write code that moves the momenta half a leapfrog step, and with `drift` then the positions a whole one.

        Return the kinetic energy after it.
        """
        kinetic = self.k.variable(self.k.zero)
        for i in self.k.range(0, self.args.free):
            position, force, momentum, step = self.slots(i)
            p = momentum.load() + 0.5 * step.load() * force.load()
            if drift:
                x, p = _bounce(position.load() + step.load() * p, p, self.base.low, self.base.high)
                position.store(x)
            momentum.store(p)
            kinetic.add_product(p, 0.5 * p)
        return kinetic.value


def _leapfrog_kernel(k: Builder, base: BaseMeasure, args: Any) -> None:
    """Write the compiled kernel that follows a Hamiltonian path for each chain, and stores the `Trajectories`.

    It takes several chains at a time, one in each SIMD lane.
    """
    integrator = _Integrator(k, base, args)
    integrator.slots(args.variables)[0].store(k.zero.like(1))  # This is the position of a missing factor.
    for vector in k.worker_range(args.vectors):
        column = vector * k.lanes
        mask = k.first_lanes(args.points - column)
        kinetic = k.variable(k.zero)
        for i in k.range(0, args.free):
            position, _, momentum, step = integrator.slots(i)
            for slot, source in (position, args.start), (momentum, args.momentum), (step, args.step):
                slot.store((source + i * args.points + column).load(mask))
            kinetic.add_product(momentum.load(), 0.5 * momentum.load())
        for i in k.range(args.free, args.variables):
            integrator.slots(i)[0].store((args.given + (i - args.free) * args.points + column).load(mask))
        start_log_density = integrator.log_density()
        start_log_joint = start_log_density - kinetic.value
        log_density = k.variable(start_log_density)
        for _ in k.range(0, args.steps):
            integrator.kick(drift=True)
            log_density.value = integrator.log_density()
            kinetic.value = integrator.kick(drift=False)
        (args.change + column).store(log_density.value - kinetic.value - start_log_joint, mask)
        (args.start_log_density + column).store(start_log_density, mask)
        (args.end_log_density + column).store(log_density.value, mask)
        for i in k.range(0, args.free):
            (args.end + i * args.points + column).store(integrator.slots(i)[0].load(), mask)


def _bounce(x: Value, momentum: Value, low: float, high: float) -> tuple[Value, Value]:
    """Reflect a position back within its bounds, and reverse its momentum at each reflection."""
    width = high - low
    if math.isfinite(width):
        phase = x - low - 2 * width * ((x - low) / (2 * width)).intrinsic("floor")
        return (high - abs(phase - width)).at_least(low).at_most(high), momentum.where(phase <= width, -momentum)
    if math.isfinite(low) or math.isfinite(high):
        inside = x.at_least(low).at_most(high)
        return 2 * inside - x, momentum.where(inside.equals(x), -momentum)
    return x, momentum
