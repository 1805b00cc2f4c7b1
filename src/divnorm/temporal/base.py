"""What every module that works on sequences has in common."""

from typing import Any

from torch import Tensor, nn

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry, has_memories


class Temporal(nn.Module):
    """A module whose `forward(sequence, *, carry=None)` takes [batch, time, ...]."""

    runs_own_taps = True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            if taps.OPEN or has_memories(getattr(options.get("carry"), "state", None)):
                return taps.through(self, super().__call__, *arguments, **options)
            return super().__call__(*arguments, **options)
        except TypeError as error:
            if "unexpected keyword argument 'carry'" not in str(error):
                raise
            raise TypeError(
                f"{type(self).__name__} cannot stream or be part of a network, since its forward does not pass the "
                "state on. Write forward(self, x, **options), and call super().forward(x, **options)."
            ) from None

    def stream(self, chunk: Tensor, state: Any = None) -> tuple[Any, Any]:
        """The response to the next frames of a sequence, and the state to pass in with those that follow.

        A state of None is rest. A state carries gradients from chunk to chunk until it is `detach`ed.
        """
        carry = Carry(state, is_stream=True)
        return self(chunk, carry=carry), carry.state


def check_sequence(sequence: Tensor) -> None:
    if not isinstance(sequence, Tensor):
        raise TypeError(f"Expected a tensor, not {type(sequence).__name__}. Convert it with torch.as_tensor.")
    if sequence.dim() < 2:
        raise ValueError(
            f"Expected a sequence of shape [batch, time, ...], not {list(sequence.shape)}. "
            "For a single time course, pass x[None]."
        )
