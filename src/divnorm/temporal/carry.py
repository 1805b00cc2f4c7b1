"""How a state gets into a call and out again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

_State = TypeVar("_State")


@dataclass
class Carry:
    """Takes a state into one call of a module and out again, so that its hooks see plain tensors."""

    state: Any = None
    wanted: bool = True
    """Whether the call must leave its final state here."""
    may_overwrite: bool = False
    """Whether the caller has no more use for its input, so that the response can take that memory."""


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
    return change(state) if isinstance(state, Tensor) else state
