"""The figure with which each study of objects opens."""

from matplotlib.figure import Figure

from divnorm.stimuli import Batch, Dataset, SceneTask, batches
from divnorm.studies import diagrams
from divnorm.temporal import Sequential

_ROWS, _COLUMNS = 4, 5


def busiest_sequence(task: SceneTask, seed: int) -> Batch:
    """Of the first few, the one whose answer changes most often. It has no batch axis."""
    frames, labels = next(batches(task, 16, seed))
    busiest = (labels.diff() != 0).sum(1).argmax()
    return Batch(frames[busiest], labels[busiest])


def task_and_network(task: SceneTask, network: Sequential, data: Dataset, seed: int) -> Figure:
    """Twenty frames of one sequence with their answers, beside the network."""
    frames, labels = busiest_sequence(task, seed)
    times = range(0, len(frames), len(frames) // (_ROWS * _COLUMNS))
    titles = [f"{t}: {data.classes[labels[t]]}" for t in times]

    figure = diagrams.blank_figure(5.2)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(3, 2)).flat
    grid = diagrams.part(left, "a  A sequence, by frame and answer").subplots(_ROWS, _COLUMNS).ravel()
    diagrams.filmstrip(grid, frames[times], titles, cmap="gray", vmax=1)
    diagrams.network(diagrams.part(right, "b  The network").subplots(), network)
    return figure
