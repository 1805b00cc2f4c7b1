"""`dn.fit_recordings`, which fits mechanisms to recorded time courses and scores them on held-out conditions."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from divnorm.data.recordings import TimeCourses, read_time_courses
from divnorm.errors import ArgumentError, DataError
from divnorm.fitting.problem import Problem, Stack, builtin_models
from divnorm.fitting.results import RecordingFits, write_fit_report
from divnorm.fitting.solver import search
from divnorm.report.folder import run_folder
from divnorm.report.progress import track_items
from divnorm.store.files import digest
from divnorm.temporal import Mechanism

__all__ = ["RecordingFits", "fit_recordings"]

_TIME_PARAMETERS = ("tau1", "tau2", "latency", "smoothing")
_BASELINE_LIMIT = 1 / 3  # This is a fraction of the signal's standard deviation, and so 11% of its variance.
_MIN_RESTING_SAMPLES = 5


def fit_recordings(
    file: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    models: Iterable[str] | Mapping[str, Mechanism | Stack] | None = None,
    smoothing_ms: float | None = None,
    starts: int = 8,
    seed: int = 0,
) -> RecordingFits:
    """Fit mechanisms to the time courses in a tidy CSV file, and rank them by cross-validated R².

    The stimulus passes through a model's mechanisms, one step for each sample, and is then delayed, smoothed and
    scaled. Each area gets one set of parameters and a latency, and each of its experiments gets a gain. To validate a
    model, each condition is predicted by a fresh least-squares fit to the others.

    Parameters
    ----------
    file : str or path
        A table with a row for each sample, and the columns `condition`, `time_s` (seconds, evenly spaced), `stimulus`
        (its strength, with 0 for a blank) and `response` (with its baseline at 0, and empty where it is missing). The
        columns `area` and `experiment` are optional.
    out : str or path, optional
        A new or empty folder for a report. By default none is written.
    models : list of str or dict, optional
        The names of built-in models, or a dict from your own names to mechanisms or lists of them. The built-in ones
        are `"none"`, `"additive"`, `"divisive"`, `"power law"`, `"recurrence"` and `"delayed"`, each mechanism twice
        as in `"additive + additive"`, and each after `"delayed"`. By default all 15 are fitted.
    smoothing_ms : float, optional
        The standard deviation of the Gaussian with which the data were smoothed. By default it is fitted.
    starts : int
        The number of points from which each fit starts, from 1 to 1,000.
    seed : int
        The seed for those points.

    Returns
    -------
    RecordingFits
        The `ranking` of the models, and tables of their `scores`, `parameters` and `curves`.

    Raises
    ------
    DataError
        If the file cannot be read as time courses, or if the responses before the stimulus are clearly not about 0.

    Examples
    --------
    >>> import pandas as pd
    >>> import torch
    >>> import divnorm as dn
    >>> time = torch.arange(60) / 100
    >>> pulse = ((time > 0.1) & (time < 0.4)).double()
    >>> response = dn.Additive(alpha=0.9, beta=2, learn=False)(pulse[None])[0]
    >>> table = pd.DataFrame({"condition": "pulse", "time_s": time, "stimulus": pulse, "response": response})
    >>> table.to_csv("cell.csv", index=False)
    >>> fits = dn.fit_recordings("cell.csv", models=["additive"], smoothing_ms=0, starts=2)
    >>> fits.parameters[["parameter", "value"]].head(2).round(2)
      parameter  value
    0     alpha    0.9
    1      beta    2.0
    """
    if not 1 <= starts <= 1000 or not 0 <= seed < 2**32:
        raise ArgumentError(
            f"`starts` must be from 1 to 1,000, and `seed` from 0 to {2**32 - 1}, not {starts} and {seed}."
        )
    areas = read_time_courses(file)
    baselines = pd.DataFrame(row for area, data in areas.items() for row in _check_baselines(area, data))
    shortest_ms = min(1e3 * data.step * data.times.shape[1] for data in areas.values())
    if smoothing_ms is not None and not 0 <= smoothing_ms < shortest_ms:
        raise ArgumentError(
            f"`smoothing_ms` must be from 0 to the recording's {math.floor(shortest_ms)} ms, not {smoothing_ms}."
        )
    if not isinstance(models, str | Mapping | None):
        models = list(models)  # An iterator would be used up by the first area.
    jobs = {
        f"{area}: {name}": (area, data, name, stack)
        for area, data in areas.items()
        for name, stack in _choose_models(models, data.step).items()
    }
    configuration = {
        "fit": "recordings",
        "areas": {area: _checksum(data) for area, data in areas.items()},
        "models": {name: repr(stack) for _, _, name, stack in jobs.values()},
        "smoothing": smoothing_ms,
        "starts": starts,
        "seed": seed,
    }
    folder = None if out is None else Path(out).expanduser()
    with run_folder(folder, configuration) if folder else nullcontext():
        results = [_fit_area(*job, smoothing_ms, starts, seed) for _, job in track_items(jobs, "Fitting")]
        scores, parameters, curves = (pd.concat(tables, ignore_index=True) for tables in zip(*results, strict=True))
        fits = RecordingFits(scores, parameters, curves, baselines)
        if folder:
            write_fit_report(folder, fits, Path(file).name, smoothing_ms, starts)
    return fits


def _choose_models(models: Iterable[str] | Mapping[str, Mechanism | Stack] | None, step: float) -> dict[str, Stack]:
    """Turn the user's `models` argument into a dict from each model's name to its list of mechanisms.

    The built-in models are set up for samples that are `step` seconds apart.
    """
    if isinstance(models, Mapping) and models:
        stacks: dict[str, Stack] = {
            name: list(model) if isinstance(model, Iterable) else [model] for name, model in models.items()
        }
        if not all(isinstance(stage, Mechanism) for stack in stacks.values() for stage in stack):
            raise TypeError("Each model must be a mechanism, such as dn.Additive(), or a list of them.")
        return stacks
    builtin = builtin_models(step)
    if models is None:
        return builtin
    spellings = {_plain_spelling(name): name for name in builtin}
    text = models if isinstance(models, str) else ",".join(map(str, models))
    names = [name for name in text.split(",") if name.strip()]
    unknown = [name for name in names if _plain_spelling(name) not in spellings]
    if unknown or not names:
        problem = f"There is no model called {unknown[0]!r}" if unknown else "No model is chosen"
        raise ArgumentError(f"{problem}. Choose from: {', '.join(builtin)}.")
    chosen = [spellings[_plain_spelling(name)] for name in names]
    return {name: builtin[name] for name in chosen}


def _plain_spelling(name: str) -> str:
    """Return a name in lower case, without spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", name.lower())


