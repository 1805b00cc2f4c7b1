"""The measurements of the study of noise suppression, each of which gives one table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from divnorm import lab
from divnorm.devices import device_of
from divnorm.report.progress import progress_bar
from divnorm.stimuli import LabelledImages, NoiseTask, batches
from divnorm.studies.models import MODELS, Networks
from divnorm.studies.recipes import LOW_CONTRAST, NOISE_CONDITIONS
from divnorm.temporal import Mechanism, Sequential

PUBLISHED = {"alpha": 0.43, "beta": 4.14, "weight": 1.015}
"""The thesis's additive model learned this α and β on CIFAR-10 (section 3.2), which give this weight α(1−α)β."""


def accuracy_table(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Return each model's accuracy in each test condition. All models see the same images in the same noise."""
    rows = []
    with progress_bar() as bar:
        progress = bar.add_task("Testing", total=len(networks) * len(NOISE_CONDITIONS), note="")
        for name, network in networks.items():
            for (test, level), changes in NOISE_CONDITIONS.items():
                score = lab.accuracy(network, NoiseTask(images, **changes), seed)
                rows.append({"model": name, "test": test, "level": level, **score._asdict()})
                bar.advance(progress)
    return pd.DataFrame(rows)


def parameter_table(networks: Networks) -> pd.DataFrame:
    """Return the initial and the learned value of each parameter of each model's mechanism."""
    rows = []
    for name, network in networks.items():
        make_mechanism = MODELS[name].mechanism
        mechanism = network[1]
        if make_mechanism is not None and isinstance(mechanism, Mechanism):
            initial = _parameters(make_mechanism(len(network[0].get_parameter("weight"))))
            rows += [(name, key, initial[key], learned) for key, learned in _parameters(mechanism).items()]
    return pd.DataFrame(rows, columns=["model", "parameter", "initial", "learned"])


def _parameters(mechanism: Mechanism) -> dict[str, float]:
    """Return a mechanism's parameters as numbers. An additive one also gets `weight`, which is α(1−α)β.

    That is the multiple of its response to a frame which it subtracts two frames later, after a blank.
    """
    values = {name: value.item() for name, value in mechanism.natural_values().items()}
    _add_subtraction_weight(values)
    return values


def _add_subtraction_weight(parameters: dict[str, Any] | pd.DataFrame) -> None:
    """Add the entry `weight`, which is α(1−α)β, to the parameters of an additive mechanism, and leave others alone.

    That is the multiple of its response to a frame which the mechanism subtracts two frames later, after a blank.
    """
    if "beta" in parameters:
        parameters["weight"] = parameters["alpha"] * (1 - parameters["alpha"]) * parameters["beta"]


def feature_maps(network: Sequential, frames: Tensor) -> Tensor:
    """Return the first layer's responses, after adaptation and before pooling, as `[batch, time, maps, y, x]`."""
    with lab.evaluating(network):
        return network[:2](frames.to(device_of(network))).cpu()


def first_layer_table(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Return each network's mean first-layer response to each frame of 256 low-contrast sequences of the noise task.

    `subtraction_weight` measures how much of the first frame, the noise alone, the layer subtracts from the last.
    """
    repeated = next(batches(NoiseTask(images, (LOW_CONTRAST,)), 256, seed)).frames
    fresh = next(batches(NoiseTask(images, (LOW_CONTRAST,), fresh=True), 256, seed)).frames
    rows = []
    for name, network in networks.items():
        by_frame = feature_maps(network, repeated).mean((0, 2, 3, 4)).tolist()
        in_fresh_noise = feature_maps(network, fresh)[:, -1].mean().item()
        rows.append((name, *by_frame, in_fresh_noise, lab.subtraction_weight(network[:2], repeated)))
    return pd.DataFrame(
        rows, columns=["model", "adapter", "blank", "test_repeated", "test_fresh", "subtraction_weight"]
    )


def training_table(histories: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Join the models' training histories into a table with a row for each model, step and quantity."""
    tables = []
    for name, history in histories.items():
        wide = history.rename(columns=lambda column: column.rpartition(".")[2]).assign(model=name)
        _add_subtraction_weight(wide)
        tables.append(wide.melt(["model", "step", "epoch"], var_name="quantity"))
    return pd.concat(tables, ignore_index=True)
