"""Monte Carlo averages that go on, stimulus by stimulus, until each is precise enough."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.errors import ConvergenceError

MOST_DRAWS = 1 << 23
"""The default limit for one stimulus."""

_STEADY_EFFORT = 2  # from here on, blocks are added up rather than replaced by larger ones
_MOST_EFFORT = 5
_CHUNK = 1 << 16  # draws at a time
_GPU_CHUNK = 1 << 19  # with fewer, it would wait for the host


class Block(NamedTuple):
    """One round of work on some stimuli."""

    replicates: Tensor
    """[stimuli, replicates, outputs, components]: independent estimates of vector outputs."""
    trusted: Tensor
    """[stimuli]: whether each replicate had enough effective draws to be free of bias."""


class Estimate(NamedTuple):
    value: Tensor
    error: Tensor
    """The Monte Carlo standard error of each value."""
    draws: Tensor
    """How many were spent on each stimulus."""


class Responses(Estimate):
    """An estimate of responses [stimuli, orientations], and of the gates if they were asked for."""

    gates: Tensor | None = None
    """[stimuli, surround groups]: how far each is open, from 0 to 1."""
    gate_error: Tensor | None = None

    @staticmethod
    def of(value: Tensor, error: Tensor, draws: Tensor, orientations: int) -> "Responses":
        """Split columns that hold the responses and then any gates."""
        found = Responses(value[:, :orientations].contiguous(), error[:, :orientations].contiguous(), draws)
        if value.shape[1] > orientations:
            found.gates, found.gate_error = value[:, orientations:], error[:, orientations:]
        return found


class Precision(NamedTuple):
    """An output is done when its error is under `relative` times its length, or under `absolute`."""

    relative: float
    absolute: float | Tensor
    max_draws: int


@contextmanager
def no_grad_full_precision(*, gradients: bool = False) -> Iterator[None]:
    """Full precision and ordinary tensors, whatever autocast or inference mode the caller is in."""
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def until_precise(
    block: Callable[[Tensor, int, int], Block],
    cost: Callable[[int], int],
    shape: tuple[int, int, int],
    precision: Precision,
    device: torch.device,
) -> Estimate:
    """Average `block(stimuli, effort, round)`, which takes `cost(effort)` draws for each of those stimuli.

    The value has the `shape` [stimuli, outputs, components]. Its error is that of the whole vector.
    """
    if not (precision.relative >= 0 and torch.as_tensor(precision.absolute).min() >= 0):
        raise ValueError("A tolerance cannot be negative.")
    sums, squares = (torch.zeros(shape, dtype=torch.float64, device=device) for _ in range(2))
    counts, efforts, draws = (torch.zeros(shape[0], dtype=torch.int64, device=device) for _ in range(3))
    values, errors = torch.zeros_like(sums), sums.new_zeros(shape[:2])
    pending, round_number = torch.arange(shape[0], device=device), 0
    chunk = _CHUNK if device.type == "cpu" else _GPU_CHUNK

    while len(pending):
        unfinished = []
        for effort, stimuli in [(e, pending[efforts[pending] == e]) for e in efforts[pending].unique().tolist()]:
            for which in stimuli.split(max(1, chunk // cost(effort))):
                replicates, trusted = block(which, effort, round_number)
                sums[which] += replicates.sum(1)
                squares[which] += replicates.square().sum(1)
                counts[which] += replicates.shape[1]
                draws[which] += cost(effort)

                n = counts[which, None].double()
                values[which] = mean = sums[which] / n[..., None]
                errors[which] = error = (
                    ((squares[which].sum(2) / n - mean.square().sum(2)) / (n - 1)).clamp_min(0).sqrt()
                )
                # An error from few replicates is itself uncertain, so its 95% upper bound must pass.
                bound = error * (1 + 1.8 / (n - 1).sqrt())
                allowed = (precision.relative * mean.norm(dim=2)).clamp_min(precision.absolute)
                done = trusted & (bound <= allowed).all(1)
                unfinished.append(which[~done])

                afresh = which[~done & (~trusted | (effort < _STEADY_EFFORT))]
                sums[afresh], squares[afresh], counts[afresh] = 0, 0, 0
                efforts[afresh] = min(effort + 1, _MOST_EFFORT)
        pending, round_number = torch.cat(unfinished).sort().values, round_number + 1
        if len(spent := pending[draws[pending] >= precision.max_draws]):
            raise out_of_draws(spent.tolist(), precision.max_draws)
    return Estimate(values, errors, draws)


def out_of_draws(stimuli: list[int], max_draws: int) -> ConvergenceError:
    named = ", ".join(map(str, stimuli[:20])) + (f" and {len(stimuli) - 20} more" if len(stimuli) > 20 else "")
    return ConvergenceError(
        f"Stimuli {named} did not reach the tolerance in {max_draws:,} draws each. Raise max_draws or the tolerance.",
        tuple(stimuli),
    )
