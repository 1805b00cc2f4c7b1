"""Puts hooks on other people's modules, for as long as any thread needs them.

The hooks hold nothing. What they do depends on the context of the thread or task that calls the module.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Install = Callable[[nn.Module], Callable[[], None]]
"""Changes a module, and returns the function that undoes the change."""

_lock = threading.RLock()
_users: Counter[tuple[nn.Module, Install]] = Counter()
_undo: dict[tuple[nn.Module, Install], Callable[[], None]] = {}


def is_ours(hook: object) -> bool:
    """Return whether a hook, or a replacement of `forward`, is divnorm's own."""
    return getattr(hook, "__module__", None) == "divnorm.temporal.taps"


@contextmanager
def installed(module: nn.Module, install: Install) -> Iterator[None]:
    """Within the block, the module has this change. It is made once, however many blocks overlap."""
    key = module, install
    with _lock:
        if key not in _undo:
            _undo[key] = install(module)
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _undo.pop(key)()


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that run before and after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
