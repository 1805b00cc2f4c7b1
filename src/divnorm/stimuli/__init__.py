"""Labelled images, and the sequences that tasks make of them."""

from divnorm.stimuli.datasets import DATASETS, datasets_in, load_dataset
from divnorm.stimuli.images import Dataset, LabelledImages
from divnorm.stimuli.noise import NoiseTask
from divnorm.stimuli.novel_object import NovelObjectTask
from divnorm.stimuli.task import Batch, Task, batches

__all__ = [
    "DATASETS",
    "Batch",
    "Dataset",
    "LabelledImages",
    "NoiseTask",
    "NovelObjectTask",
    "Task",
    "batches",
    "datasets_in",
    "load_dataset",
]
