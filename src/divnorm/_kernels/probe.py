"""The cache of *traces*, the recorded operations of mechanisms' steps, and the test of whether one is still valid.

A step can depend on anything that Python can reach, so no list of attributes could tell that. Instead a user's step is
*probed* before every use: it runs without computing anything, which takes microseconds, while each call into torch is
logged. The log is the key to its trace.
"""

import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from divnorm._kernels import checks
from divnorm._kernels.reference import StepFunction, override_coupling
from divnorm._kernels.tracer import NotFusable, SideEffectError, TracedStep, check_elementwise, record_passes
from divnorm.devices import CPU

_CACHE_SIZE = 256
_REPEATS = 400  # This many probes must agree before a step is traced, to catch one that changes now and then.

_traces: dict[Hashable, TracedStep | NotFusable] = {}
# Equal traces become one object, so that they share their kernels and the checks of those kernels.
_intern = lru_cache(maxsize=_CACHE_SIZE)(TracedStep)


class KernelFailure(NotFusable):
    """The reason that a step runs in a Python loop: its kernel failed to compile, or disagreed with plain torch."""


class _StepSignature(NamedTuple):
    """What is needed to call a mechanism's step on dummy tensors, in order to record its operations.

    That is each state variable's value at rest, the number of parameters, how often units exchange values, and the
    dtype.
    """

    rest: tuple[float, ...]
    parameters: int
    couplings: int
    dtype: torch.dtype

    @property
    def states(self) -> int:
        """Return the number of state variables, plus one for each value that a unit receives from other units."""
        return len(self.rest) + self.couplings


class _ProbeLog(NamedTuple):
    """The torch calls that a mechanism's step made on dummy tensors, which are the key to its cached operations."""

    calls: tuple[Hashable, ...]
    hides_gradient: bool
    """Part of the step ran without gradients. That may be an `autograd.Function`, whose backward pass is not logged."""


def trace_step(
    step: StepFunction,
    rest: Sequence[float],
    parameters: int,
    dtype: torch.dtype,
    device: torch.device = CPU,
    *,
    couplings: int = 0,
    identity: Hashable = None,
) -> TracedStep | NotFusable:
    """Return the recorded operations from which a step's kernels are written, or the reason that it can have none.

    `rest` holds the initial value of each state variable, and `parameters` counts the parameters. The step must call
    `couple` exactly `couplings` times, and never on a value that depends on another such call in the same frame. Only
    divnorm's own steps have an `identity`, a key for all that the step depends on. Others are run on dummy tensors at
    every use, to see whether they have changed.
    """
    signature = _StepSignature(tuple(rest), parameters, couplings, dtype)
    traced = None if identity is None else _traces.get((identity, signature))
    if traced is None:
        if couplings:
            step = partial(_with_couplings_as_state, step, len(rest))
            device = CPU  # No other device has kernels for couplings.
        traced = _probe_and_trace(step, signature, device, may_be_random=identity is None)
        if identity is not None and isinstance(traced, TracedStep):
            _remember((identity, signature), traced)
    failure = checks.failure_of(traced)
    return traced if failure is None else KernelFailure(failure)


