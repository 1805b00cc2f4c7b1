"""The front end: steerable-pyramid filters at a centre and around it."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

ORIENTATIONS = (0, 45, 90, 135)
"""Of the preferred stripes, in degrees anticlockwise from vertical."""
QUANTIZATION_NOISE = 1 / 255 / math.sqrt(12)
"""The standard deviation of rounding to eight bits."""

_WIDTH, _DISTANCE, _POSITIONS = 9, 6, 8  # Coen-Cagli, Dayan & Schwartz 2012
SIZE = _WIDTH + 2 * _DISTANCE
GROUPS = (8, 16, 16, 16, 16)


class Filters(nn.Module):
    """Turns 21x21 patches into 72 coefficients.

    The first 8 are the centre's: an even and an odd filter for each of `ORIENTATIONS`. Then come 16 for each
    orientation in turn: that pair at 8 positions 6 pixels away, anticlockwise from the right.

    Args:
        noise: The standard deviation of the observation noise on each pixel. Without noise, a blank patch
            would have infinite density, and responses would not fall to zero with contrast.
    """

    kernels: Tensor
    """[72, 21, 21]"""
    noise: Tensor

    def __init__(self, noise: float = QUANTIZATION_NOISE, *, kernels: Tensor | None = None) -> None:
        super().__init__()
        if not 0 < noise < math.inf:
            raise ValueError(f"noise must be positive and finite, not {noise}.")
        self.register_buffer("kernels", _centre_surround().clone() if kernels is None else kernels)
        self.register_buffer("noise", torch.tensor(noise, dtype=torch.float64))

    def forward(self, patches: Any) -> Tensor:
        """The coefficients of [n, 21, 21] patches, given as floats from 0 to 1 or as uint8."""
        pixels, (_, height, width) = as_tensor(patches), self.kernels.shape
        if pixels.shape[1:] != (height, width):
            raise ValueError(f"Patches must have shape [n, {height}, {width}], not {list(pixels.shape)}.")
        _check_range(pixels, "Patches")
        top = 255 if pixels.dtype == torch.uint8 else 1
        parts = (part.flatten(1).to(self.kernels) / top for part in pixels.split(4096))
        # The filters ignore a constant. Removing one first makes that exact for a blank.
        return torch.cat([(part - part[:, :1]) @ self.kernels.flatten(1).T for part in parts])

    def observe(self, patches: Any, seed: int = 0) -> Tensor:
        """Coefficients with the observation noise added: what models are fitted to and compared on."""
        coefficients = self(patches)
        return coefficients + self.draw_noise(len(coefficients), torch.Generator().manual_seed(seed))

    def draw_noise(self, count: int, generator: torch.Generator) -> Tensor:
        """The coefficients of `count` patches of pure observation noise."""
        flat = self.kernels.flatten(1)
        white = torch.randn(count, len(flat), generator=generator, dtype=flat.dtype).to(flat.device)
        return self.noise * white @ torch.linalg.cholesky(flat @ flat.T).T

    def centre(self) -> Tensor:
        """The centre's eight kernels, without the zeros around them."""
        return self.kernels[:8, _DISTANCE:-_DISTANCE, _DISTANCE:-_DISTANCE]

    @property
    def peak_frequency(self) -> float:
        """That of the grating which drives the vertical centre pair most, in cycles per pixel."""
        spectrum = torch.fft.rfft(self.kernels[:2].sum(1), n=4096).abs().square().sum(0)
        return int(spectrum.argmax()) / 4096


def as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def luminance(images: Any) -> Tensor:
    """Floats from 0 to 1 or uint8, checked, as float32."""
    _check_range(pixels := as_tensor(images).detach(), "Images")
    return pixels.float() / 255 if pixels.dtype == torch.uint8 else pixels.float()


def _check_range(pixels: Tensor, what: str) -> None:
    if pixels.dtype == torch.uint8:
        if pixels.numel() and pixels.max() == 1:
            raise ValueError(f"{what} of uint8 hold only 0 and 1, and 255 is white. Pass floats from 0 to 1.")
    elif not pixels.is_floating_point():
        raise ValueError(f"{what} must be floats from 0 to 1, or uint8, not {pixels.dtype}. Scale them first.")
    elif pixels.numel():
        low, high = (float(extreme) for extreme in pixels.detach().aminmax())
        if math.isnan(low):
            raise ValueError(f"{what} must not hold NaN. Fill those pixels first, as with 0.5.")
        if not (low >= -1e-4 and high <= 1 + 1e-4):
            raise ValueError(
                f"{what} must be luminance from 0 to 1, but these run from {low:g} to {high:g}. "
                "Divide 0-255 values by 255, and undo any normalization."
            )


@cache
def _centre_surround() -> Tensor:
    from plenoptic.process import SteerablePyramidFreq  # slow to import, and a saved model has no need of it

    impulse = torch.zeros(1, 1, 64, 64)
    impulse[..., 32, 32] = 1
    pyramid = SteerablePyramidFreq((64, 64), height=1, order=len(ORIENTATIONS) - 1, is_complex=True, downsample=False)
    around = slice(32 - _WIDTH // 2, 33 + _WIDTH // 2)
    bands = pyramid(impulse)[0][0, 0, :, around, around]
    # At order 3 the real part is the odd filter. The pyramid's bands turn clockwise.
    pairs = torch.stack([bands.imag, bands.real], 1).double()[[0, 3, 2, 1]]
    pairs = pairs - pairs.mean((2, 3), keepdim=True)
    pairs = pairs / pairs.square().sum((2, 3)).mean().sqrt()

    def placed(radius: int, angle: float) -> Tensor:
        x, y = round(radius * math.cos(angle)), round(radius * math.sin(angle))
        return functional.pad(pairs, (_DISTANCE + x, _DISTANCE - x, _DISTANCE - y, _DISTANCE + y))

    surround = torch.stack([placed(_DISTANCE, 2 * math.pi * i / _POSITIONS) for i in range(_POSITIONS)], 1)
    return torch.cat([placed(0, 0).flatten(0, 1), surround.flatten(0, 2)])
