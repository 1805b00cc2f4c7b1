"""Markov chain Monte Carlo: the warm-up of a Hamiltonian sampler, the No-U-Turn sampler, and diagnostics of chains.

The samplers run many chains for many target densities at once, so a point is `[variables, targets, chains]`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LogDensity = Callable[[Tensor], Tensor]
"""A differentiable function from points to their log densities `[targets, chains]`, up to a constant."""

DIVERGENT_ENERGY = 1000
"""A path whose energy rises by more than this has diverged."""
MIXED_R_HAT = 1.05
"""Chains whose R-hat is below this are taken to agree."""

_TARGET_ACCEPTANCE = 0.9
_FEWEST_POINTS = 8  # The spread of a warm-up window means nothing with fewer points than this, over all its chains.
_MOST_DOUBLINGS = 8


class StepTuner:
    """The warm-up of a Hamiltonian sampler, which tunes each target's step size and the scale of each variable.

    The step size adapts after every move. The scales are estimated anew at the end of each of three windows.
    """

    def __init__(self, x: Tensor, warmup: int) -> None:
        self._scale = torch.ones_like(x[..., :1])
        self._log_step = torch.full_like(x[0, :, :1], math.log(0.1))
        self._window_length = max(warmup // 4, 1)
        self._windows_left = 3
        self._start_window(x)

    @property
    def step(self) -> Tensor:
        """The current step size along each variable, as `[variables, targets, 1]`."""
        return self._scale * self._log_step.exp()

    def update(self, x: Tensor, acceptance: Tensor) -> None:
        """Learn from the points after a move, and from the probability `[targets, chains]` of accepting that move."""
        self._moves += 1
        self._log_step += 3 * self._moves**-0.6 * (acceptance.mean(1, keepdim=True) - _TARGET_ACCEPTANCE)
        count = self._moves - self._window_length // 3  # The first third of a window is still settling.
        if not self._windows_left or count < 1:
            return
        offset = x - self._mean
        self._mean += offset / count
        self._squares += offset * (x - self._mean)
        if self._moves >= self._window_length and (count - 1) * x.shape[2] >= _FEWEST_POINTS:
            # The spread is taken within chains, so that modes which lie far apart do not pass for one wide mode.
            spread = (self._squares.mean(-1, keepdim=True) / count).sqrt()
            spread = spread.where(spread > 0, self._scale)
            self._log_step += (self._scale / spread).log().amax(0)
            self._scale = spread
            self._windows_left -= 1
            self._start_window(x)

    def _start_window(self, x: Tensor) -> None:
        """Begin a new stretch of the warm-up, over which the spread of each variable is measured afresh.

        This resets the count of moves, and each chain's running mean and sum of squared deviations.
        """
        self._moves = 0
        self._mean = torch.zeros_like(x)
        self._squares = torch.zeros_like(x)


class _PhasePoint(NamedTuple):
    """Each chain's position and momentum, with the log density and its gradient at that position."""

    x: Tensor
    momentum: Tensor
    log_density: Tensor
    gradient: Tensor

    def where(self, keep: Tensor, other: "_PhasePoint") -> "_PhasePoint":
        """Return this point for the chains where `keep` is true, and the other point for the rest."""
        return _PhasePoint(*(first.where(keep, second) for first, second in zip(self, other, strict=True)))

    def log_joint(self) -> Tensor:
        """Return the log density of position and momentum together, which is the negative of the energy."""
        return self.log_density - 0.5 * self.momentum.square().sum(0)


