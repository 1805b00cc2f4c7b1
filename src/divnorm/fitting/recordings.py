"""`dn.fit_recordings`: from a CSV file to a ranking of mechanisms, and its report."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from divnorm.data.time_courses import TimeCourses, read_time_courses
from divnorm.errors import DataError, RunError
from divnorm.fitting.areas import RecordingFits, Stack, fit_area, usual_models
from divnorm.fitting.report import findings
from divnorm.report.folder import run_folder
from divnorm.report.page import write_report
from divnorm.report.plots import style
from divnorm.report.progress import tracked
from divnorm.store.files import digest
from divnorm.temporal import Mechanism

Models = Iterable[str] | Mapping[str, Mechanism | Stack] | None

_LARGEST_BASELINE = 1 / 3  # of the standard deviation of the responses, which is 11% of their variance
_STANDARD_ERRORS = 5
_FEWEST_AT_REST = 5  # samples before the stimulus


def fit_recordings(
    file: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    models: Models = None,
    smoothing_ms: float | None = None,
    starts: int = 8,
    seed: int = 0,
) -> RecordingFits:
    """Fit mechanisms to the time courses in a tidy CSV file, and rank them by cross-validated R².

    Each area gets one set of parameters and a latency, and each of its experiments a gain.

    Args:
        file: With the columns condition, time_s, stimulus and response, and if need be area and experiment.
        out: A folder for the report.
        models: Names of the usual models, or mechanisms and lists of them by your own names. By default all.
        smoothing_ms: The standard deviation of the Gaussian with which the data were smoothed. By default it is fitted.
        starts: How many points each fit starts from.
    """
    if not 1 <= starts <= 1000 or not 0 <= seed < 1 << 32:
        raise RunError(f"starts must be from 1 to 1,000, and seed from 0 to {(1 << 32) - 1}, not {starts} and {seed}.")
    areas = read_time_courses(file)
    for area, data in areas.items():
        _check_baseline(area, data)
    shortest = min(1e3 * data.step * data.times.shape[1] for data in areas.values())
    if smoothing_ms is not None and not 0 <= smoothing_ms < shortest:
        raise RunError(
            f"The smoothing must be from 0 ms to the recording's {math.floor(shortest)}, not {smoothing_ms}."
        )
    models = models if models is None or isinstance(models, str | Mapping) else list(models)
    jobs = {
        f"{area}: {name}": (area, data, name, stack)
        for area, data in areas.items()
        for name, stack in _stacks(models, data).items()
    }
    settings = {"smoothing": smoothing_ms, "starts": starts, "seed": seed}
    folder = None if out is None else Path(out).expanduser()
    identity = {
        "fit": "recordings",
        "areas": {area: _checksum(data) for area, data in areas.items()},
        "models": {name: repr(stack) for _, _, name, stack in jobs.values()},
    }

    with run_folder(folder, identity | settings) if folder else nullcontext():
        fits = RecordingFits.joined(fit_area(*job, smoothing_ms, starts, seed) for _, job in tracked(jobs, "Fitting"))
        if folder:
            with style():
                found = findings(fits, Path(file).name, areas, smoothing_ms, starts)
                write_report(folder, found.title, [found])
    return fits


def _check_baseline(area: str, data: TimeCourses) -> None:
    """No model has a baseline, so one in the data would be taken for a part of the response."""
    is_before = (np.nan_to_num(data.stimulus).cumsum(1) == 0) & np.isfinite(data.response)
    for experiment in dict.fromkeys(data.experiments):
        own = np.flatnonzero(np.array(data.experiments) == experiment)
        rests = [data.response[x, is_before[x]] for x in own if is_before[x].sum() >= _FEWEST_AT_REST]
        if not rests:
            continue
        levels, samples = [x.mean() for x in rests], np.concatenate(rests)  # the median of sparse spikes is below it
        shared = max(min(levels), -max(levels))  # the distance from 0 that all conditions have in common
        spread = np.nanstd(data.response[own])
        if shared > max(_LARGEST_BASELINE * spread, _STANDARD_ERRORS * _standard_error(samples)):
            raise DataError(
                f"Before the stimulus, the response in the experiment {experiment} of area {area} is about "
                f"{samples.mean():.3g}, and the models need a baseline of 0. Subtract it from the responses."
            )


def _standard_error(samples: np.ndarray) -> float:
    """Return that of the mean. Smoothed or drifting samples are worth fewer independent ones, and at least one."""
    if not (variance := samples.var()):
        return 0
    correlation = max(1 - np.mean(np.diff(samples) ** 2) / (2 * variance), 0)  # of neighbours
    return math.sqrt(variance / max(len(samples) * (1 - correlation) / (1 + correlation), 1))


def _stacks(models: Models, data: TimeCourses) -> dict[str, Stack]:
    usual = usual_models(data.step)
    if isinstance(models, Mapping) and models:
        stacks: dict[str, Stack] = {name: list(x) if isinstance(x, Iterable) else [x] for name, x in models.items()}
        if not all(isinstance(x, Mechanism) for stack in stacks.values() for x in stack):
            raise TypeError("Each model must be a mechanism, such as dn.Additive(), or a list of them.")
        return stacks
    spellings = {_letters(name): name for name in usual}
    given = usual if models is None else [models] if isinstance(models, str) else models
    names = [name for words in given for name in str(words).split(",") if name.strip()]
    if not names or (unknown := [name for name in names if _letters(name) not in spellings]):
        problem = f"There is no model called {unknown[0]!r}" if names else "No model is chosen"
        raise RunError(f"{problem}. Choose from: {', '.join(usual)}.")
    return {name: usual[name] for name in (spellings[_letters(name)] for name in names)}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _checksum(data: TimeCourses) -> str:
    names = zip(data.experiments, data.conditions, strict=True)
    arrays = torch.stack([torch.from_numpy(x) for x in (data.times, data.stimulus, data.response)], 1)
    return digest({repr(name): x for name, x in zip(names, arrays, strict=True)})
