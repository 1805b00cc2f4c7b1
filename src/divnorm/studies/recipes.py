"""How the network of each study is built, trained and tested. Studies and sweeps both train through these recipes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import nn

from divnorm import lab
from divnorm._hooks import fork_rng
from divnorm.devices import CPU, default_device
from divnorm.stimuli import (
    TASKS,
    Dataset,
    LabelledImages,
    NoiseTask,
    OneObjectProbe,
    ReplacementTask,
    SceneTask,
    TwoObjectProbe,
)
from divnorm.studies.models import MechanismFactory
from divnorm.studies.scores import NEVER_USED, score_frames
from divnorm.temporal import Sequential
from divnorm.temporal.networks import noise_network, novel_object_network
from divnorm.training.loop import train

EPOCH_SIZE = 60_000
"""An epoch has this many sequences, on every data set (Lange 2023, section 2.1)."""

TRAINING_TASK = "task"
"""This names the test condition that is the training task itself, on the test images."""

# These are the held-out conditions of the noise task.
LOW_CONTRAST, HIGH_CONTRAST = NoiseTask.contrasts
UNSEEN_CONTRASTS = (0.4, 0.6, 0.8)
MATCHED_VARIANCE = 0.083  # The uniform training noise has a variance of 1/12.
NOISE_CONDITIONS: dict[tuple[str, float | None], dict[str, Any]] = {
    ("training", None): {},
    ("fresh", None): {"fresh": True},
    **{("contrast", c): {"contrasts": (c,)} for c in (LOW_CONTRAST, *UNSEEN_CONTRASTS, HIGH_CONTRAST)},
    **{("fresh-contrast", c): {"contrasts": (c,), "fresh": True} for c in (LOW_CONTRAST, HIGH_CONTRAST)},
    **{("variance", v): {"variance": v} for v in (0.01, 0.02, 0.04, MATCHED_VARIANCE, 0.16, 0.32, 0.64)},
    **{("mean", m): {"variance": MATCHED_VARIANCE, "offset": m} for m in (-0.4, -0.2, -0.1, 0, 0.1, 0.2, 0.4)},
    **{("shift", pixels): {"shift": pixels} for pixels in (0, 1, 2, 4, 6, 16)},
}
"""Each test and level has the arguments of `NoiseTask` that differ from training. By default contrasts are mixed."""

# These are the held-out conditions of the tasks with objects.
ONSETS = (2, 5, 15)
CONTRASTS = (0.2, 0.4, 0.6, 0.8, 1.0)
DISTURBANCES: dict[str, dict[str, Any]] = {"noise": {"noise": 0.05}, "contrast drift": {"contrast_drift": 0.3}}
PROBE_IMAGES = 1_000
"""Each held-out condition with objects is scored on this many test images."""


class ConditionScore(NamedTuple):
    """The fraction of correct answers in one test condition, at one level if the condition has levels."""

    condition: str
    level: float | None
    accuracy: float


@dataclass(frozen=True)
class Recipe:
    """The task, network, training budget and held-out tests of one study. `dataclasses.replace` makes a variant."""

    task: str
    """This is the training task's name in `stimuli.TASKS`."""
    dataset: str
    """This data set is used unless the user chooses another."""
    backbone: Callable[[LabelledImages], Sequential]
    """This function builds the network for some images, with a plain ReLU after each convolution."""
    convolutions: int
    layers: tuple[int, ...]
    """A mechanism replaces the ReLU after each of these convolutions, which count from 0."""
    evaluate: Callable[[Sequential, LabelledImages, int], Iterator[ConditionScore]]
    """This function takes a trained network, the test images and a seed, and scores each held-out condition."""
    epochs: int
    epoch_size: int = EPOCH_SIZE
    batch_size: int = 64
    learning_rate: float = 1e-3

    def build(self, images: LabelledImages, mechanism: MechanismFactory | None, seed: int) -> Sequential:
        """Return an untrained network. Its convolutions and linear layers depend on the seed, not on the mechanism."""
        with fork_rng(CPU, seed=seed):
            network = self.backbone(images)
            if mechanism is not None:
                activations = activation_indices(network)
                for index in (activations[layer] for layer in self.layers):
                    network[index] = mechanism(len(network[index - 1].get_parameter("weight")))
        return network

    def train(
        self,
        data: Dataset,
        mechanism: MechanismFactory | None,
        *,
        seed: int,
        checkpoint: Path,
        progress: str | None = None,
        ddp: bool = True,
    ) -> tuple[Sequential, pd.DataFrame]:
        """Build a network and train it on the default device, and return it with its history.

        The network's `notes` record the task, data set, budget, seed and history, and are saved with it.
        `checkpoint`, `progress` and `ddp` are passed to `dn.train`.
        """
        network = self.build(data.train, mechanism, seed).to(default_device())
        budget: dict[str, Any] = {
            "epochs": self.epochs,
            "epoch_size": self.epoch_size,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "seed": seed,
        }
        task = TASKS[self.task](data.train)
        history = train(network, task, checkpoint=checkpoint, progress=progress, ddp=ddp, **budget)
        network.notes = {"task": self.task, "dataset": data.name, **budget, "history": history.round(5).to_dict("list")}
        return network, history


