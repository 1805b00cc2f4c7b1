"""Where filters lie and which orientation they prefer, measured from their kernels."""

import math

import torch
from torch import Tensor

_SAME_PLACE = 0.25  # of the first pair's root mean square radius
_LEAST_SELECTIVITY = 0.3  # 1 for a grating, 0.8 for the standard filters, and 0 for a filter with no orientation
_CROPPING_ERROR = 2.0  # degrees by which a square window can turn a filter's spectrum


def pairs_at_first_place(kernels: Tensor) -> int:
    """Count the leading pairs of [2 × pairs, height, width] that lie where the first pair does."""
    energy = kernels[: len(kernels) // 2 * 2].square().unflatten(0, (-1, 2)).sum(1)
    energy = energy / energy.sum((1, 2), keepdim=True)
    distances, spread = energy.new_zeros(len(energy)), energy.new_zeros(())
    for profile in energy.sum(1), energy.sum(2):
        pixels = torch.arange(profile.shape[1]).to(profile)
        centroids = profile @ pixels
        distances += (centroids - centroids[0]).square()
        spread += profile[0] @ (pixels - centroids[0]).square()
    return int((distances <= _SAME_PLACE**2 * spread).cumprod(0).sum())


def orientation(kernels: Tensor, steps: int) -> float:
    """Return the orientation of the stripes that these kernels prefer, in degrees anticlockwise from vertical.

    It is the circular mean over their power spectrum, or NaN if they have no clear preference. Close to one of
    `steps` evenly spaced orientations, it is exactly that one.
    """
    side = 4 * max(kernels.shape[1:])
    power = torch.fft.fft2(kernels.detach().cpu().double(), (side, side)).abs().square().sum(0)
    frequencies = torch.fft.fftfreq(side, dtype=torch.float64, device="cpu")
    waves = frequencies - 1j * frequencies[:, None]  # rows run downwards
    power = power * (waves.abs() < 0.5)
    mean = (power * waves.sgn().square()).sum() / power.sum()
    if not mean.abs() >= _LEAST_SELECTIVITY:
        return math.nan
    degrees = math.degrees(float(mean.angle())) / 2
    nearest = round(degrees * steps / 180) * 180 / steps
    degrees = (nearest if abs(degrees - nearest) < _CROPPING_ERROR else round(degrees, 1)) % 180
    return int(degrees) if degrees.is_integer() else round(degrees, 6)
