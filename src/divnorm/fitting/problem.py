"""The models that are fitted to a recording, and their least-squares error at many parameter values at once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from divnorm.data.recordings import TimeCourses
from divnorm.parameters import Fraction, Positive
from divnorm.temporal import Mechanism
from divnorm.temporal.registry import MECHANISMS

Stack = Sequence[Mechanism]
"""A model is a series of mechanisms, whose learned parameters are fitted."""

_MAX_LATENCY = 1 / 3  # This and the next are fractions of the longest time course.
_MAX_SMOOTHING = 1 / 25
_FINITE_DIFFERENCE = 1e-6
_CHUNK_VALUES = 1 << 19


class Recurrence(Mechanism):
    """The mechanism to which `Lateral` reduces for a single time course: R(t) = relu(x(t) + w R(t-1))."""

    class State(NamedTuple):
        response: Tensor

    def __init__(self) -> None:
        super().__init__(weight=Fraction(0.5))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        response = drive + p.weight * state.response
        return response, self.State(response)


def builtin_models(step: float) -> dict[str, Stack]:
    """Return the default models by name, for samples that are `step` seconds apart.

    They are no mechanism, each mechanism alone, each twice, and each after delayed normalization.
    """
    makers: dict[str, Callable[[], Mechanism]] = {
        "additive": MECHANISMS["additive"],
        "divisive": partial(MECHANISMS["divisive"], k=1, learn=["sigma", "alpha"]),  # K trades against σ and the gain.
        "power law": MECHANISMS["power-law"],
        "recurrence": Recurrence,
        "delayed": partial(MECHANISMS["delayed-normalization"], tau1=0.02 / step, tau2=0.1 / step),
    }
    stacks = [[name] for name in makers] + [[name, name] for name in makers] + [["delayed", name] for name in makers]
    return {"none": [], **{" + ".join(stack): [makers[name]() for name in stack] for stack in stacks}}


class SearchAxis(NamedTuple):
    """One parameter of a fit, with the coordinate in which the solver searches for it.

    The coordinate is scaled so that a step of 1 is a large change anywhere.
    """

    name: str
    to_natural: Callable[[Tensor], Tensor]
    """This converts a coordinate on the axis to the parameter's value."""
    starts: tuple[float, float]
    """Starting points are drawn between these coordinates."""
    bounds: tuple[float, float]
    stage: int | None = None
    """This is the position in the stack, from 1, of the mechanism that has the parameter."""


def _search_axes(mechanism: Mechanism, stage: int) -> list[SearchAxis]:
    """Return the solver's coordinate and bounds for each learned parameter of a mechanism, to suit its range and value.

    `stage` is the mechanism's position in its model, from 1.
    """
    if mechanism.channels is not None or mechanism.why_not_fused():
        raise ValueError(
            f"{type(mechanism).__name__} cannot be fitted to single time courses, since "
            f"{mechanism.why_not_fused() or 'it has parameters for each channel'}."
        )
    axes = []
    for name in mechanism.learned:
        value = getattr(mechanism, name).item()
        if mechanism.ranges[name] is Fraction:
            axis = SearchAxis(name, torch.sigmoid, (-7, 7), (-12, 12))
        elif mechanism.ranges[name] is Positive and name == "exponent":
            axis = SearchAxis(name, torch.exp, (-0.3, 1.2), (math.log(0.1), math.log(10)))
        elif mechanism.ranges[name] is Positive:
            middle = math.log(max(value, 1e-3))
            axis = SearchAxis(name, torch.exp, (middle - 2.5, middle + 2.5), (middle - 6.5, middle + 9))
        else:
            middle = math.asinh(value)
            axis = SearchAxis(name, torch.sinh, (middle - 1.5, middle + 2.5), (middle - 8, middle + 8))
        axes.append(axis._replace(stage=stage))
    return axes


class QuadraticLoss(NamedTuple):
    """The loss around each of many points: its value, half its gradient, and half its Gauss-Newton curvature."""

    loss: Tensor
    gradient: Tensor
    curvature: Tensor


