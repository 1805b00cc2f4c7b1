"""What all the samplers share: seeded generators, draws from tabulated distributions, and compiled work per draw."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from divnorm._kernels import can_use_cpu_kernels, simd


def generator_for(*keys: int) -> torch.Generator:
    """Return a generator seeded by some integers. Its numbers are unrelated to those for any other integers."""
    entropy = [len(keys), *(int(key) % 2**64 for key in keys)]
    return torch.Generator().manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def choose(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` indices along the last axis, with replacement, in proportion to the weights."""
    cumulative = weights.double().cumsum(-1)
    uniform = torch.rand(*weights.shape[:-1], count, generator=generator, dtype=torch.float64).to(weights.device)
    return torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True).clamp_max(weights.shape[-1] - 1)


def draw_from_grid(grid: Tensor, log_density: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` values from each density that is tabulated, up to a constant, on a fine grid along the last axis."""
    grid = grid.expand_as(log_density)
    widths = grid.diff()
    density = log_density.softmax(-1)
    cells = choose((density[..., 1:] + density[..., :-1]) * widths, count, generator)
    fractions = torch.rand(cells.shape, generator=generator, dtype=grid.dtype).to(grid.device)
    return grid.gather(-1, cells) + fractions * widths.gather(-1, cells)


def shuffled_batches(count: int, batches: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield batches of indices below `count` without end. Each epoch is shuffled, and split into so many `batches`."""
    while True:
        yield from reversed(torch.randperm(count, generator=generator).tensor_split(batches))


def map_draws(
    function: Callable[..., Tensor],
    *inputs: Tensor,
    settings: Hashable = None,
    shared: Sequence[Tensor] = (),
    compiled: bool = True,
) -> Tensor:
    """Compute `function(settings, *shared, *inputs)` in float32, for many independent draws at once.

    The inputs and the result have their features on the first axis, and the draws on three more axes, which
    broadcast. On the CPU, the function is compiled to one kernel, unless `compiled` is false. Elsewhere it runs as
    plain torch. The `shared` tensors are the same for all draws.
    """
    return simd.samplewise(function, settings, shared, inputs, compiled=compiled and can_use_cpu_kernels(*inputs))
