"""The tasks by the names that the command and a network's notes use."""

from collections.abc import Callable
from typing import Any

from divnorm.data.labelled_images import LabelledImages
from divnorm.stimuli.augmentation import Augmentation, AugmentedTask
from divnorm.stimuli.noise import NoiseTask
from divnorm.stimuli.novel_object import NovelObjectTask
from divnorm.stimuli.replacement import ReplacementTask

TASKS: dict[str, Callable[[LabelledImages], Any]] = {
    "noise": NoiseTask,
    "novel-object": NovelObjectTask,
    "augmented": lambda images: AugmentedTask(NovelObjectTask(images)),
    "augmented-cumulative": lambda images: AugmentedTask(NovelObjectTask(images), Augmentation(cumulative=True)),
    "replacement": ReplacementTask,
}