class Problem:
    """The least-squares problem of fitting one model to one area's time courses.

    The stimulus passes through the `stack` of mechanisms, is delayed and smoothed, and is scaled by each experiment's
    gain. A *shape* is such a prediction before its gain. A *point* is one setting of the parameters, with a coordinate
    on each of the `axes`. The gains are not among them, since least squares gives them in closed form. `smoothing` is
    the Gaussian's standard deviation in samples, or None to fit it.
    """

    def __init__(self, stack: Stack, data: TimeCourses, smoothing: float | None) -> None:
        self.stack = stack
        self.smoothing = smoothing
        self.samples = data.stimulus.shape[1]
        self.fixed_values = [mechanism.natural_values() for mechanism in stack]
        self.axes = [axis for stage, mechanism in enumerate(stack, 1) for axis in _search_axes(mechanism, stage)]
        self.latency_axis = len(self.axes)
        percent = self.samples / 100
        self.axes.append(SearchAxis("latency", lambda x: percent * x, (0, 12), (0, 100 * _MAX_LATENCY)))
        if smoothing is None:  # The axis is the Gaussian's variance, which still has a gradient at zero.
            bounds = (0, (100 * _MAX_SMOOTHING) ** 2)
            self.axes.append(SearchAxis("smoothing", lambda x: percent * x.sqrt(), (0, 4), bounds))

        margin = _gaussian_reach(self.samples * _MAX_SMOOTHING if smoothing is None else smoothing)
        stimulus = np.pad(data.stimulus / data.stimulus.max(), [(0, 0), (0, margin)], "edge")
        self.stimulus = torch.from_numpy(stimulus.T.copy())
        response = torch.from_numpy(data.response)
        self.response = response.nan_to_num()
        self.is_observed = ~response.isnan()
        self.has_gaps = not self.is_observed.all()
        self.experiments = list(dict.fromkeys(data.experiments))
        # Entry [e, c] is 1 if condition c belongs to experiment e.
        self.membership = torch.from_numpy(np.array(self.experiments)[:, None] == np.array(data.experiments)).double()

    def values(self, points: Tensor) -> list[Tensor]:
        """Convert the solver's coordinates `[..., parameters]` into each parameter's value in its own units."""
        return [axis.to_natural(x) for axis, x in zip(self.axes, points.unbind(-1), strict=True)]

    def shapes(self, points: Tensor) -> Tensor:
        """Return the predicted time courses for each row of parameters, before each experiment's gain scales them.

        `points` is `[points, parameters]` in the solver's coordinates, and the result is `[points, conditions,
        samples]`.
        """
        return self._variant_shapes(points[:, None])[:, :, 0]

    def products(self, points: Tensor, *, derivatives: bool) -> Tensor:
        """Return the inner products over time from which the squared error follows, as `[points, conditions, n, n]`.

        Each of the `points` is one setting of the parameters. The n vectors are the unscaled prediction, its derivative
        in each parameter if `derivatives` is set, and the recorded response.
        """
        steps = _FINITE_DIFFERENCE * torch.eye(len(self.axes) + 1, dtype=torch.float64)[:, 1:]
        if not derivatives:
            steps = steps[:1]
        products = []
        for chunk in points.split(max(1, _CHUNK_VALUES // (len(steps) * self.stimulus.numel()))):
            shapes = self._variant_shapes(chunk[:, None] + steps)
            vectors = shapes.new_empty(len(chunk), len(self.response), len(steps) + 1, self.samples)
            vectors[:, :, 0] = shapes[:, :, 0]
            torch.sub(shapes[:, :, 1:], shapes[:, :, :1], out=vectors[:, :, 1:-1])
            vectors[:, :, -1] = self.response
            if self.has_gaps:
                vectors *= self.is_observed[:, None]
            products.append(vectors @ vectors.mT)
        scales = functional.pad(torch.full_like(steps[1:, 0], 1 / _FINITE_DIFFERENCE), (1, 1), value=1)
        return torch.cat(products) * scales * scales[:, None]

    def gains(self, products: Tensor, training: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor that best scales the prediction to each experiment's responses, by least squares.

        `products` is from `Problem.products`, and only the conditions that are 1 in `training` count. The second result
        is those products, summed over each experiment's conditions.
        """
        sums = torch.einsum("ec,...c,...cij->...eij", self.membership, training, products)
        return (sums[..., 0, -1] / sums[..., 0, 0]).where(sums[..., 0, 0] != 0, 0), sums

    def loss(self, gains: Tensor, sums: Tensor) -> Tensor:
        """Return the summed squared error, from the results of `Problem.gains`. It is infinite if they overflow."""
        loss = (sums[..., -1, -1] - gains * sums[..., 0, -1]).sum(-1)
        return loss.where(sums.isfinite().flatten(-3).all(-1), math.inf)

    def linearize(self, points: Tensor, training: Tensor) -> QuadraticLoss:
        """Return the squared error on the `training` conditions, with its slope and curvature, at some parameters.

        Each experiment's gain is kept at its best value, by Kaufman's variable projection.
        """
        gains, sums = self.gains(self.products(points, derivatives=True), training)
        gain = gains[..., None]
        along_shape = sums[..., 0, 1:-1]
        gradient = gain * (gain * along_shape - sums[..., -1, 1:-1])
        absorbed_by_gain = along_shape[..., None] * (along_shape / sums[..., 0, :1]).nan_to_num()[..., None, :]
        curvature = gain[..., None] ** 2 * (sums[..., 1:-1, 1:-1] - absorbed_by_gain)
        return QuadraticLoss(self.loss(gains, sums), gradient.sum(1), curvature.sum(1))

    @torch.no_grad()
    def _variant_shapes(self, points: Tensor) -> Tensor:
        """Return unscaled predictions for n settings of the parameters, each with its variants for finite differences.

        `points` is `[n, variants, parameters]`, and the result is `[n, conditions, variants, samples]`. Variant k + 1
        differs from variant 0 only in parameter k. So the variants for latency and smoothing share variant 0's run of
        the mechanisms, and the others share its filter.
        """
        count, variants, _ = points.shape
        values = self.values(points)
        runs = min(self.latency_axis + 1, variants)
        signal = self.stimulus[None, :, None, :, None].expand(-1, -1, count, -1, runs)
        for stage, (mechanism, fixed) in enumerate(zip(self.stack, self.fixed_values, strict=True), 1):
            parameters = {name: value.double().expand(count, runs) for name, value in fixed.items()}
            parameters |= {axis.name: x for axis, x in zip(self.axes, values, strict=True) if axis.stage == stage}
            raw = {f"raw_{name}": value[:, None, :runs] for name, value in parameters.items()}
            signal = functional_call(mechanism, raw, signal)

        latency = values[self.latency_axis][:, runs - 1 :, None]
        width = values[-1][:, runs - 1 :, None] if self.smoothing is None else self.smoothing
        length = _fast_fft_length(len(self.stimulus) + float(latency.max()) + _gaussian_reach(width))
        transfer = _transfer_function(latency, width, length)[:, None]
        padded = signal.new_empty(count, len(self.response), runs, length)
        padded[..., : len(self.stimulus)] = signal[0].movedim(0, -1)
        padded[..., len(self.stimulus) :] = 0
        spectra = torch.fft.rfft(padded)
        filtered = spectra.new_empty(count, len(self.response), variants, spectra.shape[-1])
        torch.mul(spectra, transfer[:, :, :1], out=filtered[:, :, :runs])
        torch.mul(spectra[:, :, :1], transfer[:, :, 1:], out=filtered[:, :, runs:])
        return torch.fft.irfft(filtered, length)[..., : self.samples]


def _transfer_function(latency: Tensor, width: Tensor | float, length: int) -> Tensor:
    """Return the spectrum of the filter that delays a signal of this length by `latency` and smooths it by `width`.

    The delay interpolates linearly. The smoothing is the Gaussian's discrete analogue, which never has ripples.
    """
    angles = 2 * math.pi * torch.fft.rfftfreq(length, dtype=torch.float64)
    whole = latency.floor()
    interpolation = 1 + (latency - whole) * torch.complex(angles.cos() - 1, -angles.sin())
    smoothing = (width**2 * (angles.cos() - 1)).exp().expand_as(interpolation)
    return interpolation * torch.polar(smoothing, -angles * whole)


def _gaussian_reach(width: Tensor | float) -> int:
    """Return the number of samples beyond which the widest of some Gaussians is negligible."""
    return math.ceil(5 * float(width.max() if isinstance(width, Tensor) else width)) + 2


def _fast_fft_length(minimum: float) -> int:
    """Return the first even length from `minimum` that is a power of two times 1, 3, 5, 9 or 15."""
    return min(odd << max(math.ceil(math.log2(minimum / odd)), 1) for odd in (1, 3, 5, 9, 15))
