"""Tuning curves of recorded cells, from a tidy CSV file."""

from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from divnorm.data.tables import one_spelling, read_table
from divnorm.errors import DataError

EXPERIMENTS = {
    "diameter_deg": "size",
    "orientation_deg": "surround",
    "centre_contrast_pct": "contrast",
    "test_contrast_pct": "masking",
}
"""What each `x_name` measures."""


def read_cells(path: str | PathLike[str]) -> pd.DataFrame:
    """Columns experiment, dataset, condition, x and y. Repeats are averaged, and incomplete rows left out."""
    table = read_table(path, numbers=("x", "y"), texts=("dataset", "x_name"), optional=("condition",))
    table = table.dropna(subset=["x", "y"])
    names = table.x_name.map(lambda name: "_".join(name.lower().replace("center", "centre").split()))
    for line, name in names[~names.isin(EXPERIMENTS)].items():
        raise DataError(f"x_name on line {line} of {path} is {name!r}. Use one of {', '.join(EXPERIMENTS)}.")
    for line in table.index[table.dataset == ""]:
        raise DataError(f"Line {line} of {path} has no dataset. Name the cell on every row.")
    if table.empty:
        raise DataError(f"{path} has no rows with both x and y.")
    labels = {name: one_spelling(table[name]) for name in ("dataset", "condition")}
    curves = table.assign(experiment=names.map(EXPERIMENTS), **labels)
    return curves.groupby(["experiment", "dataset", "condition", "x"], as_index=False).y.mean()


MOST_CONDITIONS, MOST_SAMPLES = 200, 2_000_000  # in one area
UNNAMED = "all"
_EVEN = 0.03  # steps, by which times that count as exact may stray

_Reals = NDArray[np.float64]


class TimeCourses(NamedTuple):
    """Those of one area, on a common grid. Arrays are [conditions, samples], and a missing response is NaN."""

    experiments: list[str]
    conditions: list[str]
    step: float
    """Seconds from one sample to the next."""
    times: NDArray[np.float64]
    stimulus: NDArray[np.float64]
    response: NDArray[np.float64]


def read_time_courses(path: str | PathLike[str]) -> dict[str, TimeCourses]:
    """By area, from the columns condition, time_s, stimulus and response, and if present area and experiment."""
    table = read_table(path, ("time_s", "stimulus", "response"), ("condition",), optional=("area", "experiment"))
    table = table.dropna(subset=["time_s", "stimulus", "response"], how="all")
    for line in table.index[table.time_s.isna()]:
        raise DataError(f"Line {line} of {path} has no time_s. Give every sample its time.")
    for column in "area", "experiment", "condition":
        unnamed = table[column] == ""
        if unnamed.any() and (column == "condition" or not unnamed.all()):
            raise DataError(f"Line {table.index[unnamed][0]} of {path} has no {column}. Name it on every row.")
        table[column] = one_spelling(table[column].replace("", UNNAMED))
    if table.empty:
        raise DataError(f"{path} has no samples.")
    return {area: _area(rows, f"area {area} of {path}") for area, rows in table.groupby("area", sort=False)}


def _area(table: pd.DataFrame, place: str) -> TimeCourses:
    courses = {key: rows.sort_values("time_s") for key, rows in table.groupby(["experiment", "condition"], sort=False)}
    for (_, name), rows in courses.items():
        if len(rows) < 2 or rows.response.nunique() < 1:
            raise DataError(
                f"The condition {name!r} on line {rows.index[0]}, in {place}, needs two samples and a response."
            )
        for line in rows.index[rows.time_s.duplicated()]:
            raise DataError(
                f"Line {line} repeats a time of the condition {name} in {place}. Average the trials. If the "
                "times were rounded, save them with more digits."
            )
    places, step = _places([rows.time_s.to_numpy() for rows in courses.values()])
    begins = table.groupby("experiment").time_s.min()
    for (experiment, name), rows in courses.items():
        is_late = rows.time_s.iloc[0] > begins[experiment] + 0.8 * step
        if is_late and rows.stimulus.iloc[0] > 0:
            raise DataError(
                f"The condition {name} in {place} starts later than the others, with its stimulus already on. "
                "Keep its first rows with their stimulus, and leave only their response empty."
            )
    length = max(own[-1] for own in places) + 1
    if len(courses) > MOST_CONDITIONS or len(courses) * length > MOST_SAMPLES:
        raise DataError(
            f"There are {len(courses)} conditions of up to {length:,.0f} samples in {place}. The limits are "
            f"{MOST_CONDITIONS} conditions and {MOST_SAMPLES:,} samples in all. Check the times, or downsample."
        )

    grids = [
        _on_grid(rows, own.astype(int), step, int(length), f"the condition {name} in {place}")
        for ((_, name), rows), own in zip(courses.items(), places, strict=True)
    ]
    times, stimulus, response = map(np.stack, zip(*grids, strict=True))
    experiments, conditions = map(list, zip(*courses, strict=True))
    for experiment in dict.fromkeys(experiments):
        own = [x == experiment for x in experiments]
        if not stimulus[own].any() or np.nanmin(response[own]) == np.nanmax(response[own]):
            raise DataError(f"The experiment {experiment} in {place} has no stimulus, or a response that never varies.")
    return TimeCourses(experiments, conditions, float(step), times, stimulus, response)


