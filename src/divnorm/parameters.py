"""Parameters that stay in their ranges, and the checks of a layer's settings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from inspect import unwrap
from numbers import Integral, Number
from types import CodeType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from divnorm._kernels import NotFusable, Reach
from divnorm._kernels.compat import KeepsPrecision
from divnorm.devices import as_tensor

Numbers = float | Sequence[float] | Tensor
"""One number, or one for each channel."""


@dataclass
class Real:
    """A parameter that may be any number, with its initial value."""

    value: Numbers
    description = "finite"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return value.isfinite()

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        return raw


class Fraction(Real):
    """A parameter that stays between 0 and 1, ends included."""

    description = "between 0 and 1"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return (value >= 0) & (value <= 1)

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        folded = raw.remainder(2)
        return folded.where(folded <= 1, 2 - folded)


_SMALLEST = 1e-6  # its reciprocal squared is far from overflow in float32


class Positive(Real):
    """A parameter that stays above 0."""

    description = f"positive (at least {_SMALLEST})"

    @staticmethod
    def contains(value: Tensor) -> Tensor:
        return (value.float() >= _SMALLEST) & value.isfinite()

    @staticmethod
    def reflect(raw: Tensor) -> Tensor:
        return torch.where(raw >= _SMALLEST, raw, 2 * _SMALLEST - raw)


def safe_power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """A power of a base that is not negative, with a gradient of zero at zero where a root's is infinite."""
    is_fixed = isinstance(exponent, int | float)
    if is_fixed and exponent >= 1:
        return base if exponent == 1 else base**exponent
    silent = base == 0
    safe = base.masked_fill(silent, 1)
    if is_fixed:
        return (safe.sqrt() if exponent == 0.5 else safe**exponent).masked_fill(silent, 0)
    return (safe.log() * exponent).exp().masked_fill(silent, 0)


power = safe_power  # SHIM


def checked_reach(name: str, reach: Reach) -> Reach:
    if reach != "all" and not (isinstance(reach, Integral) and reach > 0 and reach % 2):
        raise ValueError(f"{name} must be an odd number of units or 'all', not {reach!r}.")
    return reach if reach == "all" else int(reach)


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


_MOST_SHOWN = 6  # values of one parameter in a repr


class _Stepping(NamedTuple):
    layer: nn.Module
    is_probe: bool


_stepping: ContextVar[_Stepping | None] = ContextVar("stepping", default=None)


