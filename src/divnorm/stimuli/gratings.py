"""Sinusoidal gratings in circular apertures, on mid-grey."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grating:
    """A grating in the middle of a square image. Lengths are in pixels, and angles in degrees."""

    size: int = 21
    frequency: float = 0.25
    """In cycles per pixel, under 0.5."""
    orientation: float = 0.0
    """Of the stripes, anticlockwise from vertical."""
    contrast: float = 1.0
    """Michelson's."""
    phase: float = 0.0
    """At 0 the middle is bright."""
    diameter: float = math.inf
    hole: float = 0.0
    """The inner diameter, for an annulus."""

    def __post_init__(self) -> None:
        if not self.size >= 1 or self.size % 1 != 0:
            raise ValueError(f"A grating's size must be a whole number of pixels, not {self.size}.")
        if not 0 <= self.frequency < 0.5:
            raise ValueError(
                f"A grating's frequency is in cycles per pixel, and must be from 0 to under 0.5 or it would alias, "
                f"not {self.frequency}. For cycles per image, divide by the size."
            )
        if not 0 <= self.contrast <= 1:
            raise ValueError(f"A grating's contrast must be from 0 to 1, not {self.contrast}.")
        if not (math.isfinite(self.orientation) and math.isfinite(self.phase)):
            raise ValueError(f"Orientation and phase must be finite, not {self.orientation} and {self.phase}.")
        if not (math.isfinite(self.hole) and 0 <= self.hole <= self.diameter):
            raise ValueError(
                f"A grating's diameter must be at least that of its hole, and that at least 0, not {self.diameter} "
                f"and {self.hole}."
            )

    def modulation(self) -> Tensor:
        """Its departure from grey, from -1 to 1. An aperture's edge is smoothed over one pixel."""
        offsets = torch.arange(self.size, dtype=torch.float64) - (self.size - 1) / 2
        x, y, angle = offsets, -offsets[:, None], math.radians(self.orientation)
        across = x * math.cos(angle) + y * math.sin(angle)
        wave = torch.cos(2 * math.pi * self.frequency * across + math.radians(self.phase))
        outer, inner = (((d + 1) / 2 - x.hypot(y)).clamp(0, min(d, 1)) for d in (self.diameter, self.hole))
        return self.contrast * wave * (outer - inner).clamp_min(0)


def display(*gratings: Grating) -> Tensor:
    """The image of some gratings added together, from 0 to 1."""
    if len(sizes := {grating.size for grating in gratings}) != 1:
        raise ValueError(f"A display needs one or more gratings of the same size, not of sizes {sorted(sizes)}.")
    total = torch.stack([grating.modulation() for grating in gratings]).sum(0)
    if not total.abs().max() <= 1 + 1e-9:
        raise ValueError("These gratings leave the range of the display. Contrasts run from 0 to 1, and add up.")
    return (0.5 + 0.5 * total).clamp(0, 1).float()
