"""The work of one cell: train a network, and score it on its study's held-out conditions."""

import math
import shutil
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

import divnorm
from divnorm.devices import CPU, default_device, device_of, seeded
from divnorm.errors import DataError, ModelFileError
from divnorm.stimuli import TASKS, Dataset, load_dataset
from divnorm.store.models import load, save
from divnorm.sweeps import mechanisms
from divnorm.sweeps.designs import DESIGNS
from divnorm.temporal import Mechanism, Sequential
from divnorm.training.checkpoint import DamagedCheckpointError
from divnorm.training.loop import train

BUDGET = ("epochs", "epoch_size", "batch_size", "learning_rate")
_COURSE, _MOST_POINTS = ("epoch", "loss", "accuracy"), 100
_dataset = lru_cache(2)(load_dataset)


def fingerprint(data: Dataset) -> list[str]:
    """The digits are drawn by code, which another processor may round otherwise."""
    return [data.name] if data.name == "digits" else [data.train.checksum, data.test.checksum]


def train_and_score(folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    training = request["identity"]["training"]
    data = _dataset(training["dataset"], request["data"])
    if fingerprint(data) != training["images"]:
        raise DataError(f"The images of {data.name} here are not those that the sweep read. Give it one data folder.")
    network = _trained(folder, training, data).to(default_device())
    images = data.test[: request["identity"]["test_images"]]
    scores = DESIGNS[training["study"]].scores(network, images, training["seed"])
    device, history = device_of(network), network.notes["history"]
    return {
        "scores": [[name, None if level is None else float(level), float(share)] for name, level, share in scores],
        "parameters": [
            [name, depth, float(values.detach().mean())]
            for depth, place in enumerate(_places(network))
            if isinstance(layer := network[place], Mechanism)
            for name, values in layer.natural_values().items()
        ],
        "history": [history[name][:: -math.ceil(len(history[name]) / _MOST_POINTS)][::-1] for name in _COURSE],
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "version": divnorm.__version__,
    }


def initial_network(training: dict[str, Any], data: Dataset) -> Sequential:
    """Those of one seed start from the same weights, whatever their mechanisms."""
    with seeded(CPU, training["seed"]):
        network = DESIGNS[training["study"]].network(data.train)
    for place in (_places(network)[depth] for depth in training["layers"]):
        network[place] = mechanisms.build(training["mechanism"], len(network[place - 1].get_parameter("weight")))
    return network


def _trained(folder: Path, training: dict[str, Any], data: Dataset) -> Sequential:
    """The folder is this cell's own, so whatever is damaged in it is made again."""
    file, checkpoints, network = folder / "model.safetensors", folder / "checkpoints", None
    with suppress(ModelFileError):
        network = load(file)
    if getattr(network, "notes", {}).get("cell") != training:
        try:
            network = _train(training, data, checkpoints)
        except DamagedCheckpointError:
            shutil.rmtree(checkpoints)
            network = _train(training, data, checkpoints)
        save(network, file)
    shutil.rmtree(checkpoints, ignore_errors=True)
    return load(file)


def _train(training: dict[str, Any], data: Dataset, checkpoints: Path) -> Sequential:
    network, task = initial_network(training, data).to(default_device()), DESIGNS[training["study"]].task
    budget = {name: training[name] for name in (*BUDGET, "seed")}
    checkpoint = checkpoints / "network.safetensors"
    history = train(network, TASKS[task](data.train), checkpoint=checkpoint, progress=None, ddp=False, **budget)
    network.notes = {"task": task, "dataset": data.name, **budget, "cell": training}
    network.notes |= {"history": history.round(5).to_dict("list")}
    return network


def _places(network: Sequential) -> list[int]:
    """Where each convolution's activation is."""
    return [place for place, layer in enumerate(network, start=1) if isinstance(layer, nn.Conv2d)]
