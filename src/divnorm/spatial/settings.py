"""A module that refuses assignments which would have no effect."""

from difflib import get_close_matches
from typing import Any, ClassVar

from torch import nn


class CheckedSettings(nn.Module):
    """A subclass names the settings that only its constructor may set, and those that can be assigned later."""

    _FIXED: ClassVar[tuple[str, ...]] = ()
    _ASSIGNABLE: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        kind, known = type(self).__name__, (*self._FIXED, *self._ASSIGNABLE)
        if name in self._FIXED and name in vars(self):
            raise AttributeError(f"A {kind} is built around its {name}, which cannot change. Make a new {kind}.")
        is_new = name not in known and not name.startswith("_") and not hasattr(self, name)
        if is_new and (meant := get_close_matches(name, known, 1, cutoff=0.75)):
            raise AttributeError(f"A {kind} has no setting called {name!r}. Did you mean {meant[0]!r}?")
        super().__setattr__(name, value)
