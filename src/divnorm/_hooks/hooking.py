"""Puts hooks on other people's modules, for as long as any thread needs them.

The hooks hold nothing. What they do depends on the context of the thread or task that calls the module.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from divnorm._kernels import compat

Install = Callable[[Any], Callable[[], None]]
"""Changes a module, and returns the function that undoes the change."""

_lock = threading.RLock()
_users: Counter[tuple[object, Install]] = Counter()
_undo: dict[tuple[object, Install], Callable[[], None]] = {}


def is_ours(hook: object) -> bool:
    """Return whether a hook, or a replacement of `forward`, is divnorm's own."""
    return getattr(hook, "__module__", None) == "divnorm._hooks.taps"


@contextmanager
def installed(module: object, install: Install) -> Iterator[None]:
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


def without_compiler() -> AbstractContextManager[None]:
    """Within the block, compiled parts of a model run as plain Python. Code compiled earlier would skip new hooks."""
    is_needed = compat.compiler_is_loaded() and not torch.compiler.is_compiling()
    return installed(torch.compiler, _force_eager) if is_needed else nullcontext()


def _force_eager(compiler: Any) -> Callable[[], None]:
    stack = ExitStack()
    stack.enter_context(compiler.set_stance("force_eager"))
    return stack.close
