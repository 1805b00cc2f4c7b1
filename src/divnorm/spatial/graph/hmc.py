"""Hamiltonian Monte Carlo for many chains of many targets at once. Points are [variables, targets, chains]."""

import math

import torch
from torch import Tensor

from divnorm.spatial.graph.paths import Target

_ACCEPTANCE, _MOST_LEAPS = 0.9, 24
_CAUTION = 0.6  # of the tuned step: tails that fall faster than a Gaussian's need a shorter one than the bulk
_DIVERGENT = 1000  # the gain in energy at which a path is taken to have blown up


def run_chains(target: Target, x: Tensor, draws: int, warmup: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The draws, [draws, *x.shape], and each target's count of divergent paths among them.

    In the warm-up, each target's chains together tune its step, and the scale of each of its variables.
    """
    scale, log_step = torch.full_like(x[..., :1], 1.0), torch.full_like(x[0, :, :1], math.log(0.1))
    kept, window, divergences = [], [], torch.zeros(x.shape[1], dtype=torch.int64, device=x.device)
    retunings, since = {warmup // 4, warmup // 2, 3 * warmup // 4}, 0
    for number in range(warmup + draws):
        x, change = _move(target, x, scale * log_step.exp() * (_CAUTION if number >= warmup else 1), generator)
        if number >= warmup:
            kept.append(x)
            divergences += (change < -_DIVERGENT).sum(1)
            continue
        since += 1
        log_step += 3 * since**-0.6 * (change.clamp_max(0).exp().mean(1, keepdim=True) - _ACCEPTANCE)
        window.append(x)
        if number + 1 in retunings:
            # Within chains, so that modes which lie far apart do not pass for one wide one.
            spread = torch.stack(window[len(window) // 3 :]).var(0, correction=0).mean(-1, keepdim=True).sqrt()
            spread = spread.where(spread > 0, scale)
            log_step += (scale / spread).log().amax(0)
            scale, window, since = spread, [], 0
    return torch.stack(kept), divergences


def _move(target: Target, start: Tensor, step: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The next points, and the change in log probability along each path. Paths bounce off the bounds."""
    momentum = torch.randn(start.shape, generator=generator, dtype=torch.float32, device="cpu").double()
    jitter, chance = torch.rand(2, *start.shape[1:], generator=generator, dtype=start.dtype, device="cpu")
    leaps = int(torch.randint(1, _MOST_LEAPS + 1, (), generator=generator, device="cpu"))
    end, change = target.follow(start, momentum, step * (0.5 + jitter), leaps)
    return end.where(chance.log() < change.nan_to_num_(-math.inf), start), change
