"""Sinusoidal gratings in circular apertures, on mid-grey."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divnorm.devices import as_tensor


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


FREQUENCY = 0.25  # cycles per pixel
SEARCH_SPACING, SEARCH_SIDE = 8, 7
"""Pixels between the items of a search array, and how many along each side can be the target."""
_RINGS = 2  # of items around those, since the edge of an array stands out too
_TEXTURE_SIZE = 96


def gabor(
    size: int,
    x: Tensor | float,
    y: Tensor | float,
    width: float,
    *,
    orientation: Tensor | float = 0,
    phase: Tensor | float = 0,
) -> Tensor:
    """Departures from grey [..., size, size], at 0.25 cycle/px. Angles are in degrees, and tensors broadcast."""
    x, y, angle, phase = (as_tensor(value, torch.float32)[..., None, None] for value in (x, y, orientation, phase))
    right, up, angle = torch.arange(size) - x, y - torch.arange(size)[:, None], angle.deg2rad()
    carrier = torch.cos(2 * math.pi * FREQUENCY * (right * angle.cos() + up * angle.sin()) + phase.deg2rad())
    return carrier * (-0.5 * (right / width).square()).exp() * (-0.5 * (up / width).square()).exp()


class SearchDisplay(NamedTuple):
    image: Tensor
    places: Tensor
    """[49, 2]: the x and y of the items that could have been the target."""
    target: int
    """Its row in `places`."""


def search_display(difference: float, rng: np.random.Generator, *, target: float | None = None) -> SearchDisplay:
    """Gabor patches on a jittered grid, with one turned by `difference` degrees. Phases and contrasts are random.

    If the `target`'s orientation is given, each distractor is instead 1, 2 or 3 times `difference` from that, so
    that none is unique.
    """
    side = SEARCH_SIDE + 2 * _RINGS
    grid = np.stack(np.meshgrid(*[np.arange(side)] * 2), -1).reshape(-1, 2)
    scored = np.flatnonzero(((grid >= _RINGS) & (grid < _RINGS + SEARCH_SIDE)).all(1))
    places = SEARCH_SPACING * (grid + rng.uniform(0, 1, 2)) + rng.uniform(-1, 1, grid.shape)
    number = int(rng.integers(len(scored)))
    turns = np.full(len(grid), rng.choice([-1, 1])) if target is None else rng.integers(1, 4, len(grid))
    turns[scored[number]] = 0
    orientations = (rng.uniform(0, 180) if target is None else target) + difference * turns
    contrasts = rng.uniform(0.3, 0.6) * rng.uniform(0.9, 1.1, len(grid))
    x, y, orientation, phase, contrast = torch.tensor(
        np.stack([*places.T, orientations, rng.uniform(0, 360, len(grid)), contrasts]), dtype=torch.float32
    )
    items = gabor(side * SEARCH_SPACING + 2, x, y, 2.0, orientation=orientation, phase=phase)
    return SearchDisplay(_image(torch.tensordot(contrast, items, 1)), torch.stack([x, y], 1)[scored], number)


class BorderDisplay(NamedTuple):
    image: Tensor
    normal: tuple[float, float]
    offset: float

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Signed, in pixels from the border."""
        return self.normal[0] * x + self.normal[1] * y - self.offset


def border_display(ratio: float, difference: float, rng: np.random.Generator) -> BorderDisplay:
    """Two fields of oriented noise, whose contrasts have this `ratio`, and orientations this `difference`.

    The border is straight, at a random angle, and within 15 pixels of the middle.
    """
    angle, axis = rng.uniform(0, 2 * math.pi), torch.arange(_TEXTURE_SIZE, dtype=torch.float32)
    normal = math.cos(angle), math.sin(angle)
    border = BorderDisplay(axis, normal, sum(normal) * (_TEXTURE_SIZE - 1) / 2 + rng.uniform(-15, 15))
    orientation, contrast = rng.uniform(0, 180), rng.uniform(0.15, 0.3)
    first, second = _texture(orientation, rng), _texture(orientation + difference, rng) / ratio
    share = (border.distance(axis, axis[:, None]) + 0.5).clamp(0, 1)
    return border._replace(image=_image(contrast * first.lerp(second, share)))


def _texture(orientation: float, rng: np.random.Generator) -> Tensor:
    """Gaussian noise of unit variance, with standard deviations of 0.05 cycle/px and 12° in its spectrum."""
    frequencies = np.fft.fftfreq(_TEXTURE_SIZE)
    plane = frequencies - 1j * frequencies[:, None]
    turn = (np.angle(plane, deg=True) - orientation + 90) % 180 - 90
    band = np.exp(-0.5 * (((np.abs(plane) - FREQUENCY) / 0.05) ** 2 + (turn / 12) ** 2))
    noise = np.fft.ifft2(band * np.fft.fft2(rng.standard_normal(band.shape))).real
    return torch.tensor(noise / noise.std(), dtype=torch.float32)


def _image(modulation: Tensor) -> Tensor:
    return (0.5 + 0.5 * modulation).clamp(0, 1)


Border = BorderDisplay  # SHIM
Search = SearchDisplay  # SHIM
PITCH = SEARCH_SPACING  # SHIM
SCORED = SEARCH_SIDE  # SHIM
