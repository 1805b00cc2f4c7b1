"""Compares a fit of delayed normalization to time courses with a NumPy model under SciPy's `least_squares`."""

from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import fft, optimize, signal
from torch import Tensor

from divnorm._bench.timing import DIVNORM, Comparisons, check_agreement, compare_times
from divnorm.data.recordings import TimeCourses
from divnorm.fitting import solver
from divnorm.fitting.problem import Problem, builtin_models

_Array = NDArray[np.float64]
_SAMPLES_PER_SECOND = 512
_SMOOTHING_SAMPLES = 10
_STARTS = 8
_TRUE_POINT = np.array([np.log(12), np.log(55), np.log(0.08), np.log(1.2), 4])


def plain_shapes(point: _Array, stimulus: _Array, smoothing: float) -> _Array:
    """Return the time courses of delayed normalization, computed as a skilled user of NumPy would.

    This shares no code with divnorm's model. `point` has the same coordinates: the logarithms of τ1, τ2, σ and n,
    and the latency as a percentage of the samples.
    """
    samples = stimulus.shape[1]
    tau1, tau2, sigma, n = np.exp(point[:4])
    fast, slow = np.exp(-1 / tau1), np.exp(-1 / tau2)
    margin = int(5 * smoothing) + 2
    extended = np.pad(stimulus, [(0, 0), (0, margin)], "edge")
    linear = signal.lfilter([0, (1 - fast) ** 2], [1, -2 * fast, fast**2], extended)
    pool = signal.lfilter([1 - slow], [1, -slow], linear)
    response = np.abs(linear) ** n / (sigma**n + np.abs(pool) ** n)

    latency = point[4] * samples / 100
    whole, fraction = divmod(latency, 1)
    length = fft.next_fast_len(samples + 2 * margin + int(latency) + 1, real=True)
    angles = 2 * np.pi * fft.rfftfreq(length)
    smooth_and_shift = np.exp(smoothing**2 * (np.cos(angles) - 1) - 1j * angles * whole)
    interpolate = 1 - fraction + fraction * np.exp(-1j * angles)
    return fft.irfft(fft.rfft(response, length) * (smooth_and_shift * interpolate), length)[:, :samples]


def plain_fit(data: TimeCourses, smoothing: float, start: _Array, bounds: ArrayLike) -> float:
    """Fit delayed normalization to time courses with SciPy from `start`, and return the sum of squared errors.

    Each experiment's gain is solved for, as in divnorm.
    """
    experiments = [np.array(data.experiments) == name for name in set(data.experiments)]

    def residuals(point: _Array) -> _Array:
        shapes = plain_shapes(point, data.stimulus, smoothing)
        pairs = [(shapes[rows].ravel(), data.response[rows].ravel()) for rows in experiments]
        return np.concatenate([x * (x @ y / (x @ x)) - y for x, y in pairs])

    return 2 * optimize.least_squares(residuals, start, bounds=bounds, ftol=solver.TOLERANCE, xtol=None, gtol=None).cost


def simulated_recording(samples: int = 600) -> TimeCourses:
    """Simulate noisy responses to six durations and six repetition gaps, the design of Brands et al. (2024)."""
    t = np.arange(samples) - 50
    spans = 9 * 2 ** np.arange(6)[:, None]
    held = (t >= 0) & (t < spans)
    repeated = ((t >= 0) & (t < 68)) | ((t >= 68 + spans) & (t < 136 + spans))
    stimulus = np.concatenate([held, repeated]).astype(float)
    response = plain_shapes(_TRUE_POINT * [1, 1, 1, 1, 600 / samples], stimulus, _SMOOTHING_SAMPLES)
    response = response / response.max() + np.random.default_rng(0).normal(0, 0.04, response.shape)
    experiments = ["duration"] * 6 + ["repetition"] * 6
    conditions = [str(condition) for condition in range(12)]
    times = np.tile(t / _SAMPLES_PER_SECOND, (12, 1))
    return TimeCourses(experiments, conditions, 1 / _SAMPLES_PER_SECOND, times, stimulus, response)


def delayed_normalization(rounds: int, include_slow: bool) -> Comparisons:
    """Time fits of delayed normalization to simulated recordings, by divnorm's solver and by SciPy's.

    Both start from the same points, and must reach the same loss.
    """
    for samples in 600, 3000:
        data = simulated_recording(samples)
        problem = Problem(builtin_models(data.step)["delayed"], data, _SMOOTHING_SAMPLES)
        training = torch.ones(_STARTS, len(data.conditions), dtype=torch.float64)
        starts = solver.starting_points(problem, training[:1], _STARTS, seed=0)[0]
        bounds = np.transpose([axis.bounds for axis in problem.axes])
        with_divnorm = partial(_best_loss, problem, starts, training)
        with_scipy = partial(_best_plain_loss, data, starts.numpy(), bounds)
        check_agreement("SciPy's loss", torch.tensor(with_scipy()), torch.tensor(with_divnorm()), tolerance=1e-4)
        case = f"Fit: 12 × {samples} samples, {_STARTS} starts"
        yield compare_times(case, {DIVNORM: with_divnorm, "NumPy and SciPy": with_scipy}, rounds)


def _best_loss(problem: Problem, starts: Tensor, training: Tensor) -> float:
    return float(solver.descend(problem, starts, training)[1].min())


def _best_plain_loss(data: TimeCourses, starts: _Array, bounds: ArrayLike) -> float:
    return min(plain_fit(data, _SMOOTHING_SAMPLES, start, bounds) for start in starts)
