"""Finds the trace of a step, if the step does the same thing every time, whoever calls it."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache, partial
from typing import Any

import torch

from divnorm._kernels.probe import Behaviour, NotFusable, behaviour_of, without_global_draws
from divnorm._kernels.reference import StepFunction
from divnorm._kernels.simd import checks
from divnorm._kernels.trace import Pass, SideEffect, TracedStep, trace
from divnorm.devices import CPU

_MOST_PROGRAMS = 256
_REPEATS = 400  # probes that must agree before a step is traced, to find one that changes now and then

_programs: dict[Hashable, TracedStep | NotFusable] = {}


class KernelFailure(NotFusable):
    """The step was traced, but one of its kernels could not be compiled or differed from the loop."""


def program_for(
    step: StepFunction,
    rest: Sequence[float],
    parameters: int,
    dtype: torch.dtype,
    device: torch.device = CPU,
    *,
    identity: Hashable = None,
) -> TracedStep | NotFusable:
    """Return the traced step, or the reason that the kernels cannot run it.

    An `identity` stands for all that the step depends on, and spares it the probe after its first use. Only
    divnorm's own steps have one.
    """
    found = None if identity is None else _programs.get((identity, tuple(rest), dtype))
    if found is None:
        found = _probed(step, rest, parameters, dtype, device, may_draw=identity is None)
        if identity is not None and isinstance(found, TracedStep):
            _remember((identity, tuple(rest), dtype), found)
    failure = checks.failure_of(found)
    return found if failure is None else KernelFailure(failure)


def _probed(
    step: StepFunction,
    rest: Sequence[float],
    parameters: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    may_draw: bool,
) -> TracedStep | NotFusable:
    probe = partial(behaviour_of, step, len(rest), parameters, dtype)
    try:
        behaviour = without_global_draws(partial(probe, device)) if may_draw else probe(device)
        key = behaviour, torch.is_grad_enabled(), tuple(rest), dtype
        found = _programs.get(key)
        if found is None:
            _in_new_thread(_check_constancy, partial(probe, CPU), behaviour)
        if found is None or behaviour.hides_gradient:
            found = _traced(step, tuple(rest), parameters, dtype)
            _remember(key, found)
    except NotFusable as reason:
        return reason.with_traceback(None)
    except SideEffect:
        raise
    except Exception as error:  # if the fault is the step's own, the loop will raise it with real data
        return NotFusable(f"it cannot run on single units ({error})")
    return found


def _remember(key: Hashable, found: TracedStep | NotFusable) -> None:
    if len(_programs) >= _MOST_PROGRAMS:
        _programs.clear()
    _programs[key] = found


def _check_constancy(probe: Callable[[], Behaviour], expected: Behaviour) -> None:
    """A trace is made on the CPU, with gradients, in a thread of its own, and it stands for every frame."""
    for repeat in range(_REPEATS):
        with torch.set_grad_enabled(repeat % 2 == 0):
            if probe().log != expected.log:
                raise NotFusable("it changes from call to call, or with the grad mode, the device or the thread")


def _traced(
    step: StepFunction, rest: tuple[float, ...], parameters: int, dtype: torch.dtype
) -> TracedStep | NotFusable:
    try:
        first, second = _in_new_thread(lambda: [trace(step, len(rest), parameters, dtype) for _ in range(2)])
    except NotFusable as reason:
        return reason.with_traceback(None)
    if repr(first) != repr(second):
        return NotFusable("its gradient changes from call to call")
    return _interned(*first, rest)


def _in_new_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """A new thread is free of the caller's no_grad, autocast, checkpointing and default device."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, function, *arguments).result()


@lru_cache(maxsize=_MOST_PROGRAMS)
def _interned(forward: Pass, backward: Pass, rest: tuple[float, ...]) -> TracedStep:
    return TracedStep(forward, backward, rest)
