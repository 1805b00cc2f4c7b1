"""Recorded responses over time, from a tidy CSV file."""

from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from divnorm.errors import DataError
from divnorm.stimuli.tables import one_spelling, read_table

MOST_CONDITIONS, MOST_SAMPLES = 200, 2_000_000  # in one area
UNNAMED = "all"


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
                f"Line {line} repeats a time of the condition {name} in {place}. Average the trials, or name them "
                "as conditions of their own."
            )
    begins = table.groupby("experiment").time_s.min()
    for (experiment, name), rows in courses.items():
        is_late = rows.time_s.iloc[0] > begins[experiment] + np.diff(rows.time_s).min() / 2
        if is_late and rows.stimulus.iloc[0] > 0:
            raise DataError(
                f"The condition {name} in {place} starts later than the others, with its stimulus already on. "
                "Keep its first rows with their stimulus, and leave only their response empty."
            )
    usual = np.median(np.concatenate([np.diff(rows.time_s) for rows in courses.values()]))
    places = [np.append(0, np.maximum(np.round(np.diff(x.time_s) / usual), 1).cumsum()) for x in courses.values()]
    step = sum(np.ptp(rows.time_s.to_numpy()) for rows in courses.values()) / sum(own[-1] for own in places)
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


def _on_grid(rows: pd.DataFrame, places: Any, step: float, length: int, place: str) -> tuple[Any, Any, Any]:
    times = rows.time_s.iloc[0] + step * np.arange(length)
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
