"""Accuracy on the tasks of objects, by frame and by what the frame shows. Accuracies are in percent."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from divnorm import lab
from divnorm.devices import device_of
from divnorm.report.page import Claim
from divnorm.report.progress import progress_bar
from divnorm.stimuli import SceneTask
from divnorm.studies.models import MODELS
from divnorm.studies.object_networks import Networks


def answers(networks: Networks, task: SceneTask, seed: int, label: str = "Testing") -> pd.DataFrame:
    """A row for each model, sequence and frame: whether the answer is `correct`, and how many `objects` it shows.

    `idle` is how long the newest object's quadrant had been empty when it came, or -1 if it had always been.
    """
    tables, done = [], 0
    with progress_bar() as bar:
        line = bar.add_task(label, total=len(task.images), note="")
        for scene, batch in task.trials(seed=seed, device=device_of(next(iter(networks.values())))):
            count, time = batch.labels.shape
            earlier = (scene.quadrants[:, :, None] == scene.quadrants[:, None]) & (
                scene.onsets[:, :, None] > scene.onsets[:, None]
            )
            idle = np.where(earlier.any(-1), scene.onsets - np.where(earlier, scene.offsets[:, None], 0).max(-1), -1)
            shown = {
                "sequence": np.repeat(done + np.arange(count), time),
                "frame": np.tile(np.arange(time), count),
                "objects": scene.visible().sum(-1).ravel(),
                "idle": np.take_along_axis(idle, scene.newest(), 1).ravel(),
            }
            for name, network in networks.items():
                with lab.evaluating(network):
                    correct = lab.answers(network, batch).argmax(-1) == batch.labels
                tables.append(pd.DataFrame({"model": name, **shown, "correct": correct.flatten().cpu().numpy()}))
            done += count
            bar.advance(line, count)
    return pd.concat(tables, ignore_index=True)


def accuracy_by(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The share of frames that are correct. The interval counts only the sequences, so it is conservative."""
    rows = []
    for levels, own in table.groupby(["model", *columns], sort=False):
        sequences = own.sequence.nunique()
        score = lab.Accuracy.of(own.correct.mean() * sequences, sequences)
        rows.append((*levels, 100 * score.accuracy, 100 * score.low, 100 * score.high, sequences))
    found = pd.DataFrame(rows, columns=["model", *columns, "percent", "low", "high", "sequences"])
    order = {name: number for number, name in enumerate(MODELS)}
    return found.sort_values(["model", *columns], key=lambda x: x.map(order) if x.name == "model" else x)


def value(table: pd.DataFrame, column: str = "percent", **levels: Any) -> float:
    """The mean over the rows with these levels. A level may be a list or a range."""
    for name, level in levels.items():
        table = table[table[name].isin(level) if isinstance(level, list | range) else table[name] == level]
    return float(table[column].mean())


def four_object_claims(by_objects: pd.DataFrame, model: str) -> Iterator[Claim]:
    four = value(by_objects, model=model, objects=4)
    gain = four - value(by_objects, model="none", objects=4)
    yield Claim("four-objects", "beats no adaptation among four objects.", "Gain, points", gain, low=25)
    loss = value(by_objects, model=model, objects=1) - four
    yield Claim("barely-drops", "does nearly as well with four objects as with one.", "Loss, points", loss, high=10)
