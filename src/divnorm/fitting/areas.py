"""Fits mechanisms to recorded time courses, and scores them on conditions that they were not fitted to."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from divnorm.data.time_courses import TimeCourses
from divnorm.fitting.candidates import Stack, usual_models
from divnorm.fitting.problem import Problem
from divnorm.fitting.solver import search

__all__ = ["RecordingFits", "Stack", "fit_area", "usual_models"]


@dataclass(frozen=True)
class RecordingFits:
    """Tidy tables. Each has the columns `area` and `model`."""

    scores: pd.DataFrame
    """By experiment: `r2` of the fit to all conditions, and `cross_validated_r2` of the held-out predictions."""
    parameters: pd.DataFrame
    """Those of the fit to all conditions. Mechanisms count time in samples, and `ms` has what is a time."""
    curves: pd.DataFrame
    """By condition and time: the `response`, the `fitted` curve, and the one `held_out`."""

    @staticmethod
    def joined(parts: Iterable["RecordingFits"]) -> "RecordingFits":
        tables = zip(*((x.scores, x.parameters, x.curves) for x in parts), strict=True)
        return RecordingFits(*(pd.concat(own, ignore_index=True) for own in tables))

    @property
    def ranking(self) -> pd.DataFrame:
        """Each model's mean scores over areas and experiments, best first by cross-validation."""
        means = self.scores.groupby("model", sort=False)[["cross_validated_r2", "r2"]].mean()
        return means.sort_values(list(means), ascending=False, kind="stable")

    def __repr__(self) -> str:
        return str(self.ranking.round(3))


def fit_area(
    area: str, data: TimeCourses, model: str, stack: Stack, smoothing_ms: float | None, starts: int, seed: int
) -> RecordingFits:
    """One set of parameters for all conditions, and one more without each condition in turn.

    An experiment's only condition is never left out, since nothing else would give its gain.
    """
    milliseconds, count = 1e3 * data.step, len(data.conditions)
    problem = Problem(stack, data, None if smoothing_ms is None else smoothing_ms / milliseconds)
    held = [number for number, name in enumerate(data.experiments) if data.experiments.count(name) > 1]
    training = 1 - torch.eye(count + 1, dtype=torch.float64)[[count, *held], :count]
    points = search(problem, training, starts, seed)
    gains = problem.gains(problem.products(points, slopes=False), training)[0]
    by_condition = gains @ problem.membership
    fitted = (problem.shapes(points[:1])[0] * by_condition[0, :, None]).numpy()
    held_out = np.full_like(fitted, np.nan)
    for point, gain, number in zip(points[1:], by_condition[1:], held, strict=True):
        held_out[number] = (problem.shapes(point[None])[0, number] * gain[number]).numpy()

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
    scores = [
        {**labels, "experiment": name, "r2": _r2(rows, "fitted"), "cross_validated_r2": _r2(rows, "held_out")}
        for name, rows in curves.dropna(subset="response").groupby("experiment", sort=False)
    ]
    stages = [number + 1 for number, _ in problem.owners] + [None] * 2
    values = [
        (stage, x.name, float(y)) for stage, x, y in zip(stages, problem.axes, problem.values(points[0]), strict=False)
    ]
    values += [(None, f"gain, {name}", float(x)) for name, x in zip(problem.experiments, gains[0], strict=True)]
    parameters = pd.DataFrame(values, columns=["stage", "parameter", "value"]).astype({"stage": "Int64"})
    parameters["ms"] = milliseconds * parameters.value.where(parameters.parameter.isin(_TIMES))
    return RecordingFits(pd.DataFrame(scores), parameters.assign(**labels)[[*labels, *parameters]], curves)


_TIMES = ("tau1", "tau2", "latency", "smoothing")


def _r2(rows: pd.DataFrame, prediction: str) -> float:
    response = rows.response.to_numpy()
    return float(1 - np.square(rows[prediction].to_numpy() - response).mean() / response.var())
