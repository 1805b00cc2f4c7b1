"""The front end: steerable-pyramid filters at a centre and around it."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.devices import as_tensor
from divnorm.spatial import geometry
from divnorm.spatial.settings import CheckedSettings, positive_number

ORIENTATIONS = (0, 45, 90, 135)
"""Of the preferred stripes, in degrees anticlockwise from vertical."""
QUANTIZATION_NOISE = 1 / 255 / math.sqrt(12)
"""The standard deviation of rounding to eight bits."""

_WIDTH, _DISTANCE, _POSITIONS = 9, 6, 8  # Coen-Cagli, Dayan & Schwartz 2012
PATCH_SIZE = _WIDTH + 2 * _DISTANCE
GROUPS = (8, 16, 16, 16, 16)


class Filters(CheckedSettings):
    """Turns 21x21 patches into 72 coefficients.

    The first 8 are the centre's: an even and an odd filter for each of `ORIENTATIONS`. Then come 16 for each
    orientation in turn: that pair at 8 positions 6 pixels away, anticlockwise from the right.

    Args:
        noise: The standard deviation of the observation noise on each pixel. Without noise, a blank patch
            would have infinite density, and responses would not fall to zero with contrast.
        kernels: Other filters, as [size, height, width]. The centre's come first, as an even and an odd filter
            for each of any number of orientations.
    """

    _ASSIGNABLE = ("kernels", "noise")

    kernels: Tensor
    """[72, 21, 21]"""
    noise: Tensor

    def __init__(self, noise: float = QUANTIZATION_NOISE, *, kernels: Any = None) -> None:
        super().__init__()
        self.register_buffer("kernels", _centre_surround().clone() if kernels is None else _checked(kernels))
        self.register_buffer("noise", torch.tensor(positive_number("noise", noise), dtype=torch.float64))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "noise":
            value = (value if isinstance(value, Tensor) else self.noise).new_tensor(positive_number(name, value))
        elif name == "kernels":
            value = _checked(value)
        super().__setattr__(name, value)

    def forward(self, patches: Any) -> Tensor:
        """The coefficients of [n, 21, 21] patches, given as floats from 0 to 1 or as uint8.

        They are float64 for float64 patches, and otherwise float32.
        """
        pixels = as_tensor(patches)
        return in_precision_of(pixels, self.coefficients(pixels))

    def coefficients(self, patches: Any) -> Tensor:
        """The coefficients in float64, whatever the type of the patches."""
        pixels, (_, height, width) = as_tensor(patches), self.kernels.shape
        if pixels.shape[1:] != (height, width):
            raise ValueError(f"Patches must have shape [n, {height}, {width}], not {list(pixels.shape)}.")
        _check_range(pixels, "Patches")
        top = 255 if pixels.dtype == torch.uint8 else 1
        flat, gain = self.kernels.flatten(1).double(), self.constant_gain
        parts = (part.flatten(1).to(flat) / top for part in pixels.split(4096))
        # A constant is handled apart, so that filters of zero mean give exactly zero for a blank.
        return torch.cat([torch.addmm(part[:, :1] * gain, part - part[:, :1], flat.T) for part in parts])

    def observe(self, patches: Any, seed: int = 0) -> Tensor:
        """Coefficients with the observation noise added: what models are fitted to and compared on."""
        pixels = as_tensor(patches)
        coefficients = self.coefficients(pixels)
        noise = self.draw_noise(len(coefficients), torch.Generator().manual_seed(int(seed)))
        return in_precision_of(pixels, coefficients + noise)

    def draw_noise(self, count: int, generator: torch.Generator) -> Tensor:
        """The coefficients of `count` patches of pure observation noise, in float64."""
        flat = self.kernels.flatten(1).double()
        root, is_singular = torch.linalg.cholesky_ex(flat @ flat.T)
        if is_singular:
            raise ValueError("Some of the kernels are zero, or are sums of others. Remove them.")
        white = torch.randn(count, len(flat), generator=generator, dtype=flat.dtype).to(flat.device)
        return self.noise * white @ root.T

    def centre(self) -> Tensor:
        """The centre's kernels, without the frame of zeros around them."""
        kernels = self.kernels[: 2 * self.centre_pairs]
        while min(kernels.shape[1:]) > 2 and not (kernels[:, [0, -1]].any() or kernels[..., [0, -1]].any()):
            kernels = kernels[:, 1:-1, 1:-1]
        return kernels

    @property
    def centre_pairs(self) -> int:
        """How many of the leading pairs of kernels lie at the centre."""
        return geometry.pairs_at_first_place(self.kernels)

    @property
    def orientations(self) -> tuple[float, ...]:
        """The orientation of each centre pair, in degrees anticlockwise from vertical, or NaN if it has none."""
        pairs = self.kernels[: 2 * self.centre_pairs].split(2)
        return tuple(geometry.orientation(pair, len(pairs)) for pair in pairs)

    @property
    def constant_gain(self) -> Tensor:
        """Each kernel's sum, in float64. It is exactly zero where that is no more than the kernel's rounding."""
        flat = self.kernels.flatten(1).double()
        sums = flat.sum(1)
        return sums.where(sums.abs() > 1e-6 * flat.abs().sum(1), 0)

    @property
    def peak_frequency(self) -> float:
        """That of the grating which drives the first centre pair most, in cycles per pixel."""
        pair = self.kernels[:2].double()
        angle = math.radians(geometry.orientation(pair, self.centre_pairs))
        if math.isnan(angle):
            raise ValueError("The first pair of kernels has no orientation, so no grating drives it most.")
        y, x = (torch.arange(side).to(pair) for side in pair.shape[1:])
        across = x * math.cos(angle) - y[:, None] * math.sin(angle)
        phases = 2 * math.pi / 4096 * across.reshape(-1, 1) * torch.arange(2049).to(pair)
        spectrum = (torch.cat([pair.flatten(1) @ phases.cos(), pair.flatten(1) @ phases.sin()])).square().sum(0)
        return int(spectrum.argmax()) / 4096