def activation_indices(network: Sequential) -> list[int]:
    """Return the index of the layer that follows each convolution, which is a ReLU or a mechanism."""
    return [index for index, layer in enumerate(network, start=1) if isinstance(layer, nn.Conv2d)]


def _noise_backbone(images: LabelledImages) -> Sequential:
    """Build the network for the noise task, whose frames have the size of one image."""
    return noise_network(None, images.pixels.shape[1:])


def _object_backbone(images: LabelledImages) -> Sequential:
    """Build the network for scenes, whose frames have room for one image in each quadrant."""
    channels, height, width = images.pixels.shape[1:]
    return novel_object_network(None, (channels, 2 * height, 2 * width))


def _evaluate_in_noise(network: Sequential, images: LabelledImages, seed: int) -> Iterator[ConditionScore]:
    """Score a network in the training noise, and at other contrasts and in other kinds of noise."""
    names = {
        "training": TRAINING_TASK,
        "fresh": "fresh noise",
        "contrast": "contrast",
        "fresh-contrast": "contrast in fresh noise",
        "variance": "noise variance",
        "mean": "noise mean",
        "shift": "noise shift",
    }
    for (test, level), changes in NOISE_CONDITIONS.items():
        yield ConditionScore(names[test], level, lab.accuracy(network, NoiseTask(images, **changes), seed).accuracy)


def _evaluate_novel_objects(network: Sequential, images: LabelledImages, seed: int) -> Iterator[ConditionScore]:
    """Score a network on the novel-object task, on one object by its contrast, and on a second one by its onset."""
    yield from _task_scores(network, TASKS["novel-object"](images), seed, frame="frame")
    probe_images = images[:PROBE_IMAGES]
    for contrast in CONTRASTS:
        frames = _frames(network, OneObjectProbe(probe_images, contrast=contrast), seed)
        yield ConditionScore("contrast of one object", contrast, frames.correct.mean())
    for onset in ONSETS:
        frames = _frames(network, TwoObjectProbe(probe_images, onset=onset), seed)
        yield ConditionScore("onset of a second object", onset, frames.correct[frames.frame >= onset].mean())


def _evaluate_moving_objects(network: Sequential, images: LabelledImages, seed: int) -> Iterator[ConditionScore]:
    """Score a network on naming the newest object, when the objects move and flicker, and when they keep still."""
    yield from _task_scores(network, TASKS["augmented"](images), seed, frame="frame")
    frames = _frames(network, TASKS["novel-object"](images[:PROBE_IMAGES]), seed)
    yield ConditionScore("still objects", None, frames.correct.mean())


def _evaluate_replacements(network: Sequential, images: LabelledImages, seed: int) -> Iterator[ConditionScore]:
    """Score a network on the task in which new objects replace old ones, also with noise or a drifting contrast."""
    yield from _task_scores(network, ReplacementTask(images), seed, idle="frames that the place was empty")
    for name, changes in DISTURBANCES.items():
        frames = _frames(network, ReplacementTask(images[:PROBE_IMAGES], **changes), seed)
        yield ConditionScore(name, None, frames.correct.mean())


def _task_scores(network: Sequential, task: SceneTask, seed: int, **conditions: str) -> Iterator[ConditionScore]:
    """Yield a network's accuracy on a task with objects: overall, by the objects in view, and by other columns.

    Each keyword names a further column of `score_frames` to group by, and gives the condition's name for it.
    """
    frames = _frames(network, task, seed)
    yield ConditionScore(TRAINING_TASK, None, frames.correct.mean())
    for column, condition in {"objects": "objects in view", **conditions}.items():
        for level, accuracy in frames.groupby(column).correct.mean().items():
            if level != NEVER_USED:
                yield ConditionScore(condition, level, accuracy)


def _frames(network: Sequential, task: SceneTask, seed: int) -> pd.DataFrame:
    """Test one network on a task, and return a row for each sequence and frame."""
    return score_frames({"network": network}, task, seed)


_NOVEL_OBJECT = Recipe(
    task="novel-object",
    dataset="fashion-mnist",
    backbone=_object_backbone,
    convolutions=4,
    layers=(0,),
    evaluate=_evaluate_novel_objects,
    epochs=10,
)
RECIPES = {
    "noise-suppression": Recipe(
        task="noise",
        dataset="cifar10",
        backbone=_noise_backbone,
        convolutions=3,
        layers=(0,),
        evaluate=_evaluate_in_noise,
        epochs=20,
    ),
    "novel-object": _NOVEL_OBJECT,
    "adaptation-depth": replace(
        _NOVEL_OBJECT, task="augmented", layers=(0, 1, 2, 3), evaluate=_evaluate_moving_objects, epochs=50
    ),
    "resensitization": replace(_NOVEL_OBJECT, task="replacement", evaluate=_evaluate_replacements),
}
"""Each study that trains has a recipe. The budgets of the first three are those of Lange (2023), section 2.1."""
