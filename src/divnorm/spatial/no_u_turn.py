"""The No-U-Turn sampler (Hoffman & Gelman 2014), in its multinomial form, for many chains at once.

Points are [variables, targets, chains]. The chains build their paths in step, and one that has turned waits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.tuning import DIVERGENT, Tuning

LogDensity = Callable[[Tensor], Tensor]
"""Points -> [targets, chains], differentiably and up to a constant."""

_MOST_DOUBLINGS = 8


class _State(NamedTuple):
    x: Tensor
    momentum: Tensor
    log_density: Tensor
    gradient: Tensor

    def where(self, keep: Tensor, other: "_State") -> "_State":
        return _State(*(own.where(keep, theirs) for own, theirs in zip(self, other, strict=True)))

    def log_joint(self) -> Tensor:
        return self.log_density - 0.5 * self.momentum.square().sum(0)


def run_chains(
    log_density: LogDensity, x: Tensor, draws: int, warmup: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the draws, [draws, *x.shape], and whether the path of each diverged, [draws, targets, chains]."""
    tuning, state = Tuning(x, warmup), _State(x, torch.zeros_like(x), *_evaluate(log_density, x))
    kept, diverging = [], []
    for number in range(warmup + draws):
        state, acceptance, diverged = _move(log_density, state, tuning.step, generator)
        if number < warmup:
            tuning.update(state.x, acceptance)
        else:
            kept.append(state.x)
            diverging.append(diverged)
    return torch.stack(kept), torch.stack(diverging)


def _move(
    log_density: LogDensity, state: _State, step: Tensor, generator: torch.Generator
) -> tuple[_State, Tensor, Tensor]:
    """Return the next state, the mean probability of accepting the points on its path, and whether that diverged."""

    def uniform() -> Tensor:
        return torch.rand(state.x.shape[1:], generator=generator, dtype=state.x.dtype).to(state.x.device)

    momentum = torch.randn(state.x.shape, generator=generator, dtype=state.x.dtype).to(state.x.device)
    chosen = front = back = state._replace(momentum=momentum)
    initial = chosen.log_joint()
    log_weight, accepted, leaps = (torch.zeros_like(initial) for _ in range(3))
    growing, diverged = torch.ones_like(initial, dtype=torch.bool), torch.zeros_like(initial, dtype=torch.bool)
    path_momentum = momentum
    for doubling in range(_MOST_DOUBLINGS):
        forwards = uniform() < 0.5
        end = candidate = front.where(forwards, back)
        signed_step, new_weight = step.where(forwards, -step), torch.full_like(initial, -math.inf)
        momenta: list[Tensor] = []
        sums = [torch.zeros_like(momentum)]
        while len(momenta) < 2**doubling and growing.any():
            end = _leap(log_density, end, signed_step).where(growing, end)
            change = (end.log_joint() - initial).nan_to_num(-math.inf, -math.inf, -math.inf)
            accepted += growing * change.clamp_max(0).exp()
            leaps += growing
            diverged |= growing & (change < -DIVERGENT)
            new_weight = new_weight.logaddexp(change)
            candidate = end.where(uniform().log() < change - new_weight, candidate)
            momenta.append(end.momentum)
            sums.append(sums[-1] + end.momentum)
            # The new half is dropped if it diverges, or if any of its own halves, quarters and so on has turned.
            growing &= ~diverged
            for size in (2**power for power in range(1, doubling + 1) if len(momenta) % 2**power == 0):
                growing &= _is_straight(momenta[-size], momenta[-1], sums[-1] - sums[-size - 1])
        chosen = candidate.where(growing & (uniform().log() < new_weight - log_weight), chosen)
        log_weight, path_momentum = log_weight.logaddexp(new_weight), path_momentum + sums[-1]
        front, back = end.where(forwards, front), back.where(forwards, end)
        growing &= _is_straight(front.momentum, back.momentum, path_momentum)
        if not growing.any():
            break
    return chosen, accepted / leaps, diverged


def _is_straight(first: Tensor, last: Tensor, total: Tensor) -> Tensor:
    """Whether a stretch of path still lengthens at both ends, given their momenta and the sum of all its momenta."""
    span = total - (first + last) / 2
    return ((first * span).sum(0) > 0) & ((last * span).sum(0) > 0)


def _leap(log_density: LogDensity, state: _State, step: Tensor) -> _State:
    momentum = state.momentum + step / 2 * state.gradient
    x = state.x + step * momentum
    value, gradient = _evaluate(log_density, x)
    return _State(x, momentum + step / 2 * gradient, value, gradient)


def _evaluate(log_density: LogDensity, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = log_density(x)
        return value.detach(), torch.autograd.grad(value.sum(), x)[0]
