"""A module whose parameters stay in their ranges, and are read and set by their natural values."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from divnorm.units.ranges import Numbers, Real


class RangedParameters(nn.Module):
    """Parameter `alpha` is stored as `raw_alpha`: a torch parameter if learned, and a buffer if fixed."""

    def __init__(
        self, parameters: dict[str, Real | Numbers], channels: int | None, learn: bool | Collection[str]
    ) -> None:
        super().__init__()
        learned = [learn] if isinstance(learn, str) else learn
        if isinstance(learned, bool):
            learned = list(parameters) if learned else []
        if unknown := set(learned) - set(parameters):
            raise ValueError(f"Cannot learn {sorted(unknown)}: the parameters are {list(parameters)}.")
        if channels is not None and not (isinstance(channels, Integral) and channels > 0):
            raise ValueError(f"channels must be a positive whole number or None, not {channels!r}.")

        self.channels = None if channels is None else int(channels)
        self.ranges: dict[str, type[Real]] = {}
        for name, given in parameters.items():
            if hasattr(self, name):
                raise ValueError(f"A parameter cannot be called {name!r}, which every mechanism already has.")
            declared = given if isinstance(given, Real) else Real(given)
            self.ranges[name] = type(declared)
            raw = torch.empty(() if channels is None else (channels,)).copy_(self._checked(name, declared.value))
            if name in learned:
                self.register_parameter(f"raw_{name}", nn.Parameter(raw))
            else:
                self.register_buffer(f"raw_{name}", raw)

    @property
    def learned(self) -> list[str]:
        """The names of the parameters that an optimizer is given."""
        return [name for name in self.ranges if f"raw_{name}" in self._parameters]

    def natural_values(self) -> dict[str, Tensor]:
        """Each parameter's value, as the equations use it."""
        return {name: kind.reflect(getattr(self, f"raw_{name}")) for name, kind in self.ranges.items()}

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that are not parameters, as saved with a model."""
        return {"channels": self.channels}

    def extra_repr(self) -> str:
        values = [
            f"{name}={float(x.detach().mean()):.3g}" for name, x in self.natural_values().items() if not x.is_meta
        ]
        return ", ".join(values + [f"{name}={x}" for name, x in self.settings().items() if x is not None])

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("ranges", ()):
            return self.ranges[name].reflect(getattr(self, f"raw_{name}"))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("ranges", ()):
            if isinstance(value, nn.Parameter) and value is not getattr(self, f"raw_{name}"):
                raise TypeError(f"Assigning to {name} copies a value. To share or replace it, assign to raw_{name}.")
            with torch.no_grad():
                getattr(self, f"raw_{name}").copy_(self._checked(name, value))
        else:
            super().__setattr__(name, value)

    def _checked(self, name: str, value: Numbers) -> Tensor:
        numbers = torch.as_tensor(
            value.detach() if isinstance(value, Tensor) else value, dtype=torch.float64, device="cpu"
        )
        if numbers.shape not in ((), (self.channels,)):
            raise ValueError(
                f"{name} has shape {list(numbers.shape)}, but the layer has channels={self.channels}. "
                "Give one number, or one for each channel together with channels=N."
            )
        if not self.ranges[name].contains(numbers).all():
            raise ValueError(f"{name} must be {self.ranges[name].description}, not {numbers.tolist()}.")
        return numbers
