"""Pickles a user's mechanism with its code and with the values that this code reads, for a sweep's workers."""

import io
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle

from divnorm.training.fingerprint import Fingerprint, is_user_module

_CachedFunction = type(lru_cache(len))


def pickle_with_code(item: object, reached: Fingerprint) -> bytes:
    """Pickle an object together with the user's code and data that its fingerprint has `reached`.

    A sweep's worker thus runs the code as it was at the start, even if it cannot import it, or the file was edited.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in (sys.modules[name] for name in reached.modules - registered if name in sys.modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        file = io.BytesIO()
        _CodePickler(file, reached.names).dump(item)
        return file.getvalue()


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that also copies the user's modules and cached functions, which a worker would otherwise import.

    An imported module would have its file's values, and not those that a script has assigned, as in `config.GAIN = 2`.
    """

    def __init__(self, file: io.BytesIO, names: set[str]) -> None:
        """Write to `file`, and of each of the user's modules keep the members that have one of these `names`."""
        super().__init__(file)
        self._names = names

    def reducer_override(self, item: Any) -> Any:
        """Return the function that rebuilds an object, with its arguments and any state, as `__reduce__` would."""
        if type(item) is ModuleType and is_user_module(item.__name__) and "__getattr__" not in vars(item):
            # The members that the code does not read may be large, or impossible to pickle.
            members = {name: member for name, member in vars(item).items() if name in self._names}
            return ModuleType, (item.__name__,), members | {"__getattr__": partial(_import_member, item.__name__)}
        if isinstance(item, _CachedFunction) and is_user_module(item.__module__):
            return _with_cache, (item.__wrapped__, item.cache_parameters())
        return super().reducer_override(item)


def _import_member(module: str, name: str) -> Any:
    """Import a member that the copy of a module lacks, as when the user's code computes its name."""
    if name.startswith("__"):  # Libraries look for such names in any module that they meet.
        raise AttributeError(name)
    return getattr(import_module(module), name)


def _with_cache(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Return a function with a new, empty cache, which has these options of `lru_cache`."""
    return lru_cache(**options)(function)
