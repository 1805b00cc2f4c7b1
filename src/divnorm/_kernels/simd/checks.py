"""Compares each kernel with plain torch before its first use, and remembers those that must not be used."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


class Trial(NamedTuple):
    """A small problem for one kernel."""

    draw: Callable[[torch.Generator], Tensors]
    fast: Callable[[Tensors], Tensors]
    plain: Callable[[Tensors], Tensors]


_ATTEMPTS = 3  # a threshold that rounding crosses by chance spoils one attempt, and a fault spoils them all
_NUDGE = 64  # in units of the last place

_passed: set[Hashable] = set()
_failures: dict[Hashable, str] = {}


def failure_of(family: Hashable) -> str | None:
    """Return why this family's kernels are not used, or None if none of them has failed."""
    return _failures.get(family)


def passes(family: Hashable, kernel: Hashable, make_trial: Callable[[], Trial]) -> bool:
    """Whether a kernel may be used. The first time, it must give what plain torch does in a trial.

    If it does not, or if it cannot be compiled, no kernel of its family is used again in this process.
    """
    if family in _failures:
        return False
    if kernel in _passed:
        return True
    try:
        reason = _disagreement(make_trial())
    except (MemoryError, torch.OutOfMemoryError):  # it may pass, so it must not be remembered
        raise
    except Exception as error:  # those of Numba, LLVM and Triton have no common base
        reason = f"its kernel could not be compiled or run ({type(error).__name__}: {error})"
    if reason is None:
        _passed.add(kernel)
    else:
        _failures[family] = reason
        logging.getLogger("divnorm").warning("A computation runs in plain torch, which is slower, because %s.", reason)
    return reason is None


def _disagreement(trial: Trial) -> str | None:
    draw, fast, plain = trial
    generator = torch.Generator().manual_seed(0)
    for _ in range(_ATTEMPTS):
        inputs = draw(generator)
        expected = plain(inputs)
        errors = _errors(fast(inputs), expected)
        limits = [0 if x is None else torch.finfo(x.dtype).eps ** 0.6 for x in expected]
        if any(error > limit for error, limit in zip(errors, limits, strict=True)):
            # An unstable step amplifies rounding, so a kernel may differ as much as plain torch does from itself.
            spreads = _errors(plain([_nudged(x, generator) for x in inputs]), expected)
            limits = [limit + 4 * spread for limit, spread in zip(limits, spreads, strict=True)]
        if all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            return None
    return f"its kernel differs from plain torch, by {max(errors):.1g} of a typical value"


def _errors(actual: Tensors, expected: Tensors) -> list[float]:
    return [0.0 if y is None else _error(x, y) for x, y in zip(actual, expected, strict=True)]


def _error(actual: Tensor | None, expected: Tensor) -> float:
    """Return the mean relative error. No element counts for more than 1, so a few near a kink weigh little."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    actual, expected = (x.detach().cpu().to(torch.promote_types(x.dtype, torch.float32)) for x in (actual, expected))
    sample = expected.flatten()[:: 1 + expected.numel() // 4096 | 1].abs()
    typical = sample[sample > 0].median().nan_to_num(0)
    errors = (actual - expected).abs_().div_(actual.abs() + expected.abs() + typical).nan_to_num_(1)
    is_equal = (actual == expected) | ~(actual.isfinite() | expected.isfinite())
    return float(errors.masked_fill_(is_equal, 0).sum()) / max(errors.numel(), 1)


def _nudged(values: Tensor | None, generator: torch.Generator) -> Tensor | None:
    if values is None:
        return None
    precision = torch.finfo(torch.promote_types(values.dtype, torch.float32)).eps
    return values * (1 + _NUDGE * precision * random_like(values, generator))


def random_like(like: Tensor, generator: torch.Generator, shape: Sequence[int] | None = None) -> Tensor:
    """Draw numbers between -1 and 1, with the type and the device of `like`, and by default with its shape."""
    values = torch.rand(like.shape if shape is None else shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.mul_(2).sub_(1).to(like.device, like.dtype)