def _places(courses: list[_Reals]) -> tuple[list[_Reals], float]:
    """Return the number of each sample on an even grid, and the grid's step, from times that may be rounded.

    Rounding turns one step into two intervals that differ by the last digit, such as 1 and 2 ms at 600 Hz.
    """
    intervals = np.concatenate([np.diff(times) for times in courses])
    usual = float(np.quantile(intervals, 0.5, method="lower"))
    digit = _last_digit(intervals, usual)
    ticks = np.round(intervals / digit)
    if usual > 2.5 * digit:
        return _counted(courses, 0.5 * usual, 1.49 * usual)
    if usual > 1.5 * digit and np.sum(ticks == 3) > np.sum(ticks == 1):
        return _counted(courses, 1.5 * digit, 3.5 * digit)
    # Two ticks may be one step, or two with a row missing. Only the first keeps all the times near a line.
    places, step = _counted(courses, 0, 2.5 * digit)
    strays = [np.ptp(times - step * own) for times, own in zip(courses, places, strict=True)]
    recurs = max(np.sum(np.round(np.diff(times) / digit) == 2) for times in courses) >= 3
    if recurs and max(strays) < 1.05 * digit:
        return places, step
    return _counted(courses, 0, 1.5 * digit if usual < 1.5 * digit else 2.5 * digit)


def _last_digit(intervals: _Reals, usual: float) -> float:
    """Return the power of ten to which the times seem to be rounded, or a small one if they do not."""
    digits = 10.0 ** (np.floor(np.log10(usual) + 1e-3) - np.arange(3))
    return next((x for x in digits if np.abs(intervals / x - np.round(intervals / x)).max() < 0.01), digits[-1])


def _counted(courses: list[_Reals], shortest: float, longest: float) -> tuple[list[_Reals], float]:
    """Return the places and the step, if an interval within these bounds is one step, and a longer one a gap."""
    runs = [np.split(x, 1 + np.flatnonzero((np.diff(x) <= shortest) | (np.diff(x) >= longest))) for x in courses]
    unbroken = [run for own in runs for run in own if len(run) > 1]
    step = _slope([np.arange(len(run), dtype=float) for run in unbroken], unbroken)
    counts = [np.where(np.diff(x) < longest, 1, np.maximum(np.round(np.diff(x) / step), 1)) for x in courses]
    places = [np.append(0.0, own.cumsum()) for own in counts]
    # The ends alone give the step, unless rounding has moved them.
    step = sum(np.ptp(times) for times in courses) / sum(own[-1] for own in places)
    is_even = all(np.ptp(times - step * own) < _EVEN * step for times, own in zip(courses, places, strict=True))
    return places, step if is_even else _slope(places, courses)


def _slope(places: list[_Reals], courses: list[_Reals]) -> float:
    """Return the least-squares step of several courses, of which each has its own start."""
    x, t = (np.concatenate([own - own.mean() for own in arrays]) for arrays in (places, courses))
    return float(np.sum(x * t) / np.sum(x * x))


def _on_grid(rows: pd.DataFrame, places: Any, step: float, length: int, place: str) -> tuple[Any, Any, Any]:
    offsets = rows.time_s.to_numpy() - step * places
    start = offsets[0] if np.ptp(offsets) < _EVEN * step else np.median(offsets)
    times = start + step * np.arange(length)
    if (astray := np.abs(rows.time_s - times[places]) > 0.6 * step).any():
        raise DataError(
            f"The times of {place} are not evenly spaced like the others, at {1 / step:.4g} Hz: see line "
            f"{rows.index[astray][0]}. Resample them."
        )
    for line in rows.index[rows.stimulus < 0]:
        raise DataError(f"The stimulus on line {line} is negative, in {place}. Give its strength, with 0 for a blank.")
    grid = rows[["stimulus", "response"]].set_axis(places).reindex(range(length))
    before, after = grid.stimulus.ffill(), grid.stimulus.bfill()
    # A gap in the stimulus is closed only if it is the same on both sides. After the last response it does not matter.
    if (unknown := (before != after) & (grid.index <= grid.response.last_valid_index())).any():
        raise DataError(
            f"The stimulus of {place} is missing at {times[unknown][0]:.4g} s, where it may change. "
            "Keep that row with its stimulus, and leave only its response empty."
        )
    return times, before.to_numpy(float), grid.response.to_numpy(float)
