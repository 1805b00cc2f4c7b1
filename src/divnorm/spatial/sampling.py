"""Small tools for drawing random numbers."""

import numpy as np
import torch
from torch import Tensor

from divnorm.spatial.mcmc import chain_diagnostics as chain_diagnostics  # SHIM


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
