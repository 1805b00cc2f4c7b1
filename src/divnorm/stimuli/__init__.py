"""Images, gratings, the sequences that tasks make, and readers of users' files."""

from divnorm.stimuli.datasets import DATASETS, datasets_in, load_dataset
from divnorm.stimuli.gratings import Grating, display
from divnorm.stimuli.images import Dataset, LabelledImages
from divnorm.stimuli.noise import NoiseTask
from divnorm.stimuli.novel_object import NovelObjectTask
from divnorm.stimuli.photographs import random_patches, read_image
from divnorm.stimuli.task import Batch, Task, batches

__all__ = [
    "DATASETS",
    "Batch",
    "Dataset",
    "Grating",
    "LabelledImages",
    "NoiseTask",
    "NovelObjectTask",
    "Task",
    "batches",
    "datasets_in",
    "display",
    "load_dataset",
    "random_patches",
    "read_image",
]
