"""One model's predictions for one area, at many points of its parameter space at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from divnorm.data.time_courses import TimeCourses
from divnorm.fitting.candidates import Axis, Stack, axes_of
from divnorm.fitting.candidates import usual_models as builtin_models  # noqa: F401

LONGEST_LATENCY, WIDEST_SMOOTHING = 1 / 3, 1 / 25  # of the longest time course
_DIFFERENCE = 1e-6
_NUMBERS_AT_A_TIME = 1 << 19


class Local(NamedTuple):
    """The loss around each point: its value, half its gradient, and half its Gauss-Newton curvature."""

    loss: Tensor
    gradient: Tensor
    curvature: Tensor


class Problem:
    """The stimulus passes through the stack, is delayed and smoothed, and is scaled by each experiment's gain.

    A point is a value on each of `axes`. The gains are not among them, since least squares gives them in closed form.
    `smoothing` is the Gaussian's standard deviation in samples, or None to fit it.
    """

    def __init__(self, stack: Stack, data: TimeCourses, smoothing: float | None) -> None:
        self.stack, self.smoothing, self.samples = stack, smoothing, data.stimulus.shape[1]
        self.owners = [(number, axis) for number, mechanism in enumerate(stack) for axis in axes_of(mechanism)]
        unit = self.samples / 100
        self.axes = [axis for _, axis in self.owners]
        self.axes.append(Axis("latency", lambda x: unit * x, (0, 12), (0, 100 * LONGEST_LATENCY)))
        if smoothing is None:  # on the scale of its variance, which has a slope at zero
            self.axes.append(Axis("smoothing", lambda x: unit * x.sqrt(), (0, 4), (0, (100 * WIDEST_SMOOTHING) ** 2)))

        self.fixed = [mechanism.natural_values() for mechanism in stack]
        reach = _reach(self.samples * WIDEST_SMOOTHING if smoothing is None else smoothing)
        stimulus = np.pad(data.stimulus / data.stimulus.max(), [(0, 0), (0, reach)], "edge")
        self.stimulus = torch.from_numpy(stimulus.T.copy())
        response = torch.from_numpy(data.response)
        self.is_known, self.response = ~response.isnan(), response.nan_to_num()
        self.has_gaps = not self.is_known.all()
        self.experiments = list(dict.fromkeys(data.experiments))
        self.membership = torch.tensor([[x == own for x in data.experiments] for own in self.experiments]).double()

    def values(self, points: Tensor) -> list[Tensor]:
        return [axis.natural(x) for axis, x in zip(self.axes, points.unbind(-1), strict=True)]

    def shapes(self, points: Tensor) -> Tensor:
        """[points, conditions, samples]: the predictions before their gains."""
        return self._nearby_shapes(points[:, None])[:, :, 0]

    def products(self, points: Tensor, *, slopes: bool) -> Tensor:
        """[points, conditions, n, n]: inner products of the shape, its slope along each axis if asked, and the data."""
        steps = _DIFFERENCE * torch.eye(len(self.axes) + 1, dtype=torch.float64)[: None if slopes else 1, 1:]
        found = []
        for some in points.split(max(1, _NUMBERS_AT_A_TIME // (len(steps) * self.stimulus.numel()))):
            shapes = self._nearby_shapes(some[:, None] + steps)
            rows = shapes.new_empty(len(some), len(self.response), len(steps) + 1, self.samples)
            rows[:, :, 0], rows[:, :, -1] = shapes[:, :, 0], self.response
            torch.sub(shapes[:, :, 1:], shapes[:, :, :1], out=rows[:, :, 1:-1])
            if self.has_gaps:
                rows *= self.is_known[:, None]
            found.append(rows @ rows.mT)
        scales = functional.pad(torch.full_like(steps[1:, 0], 1 / _DIFFERENCE), (1, 1), value=1)
        return torch.cat(found) * scales * scales[:, None]

    @torch.no_grad()
    def _nearby_shapes(self, points: Tensor) -> Tensor:
        """[n, conditions, variants, samples], from [n, variants, axes] in which variant k + 1 differs on axis k."""
        values, (count, variants, _) = self.values(points), points.shape
        own = min(len(self.owners) + 1, variants)  # the other variants differ only in what follows the mechanisms
        signal = self.stimulus[None, :, None, :, None].expand(-1, -1, count, -1, own)
        for number, mechanism in enumerate(self.stack):
            fitted = {axis.name: x for (stage, axis), x in zip(self.owners, values, strict=False) if stage == number}
            every = {name: fitted.get(name, x.double().expand(count, own)) for name, x in self.fixed[number].items()}
            signal = functional_call(mechanism, {f"raw_{name}": x[:, None, :own] for name, x in every.items()}, signal)

        latency = values[len(self.owners)][:, own - 1 :, None]
        width = values[-1][:, own - 1 :, None] if self.smoothing is None else self.smoothing
        length = _quick_length(len(self.stimulus) + float(latency.max()) + _reach(torch.as_tensor(width).max()))
        transfer = _transfer(latency, width, length)[:, None]
        padded = signal.new_empty(count, len(self.response), own, length)
        padded[..., : len(self.stimulus)], padded[..., len(self.stimulus) :] = signal[0].movedim(0, -1), 0
        spectra = torch.fft.rfft(padded)
        filtered = spectra.new_empty(count, len(self.response), variants, spectra.shape[-1])
        torch.mul(spectra, transfer[:, :, :1], out=filtered[:, :, :own])
        torch.mul(spectra[:, :, :1], transfer[:, :, 1:], out=filtered[:, :, own:])
        return torch.fft.irfft(filtered, length)[..., : self.samples]

    def gains(self, products: Tensor, training: Tensor) -> tuple[Tensor, Tensor]:
        """Each experiment's gain and summed products, over the conditions that are 1 in `training`."""
        sums = torch.einsum("ec,...c,...cij->...eij", self.membership, training, products)
        return (sums[..., 0, -1] / sums[..., 0, 0]).where(sums[..., 0, 0] != 0, 0), sums

    def loss(self, gains: Tensor, sums: Tensor) -> Tensor:
        """The sum of squared errors. It is infinite for a model that diverges."""
        loss = (sums[..., -1, -1] - gains * sums[..., 0, -1]).sum(-1)
        return loss.where(sums.isfinite().flatten(-3).all(-1), math.inf)

    def local(self, points: Tensor, training: Tensor) -> Local:
        """With the gains projected out (Kaufman's variable projection)."""
        gains, sums = self.gains(self.products(points, slopes=True), training)
        along, gain = sums[..., 0, 1:-1], gains[..., None]
        gradient = gain * (gain * along - sums[..., -1, 1:-1])
        shared = along[..., None] * (along / sums[..., 0, :1]).nan_to_num()[..., None, :]
        curvature = gain[..., None] ** 2 * (sums[..., 1:-1, 1:-1] - shared)
        return Local(self.loss(gains, sums), gradient.sum(1), curvature.sum(1))


def _transfer(latency: Tensor, width: Tensor | float, length: int) -> Tensor:
    """A shift by linear interpolation, and the Gaussian's discrete analogue, which has no ripples at any width."""
    angles, whole = 2 * math.pi * torch.fft.rfftfreq(length, dtype=torch.float64), latency.floor()
    between = 1 + (latency - whole) * torch.complex(angles.cos() - 1, -angles.sin())
    return between * torch.polar((width**2 * (angles.cos() - 1)).exp().expand_as(between), -angles * whole)


def _reach(width: Tensor | float) -> int:
    """The samples beyond which a Gaussian is negligible."""
    return math.ceil(5 * float(width)) + 2


def _quick_length(least: float) -> int:
    """The first from `least` that the FFT is quick at."""
    return min(odd << max(math.ceil(math.log2(least / odd)), 1) for odd in (1, 3, 5, 9, 15))
