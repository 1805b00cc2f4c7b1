"""Delayed normalization fitted to time courses, beside a NumPy model under SciPy's `least_squares`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import fft, optimize, signal

from divnorm._bench.timing import OURS, Result, check_agreement, race
from divnorm.data.time_courses import TimeCourses
from divnorm.fitting import solver
from divnorm.fitting.areas import usual_models
from divnorm.fitting.problem import Problem

_RATE, _SMOOTHING, _STARTS = 512, 10, 8  # Hz, samples
_TRUTH = np.array([np.log(12), np.log(55), np.log(0.08), np.log(1.2), 4])


def plain_shapes(point: Any, stimulus: Any, smoothing: float) -> Any:
    """The model as a skilled user would write it. It shares no code with divnorm's, and has the same coordinates."""
    samples = stimulus.shape[1]
    (tau1, tau2, sigma, n), latency = np.exp(point[:4]), point[4] * samples / 100
    fast, slow, margin = np.exp(-1 / tau1), np.exp(-1 / tau2), int(5 * smoothing) + 2
    extended = np.pad(stimulus, [(0, 0), (0, margin)], "edge")
    linear = signal.lfilter([0, (1 - fast) ** 2], [1, -2 * fast, fast**2], extended)
    pool = signal.lfilter([1 - slow], [1, -slow], linear)
    response = np.abs(linear) ** n / (sigma**n + np.abs(pool) ** n)
    length = fft.next_fast_len(samples + 2 * margin + int(latency) + 1, real=True)
    angles, (whole, part) = 2 * np.pi * fft.rfftfreq(length), divmod(latency, 1)
    transfer = np.exp(smoothing**2 * (np.cos(angles) - 1) - 1j * angles * whole) * (
        1 - part + part * np.exp(-1j * angles)
    )
    return fft.irfft(fft.rfft(response, length) * transfer, length)[:, :samples]


def plain_fit(data: TimeCourses, smoothing: float, start: Any, bounds: Any) -> float:
    """The least sum of squares that SciPy reaches. The gains are solved for, as divnorm's are."""
    experiments = [np.array(data.experiments) == name for name in set(data.experiments)]

    def residuals(point: Any) -> Any:
        shapes = plain_shapes(point, data.stimulus, smoothing)
        pairs = [(shapes[own].ravel(), data.response[own].ravel()) for own in experiments]
        return np.concatenate([x * (x @ y / (x @ x)) - y for x, y in pairs])

    return 2 * optimize.least_squares(residuals, start, bounds=bounds, ftol=solver.TOLERANCE, xtol=None, gtol=None).cost


def simulated_recording(samples: int = 600) -> TimeCourses:
    """Six durations and six gaps, as in Brands et al. (2024), in noise."""
    t, spans = np.arange(samples) - 50, 9 * 2 ** np.arange(6)[:, None]
    held, twice = (t >= 0) & (t < spans), ((t >= 0) & (t < 68)) | ((t >= 68 + spans) & (t < 136 + spans))
    stimulus = np.concatenate([held, twice]).astype(float)
    response = plain_shapes(_TRUTH * [1, 1, 1, 1, 600 / samples], stimulus, _SMOOTHING)
    response = response / response.max() + np.random.default_rng(0).normal(0, 0.04, response.shape)
    names = ["duration"] * 6 + ["repetition"] * 6
    return TimeCourses(names, [str(x) for x in range(12)], 1 / _RATE, np.tile(t / _RATE, (12, 1)), stimulus, response)


def delayed_normalization(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for samples in 600, 3000:
        data = simulated_recording(samples)
        problem = Problem(usual_models(data.step)["delayed"], data, _SMOOTHING)
        training = torch.ones(_STARTS, len(data.conditions), dtype=torch.float64)
        starts = solver.starting_points(problem, training[:1], _STARTS, seed=0)[0]
        ours = partial(_best_loss, problem, starts, training)
        theirs = partial(_best_plain_loss, data, starts.numpy(), np.transpose([axis.bounds for axis in problem.axes]))
        check_agreement("SciPy's loss", torch.tensor(theirs()), torch.tensor(ours()), tolerance=1e-4)
        yield race(f"Fit: 12 × {samples} samples, {_STARTS} starts", {OURS: ours, "NumPy and SciPy": theirs}, rounds)


def _best_loss(problem: Problem, starts: torch.Tensor, training: torch.Tensor) -> float:
    return float(solver.descend(problem, starts, training)[1].min())


def _best_plain_loss(data: TimeCourses, starts: Any, bounds: Any) -> float:
    return min(plain_fit(data, _SMOOTHING, start, bounds) for start in starts)