def in_precision_of(given: Tensor, result: Tensor) -> Tensor:
    """Return the result as float64 if the input is, and otherwise as float32."""
    return result.double() if given.dtype == torch.float64 else result.float()


def as_luminance(images: Any) -> Tensor:
    """Floats from 0 to 1 or uint8, checked, as float32."""
    _check_range(pixels := as_tensor(images).detach(), "Images")
    return pixels.float() / 255 if pixels.dtype == torch.uint8 else pixels.float()


def _checked(kernels: Any) -> Tensor:
    values = as_tensor(kernels).detach()
    if values.dim() != 3 or len(values) < 2 or values.is_complex():
        raise ValueError(
            f"kernels must be real numbers of shape [size, height, width], not {values.dtype} of shape "
            f"{list(values.shape)}. Give a complex filter as two kernels, its even part and then its odd part."
        )
    if not (values.is_meta or values.isfinite().all()):
        raise ValueError("The kernels hold NaN or infinity.")
    return values.to(torch.float64, copy=True)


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


def _pyramid_bands(side: int = 64) -> Tensor:
    """Return the finest complex band of a steerable pyramid at each orientation, as [orientations, side, side].

    In frequency, each is a cosine of the log radius, an octave either side of half the Nyquist frequency, times
    a power of the cosine of the angle over one half-plane (Portilla & Simoncelli 2000).
    """
    frequencies = torch.fft.fftfreq(side, dtype=torch.float64, device="cpu")
    waves = frequencies - 1j * frequencies[:, None]  # rows run downwards
    radial = (math.pi / 2 * (4 * waves.abs()).log2().clamp(-1, 1)).cos()
    angles = frequencies.new_tensor(ORIENTATIONS).deg2rad()[:, None, None]
    angular = (waves.angle() - angles).cos().clamp_min(0) ** (len(ORIENTATIONS) - 1)
    return torch.fft.fftshift(torch.fft.ifft2(radial * angular), (1, 2))


@cache
def _centre_surround() -> Tensor:
    bands = _pyramid_bands()
    around = slice(bands.shape[1] // 2 - _WIDTH // 2, bands.shape[1] // 2 + _WIDTH // 2 + 1)
    # Stored models expect these signs for the odd filters.
    signs = bands.real.new_tensor([-1, 1, 1, 1])[:, None, None]
    pairs = torch.stack([bands.real, signs * bands.imag], 1)[..., around, around]
    pairs = pairs - pairs.mean((2, 3), keepdim=True)
    pairs = pairs / pairs.square().sum((2, 3)).mean().sqrt()

    def placed(radius: int, angle: float) -> Tensor:
        x, y = round(radius * math.cos(angle)), round(radius * math.sin(angle))
        return functional.pad(pairs, (_DISTANCE + x, _DISTANCE - x, _DISTANCE - y, _DISTANCE + y))

    surround = torch.stack([placed(_DISTANCE, 2 * math.pi * i / _POSITIONS) for i in range(_POSITIONS)], 1)
    return torch.cat([placed(0, 0).flatten(0, 1), surround.flatten(0, 2)])


SIZE = PATCH_SIZE  # SHIM
luminance = as_luminance  # SHIM
