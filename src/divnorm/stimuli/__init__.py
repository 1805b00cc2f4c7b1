"""Images, gratings, the sequences that tasks make, and readers of users' files."""

from divnorm.data.datasets import DATASETS, datasets_in, load_dataset
from divnorm.data.labelled_images import Dataset, LabelledImages
from divnorm.data.photographs import random_patches, read_frames, read_image, sample_photographs
from divnorm.stimuli.augmentation import Augmentation, AugmentedTask
from divnorm.stimuli.catalogue import TASKS
from divnorm.stimuli.displays import border_display, gabor, search_display
from divnorm.stimuli.gratings import Grating, display
from divnorm.stimuli.noise import NoiseTask, QuadrantNoiseTask
from divnorm.stimuli.novel_object import NovelObjectTask, OneObjectProbe, TwoObjectProbe
from divnorm.stimuli.replacement import ReplacementTask
from divnorm.stimuli.scenes import Scene, SceneTask, quadrant_mask
from divnorm.stimuli.task import Batch, Task, batch_on, batches

__all__ = [
    "DATASETS",
    "TASKS",
    "Augmentation",
    "AugmentedTask",
    "Batch",
    "Dataset",
    "Grating",
    "LabelledImages",
    "NoiseTask",
    "NovelObjectTask",
    "OneObjectProbe",
    "QuadrantNoiseTask",
    "ReplacementTask",
    "Scene",
    "SceneTask",
    "Task",
    "TwoObjectProbe",
    "batch_on",
    "batches",
    "border_display",
    "datasets_in",
    "display",
    "gabor",
    "load_dataset",
    "quadrant_mask",
    "random_patches",
    "read_frames",
    "read_image",
    "sample_photographs",
    "search_display",
]
