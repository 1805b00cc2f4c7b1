"""A module that refuses assignments which would have no effect."""

import math
from typing import Any, ClassVar

from torch import Tensor, nn

from divnorm.parameters import suggestion


class CheckedSettings(nn.Module):
    """A subclass names the settings that only its constructor may set, and those that can be assigned later."""

    _FIXED: ClassVar[tuple[str, ...]] = ()
    _ASSIGNABLE: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        kind, known = type(self).__name__, (*self._FIXED, *self._ASSIGNABLE)
        if name in self._FIXED and name in vars(self):
            raise AttributeError(f"A {kind} is built around its {name}, which cannot change. Make a new {kind}.")
        is_new = name not in known and not name.startswith("_") and not hasattr(self, name)
        if is_new and (question := suggestion(name, known)):
            raise AttributeError(f"A {kind} has no setting called {name!r}.{question}")
        super().__setattr__(name, value)


def positive_number(name: str, value: Any) -> float:
    """Check a setting that is a plain number, and so cannot be learned."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} cannot be learned. Give a plain number.")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return float(value)