def _with_couplings_as_state(
    step: StepFunction, states: int, drive: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run a step whose units interact as if they did not, so that it can be recorded as elementwise operations.

    What each unit receives from `couple` is read from extra entries of `state`, after the first `states`. What it
    passes to `couple` is appended to the next state.
    """
    received = list(state[states:])
    sent = []

    def exchange(units: Tensor) -> Tensor:
        if not received:
            raise NotFusable("it couples its units more often than its class does")
        sent.append(units)
        return received.pop(0)

    with override_coupling(exchange):
        response, next_state = step(drive, state[:states], parameters)
    if received:
        raise NotFusable("it couples its units less often than its class does")
    return response, [*next_state, *sent]


def _probe_and_trace(
    step: StepFunction, signature: _StepSignature, device: torch.device, *, may_be_random: bool
) -> TracedStep | NotFusable:
    """Return a step's recorded forward and backward operations, or the reason that it can have no kernel.

    A quick run on dummy tensors logs the step's torch calls. The slow recording is cached under that log.
    """
    probe = partial(_probe, step, signature, device)
    try:
        log = _without_global_randomness(probe) if may_be_random else probe()
        key = log, torch.is_grad_enabled(), signature
        traced = _traces.get(key)
        if traced is None:
            _in_new_thread(partial(_check_constancy, step, signature, log))
        if traced is None or log.hides_gradient:
            traced = _in_new_thread(partial(_trace, step, signature))
            _remember(key, traced)
    except NotFusable as reason:
        return reason.with_traceback(None)
    except SideEffectError:
        raise
    except Exception as error:  # If the fault is the step's own, the loop will raise it again on real data.
        return NotFusable(f"it cannot run on single units ({error})")
    return traced


def _remember(key: Hashable, traced: TracedStep | NotFusable) -> None:
    if len(_traces) >= _CACHE_SIZE:
        _traces.clear()
    _traces[key] = traced


def _check_constancy(step: StepFunction, signature: _StepSignature, expected: _ProbeLog) -> None:
    """Raise `NotFusable` unless a step makes the `expected` torch calls in each of many runs on dummy CPU tensors.

    A kernel would freeze whatever the step did when it was recorded, on the CPU.
    """
    for repeat in range(_REPEATS):
        with torch.set_grad_enabled(repeat % 2 == 0):
            if _probe(step, signature, CPU).calls != expected.calls:
                raise NotFusable("it changes from call to call, or with the grad mode, the device or the thread")


def _trace(step: StepFunction, signature: _StepSignature) -> TracedStep | NotFusable:
    """Record a step's forward and backward operations, and return them or the reason that it can have no kernel.

    They are recorded twice and must agree, since no other check would notice a backward pass that varies.
    """
    try:
        first, second = (record_passes(step, signature.states, signature.parameters, signature.dtype) for _ in range(2))
    except NotFusable as reason:
        return reason.with_traceback(None)
    if repr(first) != repr(second):  # The text is compared because NaN differs from itself.
        return NotFusable("its gradient changes from call to call")
    return _intern(*first, signature.rest, signature.couplings)


def _in_new_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a new thread, which is free of the caller's no_grad, autocast, checkpointing and device."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, function).result()


def _probe(step: StepFunction, signature: _StepSignature, device: torch.device) -> _ProbeLog:
    """Call a mechanism's step on dummy tensors, and return the log of its torch calls, none of which is computed.

    It runs in the caller's thread, context and grad mode.
    """
    mode = _ProbeMode(signature.dtype, device)
    drive = mode.new_value()
    state = [mode.new_value() for _ in range(signature.states)]
    parameters = [mode.new_value() for _ in range(signature.parameters)]
    with mode:
        response, next_state = step(drive, state, parameters)
    return _ProbeLog((*mode.calls, mode.describe((response, *next_state))), mode.hides_gradient)


class _ProbeMode(TorchFunctionMode):
    """A torch function mode that logs each call, and returns a dummy tensor without computing anything."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype = dtype
        self.device = device
        self.calls: list[Hashable] = []
        self.labels: dict[int, tuple[int]] = {}
        self.started_with_grad = torch.is_grad_enabled()
        self.hides_gradient = False

    def new_value(self) -> Tensor:
        """Return a new dummy tensor, and give it the next number, by which the log of torch calls refers to it."""
        value = _placeholder(self.dtype, len(self.labels))
        self.labels[id(value)] = (len(self.labels),)
        return value

    def describe(self, operands: Any) -> tuple[Hashable, ...]:
        """Return how to log each operand of a torch call: as a dummy tensor's number, or as a constant's text."""
        return tuple([self.labels.get(id(x)) or _describe_constant(x) for x in operands])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = check_elementwise(func)
        if name in ("dtype", "device"):
            return getattr(self, name)
        if name == "_set_grad_enabled":
            return func(*args)
        if self.started_with_grad and not torch.is_grad_enabled():
            self.hides_gradient = True
        options = (*kwargs, *self.describe(kwargs.values())) if kwargs else ()
        self.calls.append((func, *self.describe(args), *options))
        return self.new_value()


@cache
def _placeholder(dtype: torch.dtype, number: int) -> Tensor:
    """Return a cached dummy tensor, a distinct one for each `number`, on which to call a mechanism's step.

    It is a real tensor, so any type checks in the step give the usual answers.
    """
    with torch.inference_mode(False):
        return torch.ones(2, dtype=dtype, device="cpu")


def _describe_constant(operand: Any) -> Hashable:
    """Return text that identifies a constant in a step, or raise `NotFusable` if it is a tensor or an array."""
    if isinstance(operand, Tensor):
        raise NotFusable("it uses a tensor that is not among its arguments")
    if isinstance(operand, torch.device):
        return "device"
    if isinstance(operand, np.ndarray | np.generic | list | tuple):
        if np.size(operand) != 1:
            raise NotFusable("it uses an array that is not among its arguments")
        return repr(np.asarray(operand).dtype), repr(np.asarray(operand).tolist())
    return repr(operand)


def _without_global_randomness(probe: Callable[[], _ProbeLog]) -> _ProbeLog:
    """Call `probe`, which runs a mechanism's step on dummy tensors, and return its log of torch calls.

    If the step draws from Python's or NumPy's global generator, rewind both and raise `NotFusable`, since a kernel
    would freeze the draw.
    """
    original = latest = _generator_states()
    for _ in range(3):  # Draws by another thread are unlikely to fall within every one of three probes.
        try:
            outcome: _ProbeLog | Exception = probe()
        except Exception as error:
            outcome = error
        previous = latest
        latest = _generator_states()
        if latest == previous:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
    python_state, numpy_state = original
    random.setstate(python_state)
    np.random.set_state(pickle.loads(numpy_state))
    raise NotFusable("it draws random numbers")


def _generator_states() -> tuple[Any, bytes]:
    """Return the states of Python's and NumPy's global generators, in a form that `==` can compare."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
