"""A module whose parameters stay in their ranges, and are read and set by their natural values."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from divnorm.arrays import as_tensor
from divnorm.compat import KeepsPrecision
from divnorm.scan import NotFusable
from divnorm.units.guards import Computed, looks_like_setting, names_in_code_of, suggestion
from divnorm.units.ranges import Numbers, Real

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
