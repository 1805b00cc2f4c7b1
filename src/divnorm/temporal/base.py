"""What every module that works on sequences has in common."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

_State = TypeVar("_State")


@dataclass
class Carry:
    """Takes a state into one call of a module and out again, so that its hooks see plain tensors."""

    state: Any = None
    wanted: bool = True
    """Whether the call must leave its final state here."""


class Temporal(nn.Module):
    """A module whose `forward(sequence, *, carry=None)` takes [batch, time, ...]."""

    def stream(self, chunk: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The response to the next frames of a sequence, and the state to pass in with those that follow.

        A state of None is rest. A state carries gradients from chunk to chunk until it is `detach`ed.
        """
        carry = Carry(state)
        return self(chunk, carry=carry), carry.state


def detach(state: _State) -> _State:
    """The state of a layer or a network, cut off from the gradients of earlier frames."""
    if isinstance(state, Tensor):
        return state.detach()  # type: ignore[return-value]
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)(map(detach, state))  # type: ignore[return-value]
    return state


def check_sequence(sequence: Tensor) -> None:
    if not isinstance(sequence, Tensor):
        raise TypeError(f"Expected a tensor, not {type(sequence).__name__}. Convert it with torch.as_tensor.")
    if sequence.dim() < 2:
        raise ValueError(
            f"Expected a sequence of shape [batch, time, ...], not {list(sequence.shape)}. "
            "For a single time course, pass x[None]."
        )
