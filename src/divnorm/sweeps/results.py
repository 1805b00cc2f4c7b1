"""Gathers the results of a sweep's cells into tables, and summarizes them over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from divnorm.errors import RunError
from divnorm.report import plots
from divnorm.studies.recipes import TRAINING_TASK
from divnorm.sweeps import figures
from divnorm.sweeps.cells import Cell, cell_name
from divnorm.sweeps.jobs import CellFolder
from divnorm.sweeps.mechanisms import NONE
from divnorm.temporal import Sequential

AXES = ["study", "mechanism", "layers", "seed"]
_MEASUREMENT = ["measure", "condition", "level"]
_LOWEST = {"accuracy": 0, "gain": -100}
_HIGHEST = {"accuracy": 100, "gain": 100}


@dataclass(repr=False, eq=False)
class SweepResult:
    """The state of each cell of a sweep, and the scores of those that are finished. `dn.sweep` returns one.

    Every table starts with the columns `study`, `mechanism` and `layers`. If a variant has a grid, every table ends
    with a column for each argument that it varies, such as `param_beta`.

    Attributes
    ----------
    folder : pathlib.Path
        The sweep's folder, which holds `report.html` and each of these tables as a CSV file.
    cells : pandas.DataFrame
        A row for each cell, with its `seed`, `status`, the `cause` of a failure, its `folder`, and the `device` and
        the `version` of divnorm that finished it.
    results : pandas.DataFrame
        A row for each cell, `measure`, `condition` and `level`, with its `value`. The measure `accuracy` is in percent,
        and `gain` is in points over the network without a mechanism that had the same seed. Where the condition is
        `layer`, the measure is one of the mechanism's parameters, and the level is the layer's number.
    summary : pandas.DataFrame
        The results over seeds: their `mean`, Student's 95% interval from `low` to `high`, the standard deviation `sd`
        and the number of `seeds`.
    training : pandas.DataFrame
        Each cell's training `loss` and `accuracy` (in percent), by `epoch`.

    Examples
    --------
    >>> import divnorm as dn
    >>> result = dn.sweep({"study": "noise-suppression", "dataset": "digits"}, "runs/noise", run=False)
    >>> result.progress
    '0 of 9 cells finished, 9 waiting'
    >>> list(result.summary.columns)
    ['study', 'mechanism', 'layers', 'measure', 'condition', 'level', 'mean', 'low', 'high', 'sd', 'seeds']
    """

    folder: Path
    cells: pd.DataFrame
    results: pd.DataFrame
    summary: pd.DataFrame
    training: pd.DataFrame
    _planned: Sequence[Cell] = field(default=())

    def __repr__(self) -> str:
        return f"<SweepResult in {self.folder}: {self.progress}>"

    @property
    def failures(self) -> pd.DataFrame:
        """Return the rows of `cells` that failed."""
        return self.cells[self.cells.status == "failed"]

    @property
    def progress(self) -> str:
        """Return in words how many cells are in each state."""
        counts = self.cells.status.value_counts()
        others = "".join(f", {count:,} {status}" for status, count in counts.items() if status != "finished")
        return f"{counts.get('finished', 0):,} of {len(self.cells):,} cells finished{others}"

    def load_network(self, index: int) -> Sequential:
        """Return a finished cell's trained network, even one with your own mechanism, which `dn.load` cannot build.

        Parameters
        ----------
        index : int
            The cell's row in `cells`.

        Returns
        -------
        Sequential
            The network, on the CPU and in evaluation mode.
        """
        cell = self._planned[index]
        if cell.job.result() is None:
            raise RunError(f"The cell {cell_name(cell)} is not finished, so it has no network. Run the sweep first.")
        return cell.load_network()

    def plot(self, ax: plots.AxesLike | None = None) -> Figure:
        """Plot each model's accuracy on its study's task, with a tick for each seed and the 95% interval of their mean.

        Of more than 30 models, the most accurate are drawn.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw into. By default a new figure is made.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the axes.
        """
        if self.results.empty:
            raise RunError(f"There is nothing to plot yet: {self.progress}.")
        results, summary = (self._task_accuracy(table) for table in (self.results, self.summary))
        styles = figures.model_styles(figures.most_accurate(summary.set_index("model")["mean"], figures.MAX_ROWS))
        with plots.style():
            figure, (axes,) = plots.panels(1, 1, figures.rows_height(styles), ax=ax)
            figures.draw_seeds(axes, results, summary, styles)
            axes.set_xlabel("Accuracy on the task (%)")
        return figure

    def _task_accuracy(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `results` or `summary` that hold accuracy on the training task, with a column `model`.

        That column names the mechanism and its layers, and also the study if the sweep has several.
        """
        table = figures.with_model_names(table[(table.measure == "accuracy") & (table.condition == TRAINING_TASK)])
        return table.assign(model=table.study + ": " + table.model) if self.results.study.nunique() > 1 else table


