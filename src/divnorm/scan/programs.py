"""Keeps traced steps, and notices when a step has changed.

A step can depend on anything that Python can reach, so no list of attributes tells whether an old trace still
holds. Instead the step runs on stand-ins before every use, which takes microseconds, and what it did is the key.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from divnorm.scan.loop import Step
from divnorm.scan.trace import NotFusable, Pass, Program, trace

_MOST_PROGRAMS = 256
_NEEDS_TRACE: Any = []  # a log that holds this cannot be hashed, so it is never a key
_programs: dict[Hashable, Program | NotFusable] = {}


def program_for(step: Step, rest: Sequence[float], parameters: int, dtype: torch.dtype) -> Program | NotFusable:
    """The traced step, or the reason that there is none."""
    key = None
    with suppress(Exception), torch.enable_grad():  # a step that needs real tensors is traced each time
        key = _behaviour(step, len(rest), parameters, dtype), tuple(rest), dtype
    if key in _programs:
        return _programs[key]
    found: Program | NotFusable
    try:
        found = _interned(*trace(step, len(rest), parameters, dtype), tuple(rest))
    except NotFusable as reason:
        found = reason.with_traceback(None)
    if key is not None:
        if len(_programs) >= _MOST_PROGRAMS:
            _programs.clear()
        _programs[key] = found
    return found


@lru_cache(maxsize=_MOST_PROGRAMS)
def _interned(forward: Pass, backward: Pass, rest: tuple[float, ...]) -> Program:
    return Program(forward, backward, rest)


def _behaviour(step: Step, states: int, parameters: int, dtype: torch.dtype) -> Hashable:
    log: list[Hashable] = []
    first = _StandIn(log, dtype, "drive")
    others: Any = [first.after("input") for _ in range(states + parameters)]
    response, state = step(first, others[:states], others[states:])  # type: ignore[arg-type]
    first.after("output", response, *state)
    hash(behaviour := tuple(log))
    return behaviour


class _StandIn:
    """Takes a tensor's place, and logs what is done to it. No attribute may hide one of a tensor's methods."""

    device = torch.device("cpu")

    def __init__(self, log: list[Hashable], dtype: torch.dtype, origin: Hashable) -> None:
        self.entries, self.dtype, self.number = log, dtype, len(log)
        log.append(origin)

    def after(self, operation: Any, /, *operands: Any, **options: Any) -> "_StandIn":
        if not torch.is_grad_enabled():
            self.entries.append(_NEEDS_TRACE)  # this may be an autograd.Function, with a backward pass of its own
        names = map(_name, (self, *operands, *options.values()))
        return _StandIn(self.entries, self.dtype, (operation, *options, *names))

    def __getattr__(self, method: str) -> Callable[..., "_StandIn"]:
        if not callable(getattr(Tensor, method)):
            raise AttributeError(method)
        return partial(self.after, method)

    def __bool__(self) -> bool:
        self.entries.append(_NEEDS_TRACE)
        raise TypeError("A stand-in has no value.")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_StandIn":
        first = next(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, _StandIn))
        return first.after(function, *args, **(kwargs or {}))


def _name(operand: Any) -> Hashable:
    if isinstance(operand, _StandIn):
        return (operand.number,)
    if isinstance(operand, Tensor):
        return _NEEDS_TRACE  # it may be a constant, or somebody's parameter
    return repr(operand)


def _operator(name: str) -> Callable[..., _StandIn]:
    return lambda self, *operands: self.after(name, *operands)


for _stem in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    for _form in (_stem, f"r{_stem}", f"i{_stem}"):
        setattr(_StandIn, f"__{_form}__", _operator(_form))
for _form in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_StandIn, f"__{_form}__", _operator(_form))
