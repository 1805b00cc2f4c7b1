"""How a state gets into a call and out again."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

_State = TypeVar("_State")

Memories = dict[tuple[int, int, int], tuple[Tensor, ...]]
"""What the taps remember of a stream: its count of frames, and whatever else they keep."""


@dataclass
class Carry:
    """Takes a state into one call of a module and out again, so that its hooks see plain tensors."""

    state: Any = None
    keep_state: bool = True
    """Whether the call must leave its final state here."""
    may_overwrite: bool = False
    """Whether the caller has no more use for its input, so that the response can take that memory."""
    is_stream: bool = False
    """Whether the state comes from the user and goes back there, and so must hold what the taps remember."""
    wanted: InitVar[bool] = True  # SHIM
    __post_init__ = lambda self, wanted: wanted or setattr(self, "keep_state", False)  # noqa: E731  # SHIM


Carry.wanted = property(lambda x: x.keep_state, lambda x, y: setattr(x, "keep_state", y))  # type: ignore  # SHIM


class NetworkState(NamedTuple):
    layers: tuple[Any, ...]
    """The state of each mechanism or inner network, in order."""


def divide(carry: Carry, parts: int) -> list[Carry]:
    """One for each of a network's mechanisms or inner networks, holding its part of the state."""
    if carry.state is None:
        return [Carry(wanted=carry.wanted) for _ in range(parts)]
    if not isinstance(carry.state, NetworkState) or len(carry.state.layers) != parts:
        raise TypeError("The state must be one that this network's stream returned, or None.")
    return [Carry(state, carry.wanted) for state in carry.state.layers]


def detach(state: _State) -> _State:
    """The state of a layer or a network, cut off from the gradients of earlier frames."""
    return map_state(Tensor.detach, state)


def map_state(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)(map_state(change, part) for part in state)
    if isinstance(state, dict):
        return {key: map_state(change, part) for key, part in state.items()}
    if isinstance(state, list):
        return [map_state(change, part) for part in state]
    return change(state) if isinstance(state, Tensor) else state


def has_memories(state: Any) -> bool:
    return hasattr(state, "tap_memories")


def with_memories(state: Any, memories: Memories) -> Any:
    """Return the state with one more field, `tap_memories`, if there is anything to remember."""
    if not memories and not has_memories(state):
        return state
    if has_memories(state) or not hasattr(state, "_fields"):  # an inner stream's memories stay apart
        state = _Whole(state)
    return _rebuilt(type(state), *state, memories)


def split_memories(state: Any) -> tuple[Any, Memories]:
    """Undo `with_memories`."""
    if not has_memories(state):
        return state, {}
    plain = state.plain_type(*state[:-1])
    return plain.state if isinstance(plain, _Whole) else plain, state.tap_memories


class _Whole(NamedTuple):
    state: Any


@cache
def _remembering(kind: Any) -> Any:
    extended = cast(Any, namedtuple(kind.__name__, [*kind._fields, "tap_memories"]))
    extended.plain_type = kind
    extended.__reduce__ = lambda state: (_rebuilt, (kind, *state))
    return extended


def _rebuilt(kind: Any, *fields: Any) -> Any:
    return _remembering(kind)(*fields)
