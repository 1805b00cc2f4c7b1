"""Where attention is directed, and the normalization model of attention (Reynolds & Heeger 2009)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from divnorm.devices import as_tensor
from divnorm.spatial.settings import CheckedSettings, positive_number


@dataclass(frozen=True)
class Cue:
    """A Gaussian field about a place, an orientation, or both. It is flat along whatever is left out."""

    x: float | None = None
    """In pixels from the left."""
    y: float | None = None
    """In pixels from the top."""
    width: float = 12.0
    """Its standard deviation in pixels."""
    orientation: float | None = None
    """In degrees anticlockwise from vertical."""
    tuning: float = 20.0
    """Its standard deviation in degrees."""
    strength: float = 1.0
    """Its peak."""

    def __post_init__(self) -> None:
        numbers = [x for x in vars(self).values() if x is not None]
        if not (all(map(math.isfinite, numbers)) and self.width > 0 and self.tuning > 0 and self.strength >= 0):
            raise ValueError(f"A cue takes finite numbers, a positive width and tuning, and a strength from 0: {self}.")

    def field(self, orientations: Any, y: Any, x: Any) -> Tensor:
        """Its values on a grid, as [orientations, y, x]."""

        def bell(values: Any, centre: float | None, deviation: float, period: float | None = None) -> Tensor:
            offset = as_tensor(values, torch.float32) - (centre or 0)
            offset = offset if period is None else (offset + period / 2) % period - period / 2
            return torch.ones_like(offset) if centre is None else (-0.5 * (offset / deviation).square()).exp()

        place = bell(y, self.y, self.width)[:, None] * bell(x, self.x, self.width)
        return self.strength * bell(orientations, self.orientation, self.tuning, 180)[:, None, None] * place

    def seen_from(self, left: float, top: float, scale: float = 1.0) -> Self:
        """The same cue, in a part of the image that begins there, and is then resized by `scale`."""
        x, y = (
            None if own is None else (own - start + 0.5) * scale - 0.5 for own, start in ((self.x, left), (self.y, top))
        )
        return replace(self, x=x, y=y, width=self.width * scale)


Cues = Cue | Sequence[Cue] | None


def as_cue_list(cues: Any) -> list[Cue]:
    every = [] if cues is None else list(cues) if isinstance(cues, list | tuple) else [cues]
    if not all(isinstance(cue, Cue) for cue in every):
        raise TypeError(f"Give a dn.Cue or a list of them, as in dn.Cue(x=40, y=25), not {cues!r}.")
    return every


def sum_of(cues: list[Cue], orientations: Any, y: Any, x: Any) -> Tensor:
    return sum((cue.field(orientations, y, x) for cue in cues), torch.zeros((), dtype=torch.float32))


class ReynoldsHeeger(CheckedSettings):
    """R = A E / (s * (A E) + σ), where E = e * stimulus, and A = 1 + attention.

    A stimulus is [..., orientations, y, x], with orientations spread evenly over 180°. An axis of length 1 is not
    pooled over. The kernels e and s are Gaussians of unit sum, and the stimulus is zero past its edges.

    Args:
        excitatory, suppressive: The standard deviations of e and s over space, in pixels.
        excitatory_tuning, suppressive_tuning: Those over orientation, in degrees.
        sigma: σ.
    """

    _ASSIGNABLE = ("excitatory", "suppressive", "excitatory_tuning", "suppressive_tuning", "sigma")

    def __init__(
        self,
        excitatory: float = 5.0,
        suppressive: float = 20.0,
        *,
        excitatory_tuning: float = 30.0,
        suppressive_tuning: float = 180.0,
        sigma: float = 1e-6,
    ) -> None:
        super().__init__()
        self.excitatory, self.suppressive, self.sigma = excitatory, suppressive, sigma
        self.excitatory_tuning, self.suppressive_tuning = excitatory_tuning, suppressive_tuning

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, positive_number(name, value) if name in self._ASSIGNABLE else value)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as saved with a model."""
        return {name: getattr(self, name) for name in self._ASSIGNABLE}

    def forward(self, stimulus: Any, cue: Cues | Tensor = None) -> Tensor:
        """The responses, in the stimulus's shape. Attention is a cue, or any field that broadcasts against it."""
        given = as_tensor(stimulus)
        if given.dim() < 3 or not given.is_floating_point() or not ((given >= 0) & given.isfinite()).all():
            raise ValueError("The stimulus must be [..., orientations, y, x], in floats from 0 up, such as contrasts.")
        drive = given.to(torch.promote_types(given.dtype, torch.float32))  # half precision cannot hold σ
        count, height, width = drive.shape[-3:]
        if isinstance(cue, Cue | list | tuple | None):
            cue = sum_of(as_cue_list(cue), [180 * i / count for i in range(count)], range(height), range(width))
        gain = 1 + as_tensor(cue).to(drive)
        if not ((gain >= 0) & gain.isfinite()).all():
            raise ValueError("A field of attention must be finite and at least -1, since A = 1 + attention.")
        drive = _pooled(drive, self.excitatory, self.excitatory_tuning) * gain
        return (drive / (_pooled(drive, self.suppressive, self.suppressive_tuning) + self.sigma)).to(given.dtype)


def _pooled(drive: Tensor, width: float, tuning: float) -> Tensor:
    """By Fourier transforms in float64, since their rounding must stay far below σ."""
    from scipy.fft import next_fast_len

    pooled = drive.double()
    for axis, deviation in (-3, tuning * drive.shape[-3] / 180), (-2, width), (-1, width):
        if (length := drive.shape[axis]) > 1:
            reach = math.ceil(7 * deviation)
            period = length if axis == -3 else next_fast_len(max(length, reach + 1) + reach, real=True)
            steps = torch.arange(period, dtype=torch.float64, device=drive.device)
            kernel = (-0.5 * (steps.minimum(period - steps) / deviation).square()).softmax(0)
            spectrum = torch.fft.rfft(pooled.movedim(axis, -1), period) * torch.fft.rfft(kernel).real
            pooled = torch.fft.irfft(spectrum, period)[..., :length].movedim(-1, axis)
    return pooled.clamp_min(0).to(drive.dtype)


listed = as_cue_list  # SHIM
