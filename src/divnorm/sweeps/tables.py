"""Gathers the cells' results, and summarizes them over seeds. Accuracies are in percent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from scipy import stats

from divnorm.sweeps.cell_folders import CellFolder
from divnorm.sweeps.grid import AXES, Cell
from divnorm.sweeps.mechanisms import NONE

ACCURACY, GAIN, LAYER = "accuracy", "gain", "layer"
FINISHED, FAILED = "finished", "failed"
_LEAST, _MOST = {ACCURACY: 0, GAIN: -100}, {ACCURACY: 100, GAIN: 100}
_MODEL, _MEASURE = AXES[:-1], ["measure", "condition", "level"]


@dataclass
class Sweep:
    """What a sweep has found so far."""

    folder: Path
    cells: pd.DataFrame
    """A row for each cell, with its `status`, the `cause` of a failure, and its `folder`."""
    results: pd.DataFrame
    """A row for each cell, `measure`, `condition` and `level`, with its `value`."""
    summary: pd.DataFrame
    """The same over seeds: `mean`, the 95% interval from `low` to `high`, `sd` and the number of `seeds`."""
    training: pd.DataFrame

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of `cells` that failed."""
        return self.cells[self.cells.status == FAILED]

    @property
    def progress(self) -> str:
        """How many cells are in each state, in words."""
        counts = self.cells.status.value_counts()
        others = "".join(f", {count:,} {status}" for status, count in counts.items() if status != FINISHED)
        return f"{counts.get(FINISHED, 0):,} of {len(self.cells):,} cells finished{others}"


def gather(folder: Path, cells: Sequence[Cell], causes: Mapping[CellFolder, str], live: Mapping[str, str]) -> Sweep:
    """`causes` has failures that may not have reached the disk, and `live` the states of cells in SLURM's queue."""
    listed, measured, courses = [], [], []
    for *axes, job in cells:
        result, name = job.result(), job.folder.path.name
        cause = None if result or name in live else causes.get(job.folder) or job.folder.failure()
        waiting = "started" if job.folder.log.exists() else "waiting"
        status = FINISHED if result else FAILED if cause else live.get(name, waiting)
        origin = (result["device"], result["version"]) if result else (None, None)
        listed.append((*axes, status, cause, f"cells/{name}", *origin))
        if result:
            measured += [(*axes, ACCURACY, condition, level, 100 * x) for condition, level, x in result["scores"]]
            measured += [(*axes, parameter, LAYER, depth, x) for parameter, depth, x in result["parameters"]]
            courses += [(*axes, epoch, loss, 100 * x) for epoch, loss, x in zip(*result["history"], strict=True)]
    results = pd.DataFrame(measured, columns=[*AXES, *_MEASURE, "value"]).astype({"level": float, "value": float})
    results = pd.concat([results, _gains(results)], ignore_index=True)
    return Sweep(
        folder,
        pd.DataFrame(listed, columns=[*AXES, "status", "cause", "folder", "device", "version"]),
        results,
        over_seeds(results),
        pd.DataFrame(courses, columns=[*AXES, "epoch", "loss", "accuracy"]),
    )


def over_seeds(results: pd.DataFrame) -> pd.DataFrame:
    """Student's interval for the mean. One seed has none."""
    groups = results.groupby([*_MODEL, *_MEASURE], sort=False, dropna=False).value
    found = groups.agg(mean="mean", sd="std", seeds="count").reset_index()
    margin = stats.t.ppf(0.975, found.seeds - 1) * found.sd / found.seeds**0.5
    least, most = (found.measure.map(ends).astype(float) for ends in (_LEAST, _MOST))
    found = found.assign(low=(found["mean"] - margin).clip(lower=least), high=(found["mean"] + margin).clip(upper=most))
    return found[[*_MODEL, *_MEASURE, "mean", "low", "high", "sd", "seeds"]]


def _gains(results: pd.DataFrame) -> pd.DataFrame:
    """Accuracy less that without adaptation, for the same seed: the same initial weights, batches and test."""
    scores, keys = results[results.measure == ACCURACY], ["study", "seed", "condition", "level"]
    baseline = scores.loc[scores.mechanism == NONE, [*keys, "value"]]
    pairs = scores[scores.mechanism != NONE].merge(baseline, on=keys, suffixes=("", "_without"))
    return pairs.assign(measure=GAIN, value=pairs.value - pairs.value_without)[results.columns]