class RangedParameters(KeepsPrecision):
    """Parameter `alpha` is stored as `raw_alpha`: a torch parameter if learned, and a buffer if fixed."""

    _is_common_base = True
    _fixed_settings: tuple[str, ...] = ("channels",)

    def __init__(
        self, parameters: dict[str, Real | Numbers], channels: int | None, learn: bool | Collection[str]
    ) -> None:
        super().__init__()
        learned = learned_names(learn, list(parameters))
        if channels is not None and not (isinstance(channels, Integral) and channels > 0):
            raise ValueError(f"channels must be a positive whole number or None, not {channels!r}.")

        self.channels = None if channels is None else int(channels)
        self.ranges: dict[str, type[Real]] = {}
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        for name, given in parameters.items():
            if hasattr(self, name):
                raise ValueError(f"A parameter cannot be called {name!r}, which every mechanism already has.")
            declared = given if isinstance(given, Real) else Real(given)
            self.ranges[name] = type(declared)
            raw = torch.empty(() if channels is None else (channels,), dtype=dtype)
            raw.copy_(self._checked(name, declared.value))
            if name in learned:
                self.register_parameter(f"raw_{name}", nn.Parameter(raw))
            else:
                self.register_buffer(f"raw_{name}", raw)

    @property
    def learned(self) -> list[str]:
        """The names of the parameters that an optimizer is given."""
        fixed = dict(self.named_buffers(recurse=False))
        return [name for name in self.ranges if f"raw_{name}" not in fixed]

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("divnorm.")

    def natural_values(self) -> dict[str, Tensor]:
        """Each parameter's value, as the equations use it."""
        return {name: self._natural(name) for name in self.ranges}

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that are not parameters, as saved with a model."""
        return {"channels": self.channels}

    def _checked_setting(self, name: str, value: Any) -> Any:
        """Return the value to store for an attribute, or refuse it. Constructors and assignments both come here."""
        if name in self._fixed_settings and value != vars(self).get(name, value):
            raise AttributeError(f"{name} sets the shape of the parameters, so it cannot change. Make a new layer.")
        return value

    def extra_repr(self) -> str:
        values = [f"{name}={_shown(x)}" for name, x in self.natural_values().items() if not x.is_meta]
        return ", ".join(values + [f"{name}={x}" for name, x in self.settings().items() if x is not None])

    @contextmanager
    def _running_step(self, *, is_probe: bool) -> Iterator[None]:
        """Within the block, a step cannot read a parameter from `self`, and a probe of it can assign nothing."""
        if torch.compiler.is_compiling():
            yield
            return
        token = _stepping.set(_Stepping(self, is_probe))
        try:
            yield
        finally:
            _stepping.reset(token)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("ranges", ()):
            return super().__getattr__(name)
        if torch.compiler.is_compiling():
            return self._natural(name)
        if (now := _stepping.get()) and now.layer is self:
            # It is not aligned with the channels, and would broadcast along the wrong axis.
            raise TypeError(f"{type(self).__name__}.step reads self.{name}. Use p.{name}.")
        value = self._natural(name)
        is_computed = type(value) is Tensor and value is not getattr(self, f"raw_{name}")
        return value.as_subclass(Computed) if is_computed else value

    def __setattr__(self, name: str, value: Any) -> None:
        if not torch.compiler.is_compiling() and (now := _stepping.get()) and now.is_probe:
            raise NotFusable(f"it assigns to the attribute {name}")
        if name in self.__dict__.get("ranges", ()):
            if isinstance(value, nn.Parameter) and value is not getattr(self, f"raw_{name}"):
                raise TypeError(f"Assigning to {name} copies a value. To share or replace it, assign to raw_{name}.")
            with torch.no_grad():
                getattr(self, f"raw_{name}").copy_(self._checked(name, value))
            return
        if "ranges" in self.__dict__ and not name.startswith(("_", "raw_")) and not hasattr(self, name):
            self._check_new_attribute(name, value)
        super().__setattr__(name, self._checked_setting(name, value))

    def _check_new_attribute(self, name: str, value: object) -> None:
        """Refuse a number that nothing will read, and whatever has nearly the name of a setting."""
        named = names_in_code_of(cast(Any, type(self)))
        if name in named or name == "channel_dim":
            return
        known = [*self.ranges, *(x for x in vars(self) if not x.startswith("_") and x not in ("ranges", "training"))]
        hint = suggestion(name, known)
        # A user's class that computes the names of its attributes may read any.
        is_open = not self._is_built_in and not named.isdisjoint(("getattr", "setattr", "vars"))
        if name == "learn" or (not is_open and (hint or looks_like_setting(value))):
            raise AttributeError(
                f"{type(self).__name__} has no setting {name!r}, so assigning to it would do nothing.{hint} "
                f"It has {', '.join(known)}. A subclass can add others in its __init__."
            )

    def _natural(self, name: str) -> Tensor:
        raw = getattr(self, f"raw_{name}")
        if raw.itemsize < 4:
            raise TypeError(f"raw_{name} is in {raw.dtype}, which rounds a slow decay to none. Keep it in float32.")
        return self.ranges[name].reflect(raw)

    def _checked(self, name: str, value: Numbers) -> Tensor:
        numbers = as_tensor(value, device="cpu").detach().double()
        if numbers.shape not in ((), (self.channels,)):
            raise ValueError(
                f"{name} has shape {list(numbers.shape)}, but the layer has channels={self.channels}. "
                "Give one number, or one for each channel together with channels=N."
            )
        if not self.ranges[name].contains(numbers).all():
            raise ValueError(f"{name} must be {self.ranges[name].description}, not {numbers.tolist()}.")
        return numbers


def learned_names(learn: bool | Collection[str], names: list[str]) -> list[str]:
    """Return those of the parameters' names that the option `learn` chooses."""
    if isinstance(learn, bool | np.bool_):
        return names if learn else []
    if not isinstance(learn, Collection) or isinstance(learn, Mapping):
        raise TypeError(f"learn must be True, False or a list of some of {names}, not {learn!r}.")
    chosen = [learn] if isinstance(learn, str) else list(learn)
    unknown = [name for name in chosen if name not in names]
    if unknown:
        raise ValueError(f"Cannot learn {unknown}: the parameters are {names}.")
    return chosen


def _shown(values: Tensor) -> str:
    """Give one number if all channels have the same, and otherwise each of them or their range."""
    numbers = values.detach().flatten().tolist()
    if len(set(numbers)) == 1:
        return f"{numbers[0]:.6g}"
    if len(numbers) <= _MOST_SHOWN:
        return f"[{', '.join(f'{x:.6g}' for x in numbers)}]"
    return f"[{len(numbers)} values from {min(numbers):.6g} to {max(numbers):.6g}]"