def _checksum(data: TimeCourses) -> str:
    """Return a digest of an area's time courses, by which a report's folder recognizes its data."""
    names = zip(data.experiments, data.conditions, strict=True)
    courses = torch.from_numpy(np.stack([data.times, data.stimulus, data.response], 1))
    return digest({repr(name): course for name, course in zip(names, courses, strict=True)})


def _check_baselines(area: str, data: TimeCourses) -> Iterator[dict[str, str | float]]:
    """Yield each experiment's response before the stimulus, with its error, and refuse one that is clearly not 0.

    No model has a baseline, so one in the data would be taken for a part of the response. What matters is its size
    beside the signal, so the limit leaves out the variance of the noise.
    """
    is_resting = (np.nan_to_num(data.stimulus).cumsum(1) == 0) & np.isfinite(data.response)
    for experiment in dict.fromkeys(data.experiments):
        rows = np.flatnonzero(np.array(data.experiments) == experiment)
        rests = [data.response[row, is_resting[row]] for row in rows if is_resting[row].sum() >= _MIN_RESTING_SAMPLES]
        baseline = error = limit = math.nan
        if rests:
            samples = np.concatenate(rests)
            baseline = samples.mean()  # The median of sparse spikes would be too low.
            error = _standard_error(samples)
            noise_variance = np.average([rest.var() for rest in rests], weights=[len(rest) for rest in rests])
            limit = _BASELINE_LIMIT * math.sqrt(max(np.nanvar(data.response[rows]) - noise_variance, 0))
            # An offset is no baseline if any condition surely lacks it.
            is_common = all(np.sign(baseline) * rest.mean() + 3 * _standard_error(rest) > limit for rest in rests)
            if is_common and abs(baseline) > max(limit, 5 * error):
                raise DataError(
                    f"Before the stimulus, the response in the experiment {experiment} of area {area} is about "
                    f"{baseline:.3g}, and the models need a baseline of 0. Subtract it from the responses."
                )
        yield {"area": area, "experiment": experiment, "baseline": baseline, "standard_error": error, "limit": limit}


