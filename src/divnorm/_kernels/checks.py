"""The comparison of each kernel with plain torch before its first use, and the record of those that failed."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OptionalTensors = Sequence[Tensor | None]

_ATTEMPTS = 3  # Rounding may cross a threshold in one attempt, but a faulty kernel fails them all.
_PERTURBATION = 64  # This is in units of the last place.

_passed: set[Hashable] = set()
_failures: dict[Hashable, str] = {}


class KernelTrial(NamedTuple):
    """A small test problem: a way to draw inputs, and the kernel and the plain torch code that must agree on them."""

    draw_inputs: Callable[[torch.Generator], OptionalTensors]
    kernel: Callable[[OptionalTensors], OptionalTensors]
    reference: Callable[[OptionalTensors], OptionalTensors]


def failure_of(family: Hashable) -> str | None:
    """Return why the kernels with the key `family`, such as all those of one step, were given up, or else None."""
    return _failures.get(family)


def passes(family: Hashable, kernel: Hashable, make_trial: Callable[[], KernelTrial]) -> bool:
    """Return whether a kernel may be used.

    The first time, it must agree with plain torch on a small test problem. If it does not, or if it cannot be compiled,
    no kernel with the same key `family` is used again in this process.
    """
    if family in _failures:
        return False
    if kernel in _passed:
        return True
    try:
        reason = _disagreement(make_trial())
    except (MemoryError, torch.OutOfMemoryError):  # Memory may be free next time, so this is not remembered.
        raise
    except Exception as error:  # The errors of Numba, LLVM and Triton have no common base class.
        reason = f"its kernel could not be compiled or run ({type(error).__name__}: {error})"
    if reason is None:
        _passed.add(kernel)
    else:
        _failures[family] = reason
        logging.getLogger("divnorm").warning("A computation runs in plain torch, which is slower, because %s.", reason)
    return reason is None


def random_like(like: Tensor, generator: torch.Generator, shape: Sequence[int] | None = None) -> Tensor:
    """Draw numbers between -1 and 1, with the dtype and the device of `like`, and by default with its shape."""
    values = torch.rand(like.shape if shape is None else shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.mul_(2).sub_(1).to(like.device, like.dtype)


def _disagreement(trial: KernelTrial) -> str | None:
    """Run a kernel and plain torch on a test problem, and describe how they differ. Return None if they agree."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(_ATTEMPTS):
        inputs = trial.draw_inputs(generator)
        expected = trial.reference(inputs)
        errors = _errors(trial.kernel(inputs), expected)
        limits = [0 if x is None else torch.finfo(x.dtype).eps ** 0.6 for x in expected]
        if any(error > limit for error, limit in zip(errors, limits, strict=True)):
            # An unstable step amplifies rounding, so a kernel may differ as much as plain torch does from itself.
            spreads = _errors(trial.reference([_perturb(x, generator) for x in inputs]), expected)
            limits = [limit + 4 * spread for limit, spread in zip(limits, spreads, strict=True)]
        if all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            return None
    return f"its kernel differs from plain torch, by {max(errors):.1g} of a typical value"


def _errors(actual: OptionalTensors, expected: OptionalTensors) -> list[float]:
    return [0.0 if y is None else _relative_error(x, y) for x, y in zip(actual, expected, strict=True)]


def _relative_error(actual: Tensor | None, expected: Tensor) -> float:
    """Return the mean relative error of `actual` against `expected`.

    No element counts for more than 1, so a few that rounding has put on the other side of a threshold weigh little.
    """
    if actual is None or actual.shape != expected.shape:
        return math.inf
    actual, expected = (x.detach().cpu().to(torch.promote_types(x.dtype, torch.float32)) for x in (actual, expected))
    odd_stride = (1 + expected.numel() // 4096) | 1
    magnitudes = expected.flatten()[::odd_stride].abs()
    typical = magnitudes[magnitudes > 0].median().nan_to_num(0)
    errors = (actual - expected).abs_().div_(actual.abs() + expected.abs() + typical).nan_to_num_(1)
    is_equal = (actual == expected) | ~(actual.isfinite() | expected.isfinite())
    return float(errors.masked_fill_(is_equal, 0).sum()) / max(errors.numel(), 1)


def _perturb(values: Tensor | None, generator: torch.Generator) -> Tensor | None:
    """Return a copy of a tensor with its last few bits changed at random."""
    if values is None:
        return None
    precision = torch.finfo(torch.promote_types(values.dtype, torch.float32)).eps
    return values * (1 + _PERTURBATION * precision * random_like(values, generator))
