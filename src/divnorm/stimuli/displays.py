"""Displays for attention whose answers are known: search arrays, and borders between textures."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divnorm.devices import as_tensor

FREQUENCY = 0.25  # cycles per pixel
PITCH, SCORED = 8, 7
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


class Search(NamedTuple):
    image: Tensor
    places: Tensor
    """[49, 2]: the x and y of the items that could have been the target."""
    target: int
    """Its row in `places`."""


def search_display(difference: float, rng: np.random.Generator, *, target: float | None = None) -> Search:
    """Gabor patches on a jittered grid, with one turned by `difference` degrees. Phases and contrasts are random.

    If the `target`'s orientation is given, each distractor is instead 1, 2 or 3 times `difference` from that, so
    that none is unique.
    """
    side = SCORED + 2 * _RINGS
    grid = np.stack(np.meshgrid(*[np.arange(side)] * 2), -1).reshape(-1, 2)
    scored = np.flatnonzero(((grid >= _RINGS) & (grid < _RINGS + SCORED)).all(1))
    places = PITCH * (grid + rng.uniform(0, 1, 2)) + rng.uniform(-1, 1, grid.shape)
    number = int(rng.integers(len(scored)))
    turns = np.full(len(grid), rng.choice([-1, 1])) if target is None else rng.integers(1, 4, len(grid))
    turns[scored[number]] = 0
    orientations = (rng.uniform(0, 180) if target is None else target) + difference * turns
    contrasts = rng.uniform(0.3, 0.6) * rng.uniform(0.9, 1.1, len(grid))
    x, y, orientation, phase, contrast = torch.tensor(
        np.stack([*places.T, orientations, rng.uniform(0, 360, len(grid)), contrasts]), dtype=torch.float32
    )
    items = gabor(side * PITCH + 2, x, y, 2.0, orientation=orientation, phase=phase)
    return Search(_image(torch.tensordot(contrast, items, 1)), torch.stack([x, y], 1)[scored], number)


class Border(NamedTuple):
    image: Tensor
    normal: tuple[float, float]
    offset: float

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Signed, in pixels from the border."""
        return self.normal[0] * x + self.normal[1] * y - self.offset


def border_display(ratio: float, difference: float, rng: np.random.Generator) -> Border:
    """Two fields of oriented noise, whose contrasts have this `ratio`, and orientations this `difference`.

    The border is straight, at a random angle, and within 15 pixels of the middle.
    """
    angle, axis = rng.uniform(0, 2 * math.pi), torch.arange(_TEXTURE_SIZE, dtype=torch.float32)
    normal = math.cos(angle), math.sin(angle)
    border = Border(axis, normal, sum(normal) * (_TEXTURE_SIZE - 1) / 2 + rng.uniform(-15, 15))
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
