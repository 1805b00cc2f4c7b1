"""What a cell takes from its study: the task, the network, the budget and the held-out conditions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from divnorm import lab
from divnorm.stimuli import TASKS, LabelledImages, NoiseTask, OneObjectProbe, SceneTask, TwoObjectProbe
from divnorm.studies import noise_suppression, object_scores
from divnorm.studies.novel_object.measurements import CONTRASTS, ONSETS
from divnorm.studies.object_networks import PROBE_IMAGES, RECIPES, SHIPPED_DATASET
from divnorm.studies.resensitization.measurements import CONDITIONS as DISTURBANCES
from divnorm.temporal import Sequential
from divnorm.temporal.networks import noise_network, novel_object_network

TASK = "task"
"""The condition that is the training task itself, on the test images."""

Scores = Iterator[tuple[str, float | None, float]]
"""A condition, its level if it has any, and the share of correct answers."""


class Design(NamedTuple):
    task: str
    network: Callable[[LabelledImages], Sequential]
    """With a ReLU after each convolution."""
    convolutions: int
    layers: tuple[int, ...]
    dataset: str
    epochs: int
    scores: Callable[[Sequential, LabelledImages, int], Scores]


def _in_noise(network: Sequential, images: LabelledImages, seed: int) -> Scores:
    names = {
        "training": TASK,
        "fresh": "fresh noise",
        "fresh-contrast": "contrast in fresh noise",
        "variance": "noise variance",
        "mean": "noise mean",
        "shift": "noise shift",
    }
    for (test, level), changes in noise_suppression.measurements.CONDITIONS.items():
        yield names.get(test, test), level, lab.accuracy(network, NoiseTask(images, **changes), seed).accuracy


def _answers(network: Sequential, task: SceneTask, seed: int) -> pd.DataFrame:
    return object_scores.answers({"cell": network}, task, seed)


def _by(answers: pd.DataFrame, **conditions: str) -> Scores:
    """The whole task, and then each level of some columns."""
    yield TASK, None, answers.correct.mean()
    for column, condition in conditions.items():
        for level, share in answers.groupby(column).correct.mean().items():
            if level >= 0:
                yield condition, level, share


def _among_objects(network: Sequential, images: LabelledImages, seed: int) -> Scores:
    yield from _by(_answers(network, TASKS["novel-object"](images), seed), objects="objects in view", frame="frame")
    probes = images[:PROBE_IMAGES]
    for contrast in CONTRASTS:
        probe = OneObjectProbe(probes, contrast=contrast)
        yield "contrast of one object", contrast, _answers(network, probe, seed).correct.mean()
    for onset in ONSETS:
        answers = _answers(network, TwoObjectProbe(probes, onset=onset), seed)
        yield "onset of a second object", onset, answers.correct[answers.frame >= onset].mean()


def _among_moving_objects(network: Sequential, images: LabelledImages, seed: int) -> Scores:
    yield from _by(_answers(network, TASKS["augmented"](images), seed), objects="objects in view", frame="frame")
    yield "still objects", None, _answers(network, TASKS["novel-object"](images[:PROBE_IMAGES]), seed).correct.mean()


def _among_replacements(network: Sequential, images: LabelledImages, seed: int) -> Scores:
    task = TASKS["replacement"](images)
    yield from _by(_answers(network, task, seed), objects="objects in view", idle="frames that the place was empty")
    for name, changes in DISTURBANCES.items():
        yield name, None, _answers(network, type(task)(images[:PROBE_IMAGES], **changes), seed).correct.mean()


def _noise_network(images: LabelledImages) -> Sequential:
    return noise_network(None, images.pixels.shape[1:])


def _object_network(images: LabelledImages) -> Sequential:
    channels, height, width = images.pixels.shape[1:]
    return novel_object_network(None, (channels, 2 * height, 2 * width))


def _of_objects(study: str, scores: Callable[[Sequential, LabelledImages, int], Scores]) -> Design:
    recipe = RECIPES[study]
    layers = (0, 1, 2, 3) if recipe.every_layer else (0,)
    return Design(recipe.task, _object_network, 4, layers, SHIPPED_DATASET, recipe.epochs, scores)


DESIGNS = {
    "noise-suppression": Design(
        "noise", _noise_network, 3, (0,), "cifar10", noise_suppression.THESIS_EPOCHS, _in_noise
    ),
    "novel-object": _of_objects("novel-object", _among_objects),
    "adaptation-depth": _of_objects("adaptation-depth", _among_moving_objects),
    "resensitization": _of_objects("resensitization", _among_replacements),
}