def gather_results(
    folder: Path, cells: Sequence[Cell], causes: Mapping[CellFolder, str], live: Mapping[str, str]
) -> SweepResult:
    """Read the cells' folders into tables.

    `causes` has the failures of this run, which may not have reached the disk. `live` has the state of each cell that
    is in SLURM's queue, by the name of its folder.
    """
    statuses = []
    measurements = []
    histories = []
    for cell in cells:
        axes = cell[: len(AXES)]
        path = f"cells/{cell.job.folder.path.name}"
        result = cell.job.result()
        if result is None:
            statuses.append((*axes, *_unfinished_status(cell.job.folder, causes, live), path, None, None))
            continue
        statuses.append((*axes, "finished", None, path, result["device"], result["version"]))
        measurements += [(*axes, "accuracy", condition, level, 100 * x) for condition, level, x in result["scores"]]
        measurements += [(*axes, parameter, "layer", layer, x) for parameter, layer, x in result["parameters"]]
        histories += [(*axes, epoch, loss, 100 * x) for epoch, loss, x in zip(*result["history"], strict=True)]

    results = pd.DataFrame(measurements, columns=[*AXES, *_MEASUREMENT, "value"])
    results = results.astype({"level": float, "value": float})
    results = pd.concat([results, _gains(results)], ignore_index=True)
    tables = {
        "cells": pd.DataFrame(statuses, columns=[*AXES, "status", "cause", "folder", "device", "version"]),
        "results": results,
        "summary": _summarize_over_seeds(results),
        "training": pd.DataFrame(histories, columns=[*AXES, "epoch", "loss", "accuracy"]),
    }
    grid_points = pd.DataFrame.from_dict({cell.mechanism: cell.swept.grid_point for cell in cells}, orient="index")
    for table in tables.values():
        for argument, values in grid_points.items():
            table[f"param_{argument}"] = table.mechanism.map(values)
    return SweepResult(folder, **tables, _planned=cells)


def _unfinished_status(
    folder: CellFolder, causes: Mapping[CellFolder, str], live: Mapping[str, str]
) -> tuple[str, str | None]:
    """Return the status of a cell that has no result, and the cause if it has failed."""
    if folder.path.name in live:
        return live[folder.path.name], None
    if cause := causes.get(folder) or folder.failure():
        return "failed", cause
    return "started" if folder.log.exists() else "waiting", None


def _gains(results: pd.DataFrame) -> pd.DataFrame:
    """Return rows with the measure "gain": each network's accuracy minus that of the network without adaptation.

    The two have the same seed, and so the same initial weights, batches and test sequences.
    """
    scores = results[(results.measure == "accuracy") & (results.condition != "layer")]
    keys = ["study", "seed", "condition", "level"]
    baseline = scores.loc[scores.mechanism == NONE, [*keys, "value"]]
    pairs = scores[scores.mechanism != NONE].merge(baseline, on=keys, suffixes=("", "_baseline"))
    return pairs.assign(measure="gain", value=pairs.value - pairs.value_baseline)[results.columns]


def _summarize_over_seeds(results: pd.DataFrame) -> pd.DataFrame:
    """Return each measurement's mean over seeds, with Student's 95% interval. A single seed has no interval."""
    keys = ["study", "mechanism", "layers", *_MEASUREMENT]
    summary = results.groupby(keys, sort=False, dropna=False).value.agg(mean="mean", sd="std", seeds="count")
    summary = summary.reset_index()
    margin = stats.t.ppf(0.975, summary.seeds - 1) * summary.sd / summary.seeds**0.5
    # A user's mechanism may have a parameter that is also called gain, and it has no such limits.
    scores = summary.measure.where(summary.condition != "layer")
    summary["low"] = (summary["mean"] - margin).clip(lower=scores.map(_LOWEST).astype(float))
    summary["high"] = (summary["mean"] + margin).clip(upper=scores.map(_HIGHEST).astype(float))
    return summary[[*keys, "mean", "low", "high", "sd", "seeds"]]
