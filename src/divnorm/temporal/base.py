"""What every module that works on sequences has in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from divnorm.temporal import taps
from divnorm.temporal.carry import Carry


class Temporal(nn.Module):
    """A module whose `forward(sequence, *, carry=None)` takes [batch, time, ...]."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if taps.ACTIVE:
            return taps.through(self, super().__call__, *arguments, **options)
        return super().__call__(*arguments, **options)

    def stream(self, chunk: Tensor, state: Any = None) -> tuple[Any, Any]:
        """The response to the next frames of a sequence, and the state to pass in with those that follow.

        A state of None is rest. A state carries gradients from chunk to chunk until it is `detach`ed.
        """
        carry = Carry(state)
        return self(chunk, carry=carry), carry.state


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Dropout off and no gradients, for the length of the block. The model may be a plain function."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    if isinstance(model, nn.Module):
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def uncompiled(model: Any) -> Any:
    """The model inside a `torch.compile` wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


def check_sequence(sequence: Tensor) -> None:
    if not isinstance(sequence, Tensor):
        raise TypeError(f"Expected a tensor, not {type(sequence).__name__}. Convert it with torch.as_tensor.")
    if sequence.dim() < 2:
        raise ValueError(
            f"Expected a sequence of shape [batch, time, ...], not {list(sequence.shape)}. "
            "For a single time course, pass x[None]."
        )