def run_nuts(
    log_density: LogDensity, x: Tensor, draws: int, warmup: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Run the multinomial No-U-Turn sampler (Hoffman & Gelman 2014), starting from the points `x`.

    Return the draws, `[draws, *x.shape]`, and whether the path to each diverged, `[draws, targets, chains]`.
    """
    tuner = StepTuner(x, warmup)
    point = _PhasePoint(x, torch.zeros_like(x), *_value_and_gradient(log_density, x))
    positions, divergences = [], []
    for number in range(warmup + draws):
        point, acceptance, diverged = _nuts_move(log_density, point, tuner.step, generator)
        if number < warmup:
            tuner.update(point.x, acceptance)
        else:
            positions.append(point.x)
            divergences.append(diverged)
    return torch.stack(positions), torch.stack(divergences)


def _nuts_move(
    log_density: LogDensity, start: _PhasePoint, step: Tensor, generator: torch.Generator
) -> tuple[_PhasePoint, Tensor, Tensor]:
    """Double each chain's path until it turns back on itself, and choose the next point from that path.

    Return that point, the mean probability of accepting the points on the path, and whether the path diverged.
    The chains build their paths together, and a chain that has turned waits for the others.
    """

    def uniform() -> Tensor:
        return torch.rand(start.x.shape[1:], generator=generator, dtype=start.x.dtype).to(start.x.device)

    momentum = torch.randn(start.x.shape, generator=generator, dtype=start.x.dtype).to(start.x.device)
    chosen = front = back = start._replace(momentum=momentum)
    initial = chosen.log_joint()
    log_weight, acceptance, steps_taken = (torch.zeros_like(initial) for _ in range(3))
    growing = torch.ones_like(initial, dtype=torch.bool)
    diverged = ~growing
    path_momentum = momentum
    for doubling in range(_MOST_DOUBLINGS):
        forwards = uniform() < 0.5
        end = candidate = front.where(forwards, back)
        signed_step = step.where(forwards, -step)
        new_log_weight = torch.full_like(initial, -math.inf)
        momenta: list[Tensor] = []
        sums = [torch.zeros_like(momentum)]
        while len(momenta) < 2**doubling and growing.any():
            end = _leapfrog(log_density, end, signed_step).where(growing, end)
            change = (end.log_joint() - initial).nan_to_num(-math.inf, -math.inf, -math.inf)
            acceptance += growing * change.clamp_max(0).exp()
            steps_taken += growing
            diverged |= growing & (change < -DIVERGENT_ENERGY)
            new_log_weight = new_log_weight.logaddexp(change)
            candidate = end.where(uniform().log() < change - new_log_weight, candidate)
            momenta.append(end.momentum)
            sums.append(sums[-1] + end.momentum)
            # The new half is dropped if it diverges, or if any of its own halves, quarters and so on has turned.
            growing &= ~diverged
            for size in (2**power for power in range(1, doubling + 1) if len(momenta) % 2**power == 0):
                growing &= _has_not_turned(momenta[-size], momenta[-1], sums[-1] - sums[-size - 1])
        chosen = candidate.where(growing & (uniform().log() < new_log_weight - log_weight), chosen)
        log_weight = log_weight.logaddexp(new_log_weight)
        path_momentum = path_momentum + sums[-1]
        front = end.where(forwards, front)
        back = back.where(forwards, end)
        growing &= _has_not_turned(front.momentum, back.momentum, path_momentum)
        if not growing.any():
            break
    return chosen, acceptance / steps_taken, diverged


def _has_not_turned(first: Tensor, last: Tensor, total: Tensor) -> Tensor:
    """Return whether a stretch of a Hamiltonian path has not yet made a U-turn, so that it is worth extending.

    The test uses the momenta at its two ends, and the sum of all the momenta along it.
    """
    span = total - (first + last) / 2
    return ((first * span).sum(0) > 0) & ((last * span).sum(0) > 0)


def _leapfrog(log_density: LogDensity, point: _PhasePoint, step: Tensor) -> _PhasePoint:
    """Advance every chain by one leapfrog step of Hamiltonian dynamics."""
    momentum = point.momentum + step / 2 * point.gradient
    x = point.x + step * momentum
    value, gradient = _value_and_gradient(log_density, x)
    return _PhasePoint(x, momentum + step / 2 * gradient, value, gradient)


def _value_and_gradient(log_density: LogDensity, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log density and its gradient at some points, even if the caller has turned gradients off."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = log_density(x)
        return value.detach(), torch.autograd.grad(value.sum(), x)[0]


def chain_diagnostics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return split R-hat and the effective number of draws for each variable of `[chains, draws, ...]`."""
    length = x.shape[1] // 2
    halves = torch.cat([x[:, :length], x[:, -length:]])
    means = halves.mean(1, keepdim=True)
    spectrum = torch.fft.rfft(halves - means, 2 * length, 1)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(0)
    autocovariance = torch.fft.irfft(power, 2 * length, 0)[:length] / length
    within_variance = autocovariance[0] * length / (length - 1)
    total_variance = autocovariance[0] + means[:, 0].var(0)
    correlations = 1 - (within_variance - autocovariance) / total_variance
    correlations[0] = 1
    # This is Geyer's initial monotone sequence. Sums of adjacent pairs are positive and fall, so the rest is noise.
    pairs = correlations[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1).clamp_min(0).cummin(0).values
    count = len(halves) * length
    effective_draws = count / (2 * pairs.sum(0) - 1).clamp_min(1 / math.log10(count))
    return (total_variance / within_variance).sqrt(), effective_draws