def _standard_error(samples: np.ndarray) -> float:
    """Return the standard error of the mean of a time series.

    Smoothed or drifting samples are worth fewer independent ones, as the correlation of neighbours shows.
    """
    variance = samples.var()
    if not variance:
        return 0
    correlation = max(1 - np.mean(np.diff(samples) ** 2) / (2 * variance), 0)
    independent = max(len(samples) * (1 - correlation) / (1 + correlation), 1)
    return math.sqrt(variance / independent)


def _fit_area(
    area: str, data: TimeCourses, model: str, stack: Stack, smoothing_ms: float | None, starts: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Fit one model to one area, and return its tables of scores, parameters and curves.

    There is one fit to all conditions, and one more without each condition in turn. An experiment's only condition is
    never left out, since nothing else would give its gain.
    """
    step_ms = 1e3 * data.step
    problem = Problem(stack, data, None if smoothing_ms is None else smoothing_ms / step_ms)
    left_out = [row for row, name in enumerate(data.experiments) if data.experiments.count(name) > 1]
    training = torch.ones(1 + len(left_out), len(data.conditions), dtype=torch.float64)
    training[range(1, len(training)), left_out] = 0
    points = search(problem, training, starts, seed)
    gains, _ = problem.gains(problem.products(points, derivatives=False), training)
    condition_gains = gains @ problem.membership
    fitted = (problem.shapes(points[:1])[0] * condition_gains[0, :, None]).numpy()
    held_out = np.full_like(fitted, np.nan)
    for point, gain, row in zip(points[1:], condition_gains[1:], left_out, strict=True):
        held_out[row] = (problem.shapes(point[None])[0, row] * gain[row]).numpy()

    labels = {"area": area, "model": model}
    curves = pd.DataFrame(
        {
            **labels,
            "experiment": np.repeat(data.experiments, problem.samples),
            "condition": np.repeat(data.conditions, problem.samples),
            "time_s": data.times.ravel(),
            "stimulus": data.stimulus.ravel(),
            "response": data.response.ravel(),
            "fitted": fitted.ravel(),
            "held_out": held_out.ravel(),
        }
    )
    scores = pd.DataFrame(
        {**labels, "experiment": name, "r2": _r2(rows, "fitted"), "cross_validated_r2": _r2(rows, "held_out")}
        for name, rows in curves.dropna(subset="response").groupby("experiment", sort=False)
    )
    stages = [axis.stage for axis in problem.axes] + [None] * len(problem.experiments)
    parameters = pd.DataFrame(
        {
            **labels,
            "stage": pd.array(stages, "Int64"),
            "parameter": [axis.name for axis in problem.axes] + [f"gain, {name}" for name in problem.experiments],
            "value": [float(value) for value in (*problem.values(points[0]), *gains[0])],
        }
    )
    parameters["ms"] = step_ms * parameters.value.where(parameters.parameter.isin(_TIME_PARAMETERS))
    return scores, parameters, curves


def _r2(curves: pd.DataFrame, prediction: str) -> float:
    """Return the fraction of the response's variance that the named column of predictions explains."""
    response = curves.response.to_numpy()
    return float(1 - np.square(curves[prediction].to_numpy() - response).mean() / response.var())
