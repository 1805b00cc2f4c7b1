"""Catches the ways in which a layer's setting could be given and then have no effect."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import cache
from inspect import unwrap
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn


def suggestion(name: str, known: Collection[str]) -> str:
    """Return a question about the nearest known name, or nothing if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name.lower(), known, 1, 0.75))


@cache
def names_in_code_of(kind: Any) -> set[str]:
    """Return the attributes and the keywords that a layer's class uses, leaving out the bases of all layers."""
    common = next(base for base in kind.__mro__ if "_is_common_base" in vars(base))
    bases = [base for base in kind.__mro__ if not issubclass(common, base)]
    names: set[str] = set()
    for member in (member for base in bases for member in vars(base).values()):
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if hasattr(function, "__code__"):
            names.update(_names_in_code(unwrap(function).__code__))
    return names


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
        else:
            yield from (x for x in (constant if isinstance(constant, tuple) else [constant]) if isinstance(x, str))


def looks_like_setting(value: object) -> bool:
    """Whether this is a number, a truth value or an array. Other libraries hang other things on modules."""
    if isinstance(value, list | tuple):
        return all(map(looks_like_setting, value))
    return isinstance(value, Number | np.generic | np.ndarray | Tensor) and not isinstance(value, nn.Parameter)


def checked_flag(name: str, value: Any) -> bool:
    """Refuse what is neither true nor false, such as the text "False"."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


_READ_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Computed(Tensor):
    """A parameter's value, which is computed at each reading. It refuses a change in place, which would be lost."""

    # These give a new tensor, which Python then assigns to the parameter.
    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self + other

    def __isub__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self - other

    def __imul__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self * other

    def __itruediv__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self / other

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            raise TypeError(
                "This value is computed from a raw parameter, so a change in place would be lost. Assign to it, as "
                "in layer.alpha = 0.9, or use the raw one, as in layer.raw_alpha.requires_grad_(False)."
            )
        plain_types = tuple(Tensor if issubclass(kind, cls) else kind for kind in types)
        result = Tensor.__torch_function__(func, plain_types, args, kwargs)
        return result.as_subclass(cls) if func == _READ_DATA else result
