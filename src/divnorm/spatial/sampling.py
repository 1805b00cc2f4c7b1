"""Small tools for drawing random numbers."""

import math

import numpy as np
import torch
from torch import Tensor


def generator_for(*keys: int) -> torch.Generator:
    """A generator whose numbers are unrelated to those for any other keys."""
    return torch.Generator().manual_seed(
        int(np.random.SeedSequence([len(keys), *(int(key) % 2**64 for key in keys)]).generate_state(1)[0])
    )


def choose(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` indices along the last axis, with replacement, in proportion to the weights."""
    cumulative = weights.double().cumsum(-1)
    uniform = torch.rand(*weights.shape[:-1], count, generator=generator, dtype=torch.float64).to(weights.device)
    return torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True).clamp_max(weights.shape[-1] - 1)


def from_grid(grid: Tensor, log_density: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draws from densities given, up to a constant, on fine grids along the last axis."""
    grid = grid.expand_as(log_density)
    density, widths = log_density.softmax(-1), grid.diff()
    cells = choose((density[..., 1:] + density[..., :-1]) * widths, count, generator)
    within = torch.rand(cells.shape, generator=generator, dtype=grid.dtype).to(grid.device)
    return grid.gather(-1, cells) + within * widths.gather(-1, cells)


def chain_diagnostics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split R-hat and the effective number of draws, for each variable of [chains, draws, ...]."""
    length = x.shape[1] // 2
    halves = torch.cat([x[:, :length], x[:, -length:]])
    means = halves.mean(1, keepdim=True)
    spectrum = torch.fft.rfft(halves - means, 2 * length, 1)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(0)
    autocovariance = torch.fft.irfft(power, 2 * length, 0)[:length] / length
    within, total = autocovariance[0] * length / (length - 1), autocovariance[0] + means[:, 0].var(0)
    correlations = 1 - (within - autocovariance) / total
    correlations[0] = 1
    # Geyer's initial monotone sequence: sums of adjacent pairs are positive and fall, so the rest is noise.
    pairs = correlations[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1).clamp_min(0).cummin(0).values
    count = len(halves) * length
    return (total / within).sqrt(), count / (2 * pairs.sum(0) - 1).clamp_min(1 / math.log10(count))
