"""The cells of a sweep: which ones a grid has, and how a worker trains and scores the network of each."""

import math
import pickle
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

import divnorm
from divnorm.devices import default_device, device_of
from divnorm.errors import ArgumentError, DataError, ModelFileError
from divnorm.stimuli import Dataset, load_dataset
from divnorm.store.files import json_digest
from divnorm.store.models import load, save
from divnorm.studies.models import MechanismFactory
from divnorm.studies.recipes import RECIPES, Recipe, activation_indices
from divnorm.sweeps.config import MAX_CELLS, SweepConfig
from divnorm.sweeps.jobs import CellFolder, CellJob
from divnorm.sweeps.mechanisms import NONE, SweptMechanism, resolve_mechanisms
from divnorm.temporal import Mechanism, Sequential
from divnorm.training.checkpoint import DamagedCheckpointError

_BUDGET = ("epochs", "epoch_size", "batch_size", "learning_rate")
_MAX_HISTORY_ROWS = 100
_PUBLISHED_TEST_IMAGES = 10_000  # Each data set that can be downloaded has this many.
_cached_dataset = lru_cache(2)(load_dataset)


class Cell(NamedTuple):
    """One point of a sweep's grid, with the job that trains and scores its network."""

    study: str
    mechanism: str
    layers: str
    """This label is like "0+1", or is "none" if there is no mechanism."""
    seed: int
    swept: SweptMechanism
    job: CellJob

    def load_network(self) -> Sequential:
        """Return the cell's trained network, on the CPU and in evaluation mode."""
        training = self.job.identity["training"]
        data = load_dataset(training["dataset"], self.job.details["data"])
        return _load_network(self.job.folder.path, training, data, self.swept.factory)


class _DatasetIdentity(NamedTuple):
    """The checksums of a data set's images, and its number of test images.

    The checksums go into the names of a sweep's folders, so results from other images are never reused.
    """

    checksums: list[str]
    test_images: int


def model_name(mechanism: str, layers: str) -> str:
    """Return the name under which reports show the networks with this mechanism after these layers."""
    return "No adaptation" if mechanism == NONE else f"{mechanism} after conv {layers}"


def cell_name(cell: Any) -> str:
    """Return a name in words for a `Cell`, or for a row of the table of cells."""
    return f"{cell.study}, {model_name(cell.mechanism, cell.layers)}, seed {cell.seed}"


def plan_cells(config: SweepConfig, folder: Path, *, download: bool = True) -> list[Cell]:
    """Return a sweep's cells, one for each combination of study, mechanism, layers and seed, each with its job.

    A cell's folder is named for what it trains, so a changed grid in the same `folder` reuses its results.
    """
    mechanisms = resolve_mechanisms(config)
    models = []
    for study in dict.fromkeys(config.study):
        layer_sets = _layer_sets(config, study)
        for mechanism in mechanisms:
            models += [(study, mechanism, layers) for layers in (layer_sets if mechanism.factory else [()])]
    seeds = dict.fromkeys(config.seed)
    if (count := len(models) * len(seeds)) > MAX_CELLS:
        raise ArgumentError(f"This grid has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it into several.")

    # The data sets are read here, so that a download happens once, and not on a compute node.
    names = {study: config.dataset or RECIPES[study].dataset for study in config.study}
    datasets = {name: _identify_dataset(name, config.data, folder, download) for name in dict.fromkeys(names.values())}
    cells = []
    for (study, mechanism, layers), seed in product(models, seeds):
        dataset = datasets[names[study]]
        training = {
            "study": study,
            "mechanism": mechanism.description,
            "layers": list(layers),
            "seed": seed,
            "dataset": names[study],
            "images": dataset.checksums,
            **{key: getattr(config, key) or getattr(RECIPES[study], key) for key in _BUDGET},
        }
        label = "+".join(map(str, layers)) or NONE
        model = f"{mechanism.description['type']}-{label}" if layers else NONE
        job = CellJob(
            CellFolder(folder / "cells" / f"{study}-{model}-seed-{seed}-{json_digest(training)[:10]}"),
            partial(train_and_score, mechanism.pickled_factory),
            {"training": training, "test_images": min(config.test_images or math.inf, dataset.test_images)},
            {"data": config.data},
        )
        cells.append(Cell(study, mechanism.name, label, seed, mechanism, job))
    return cells


def _layer_sets(config: SweepConfig, study: str) -> list[tuple[int, ...]]:
    """Return each distinct set of convolutions that gets a mechanism in this study's network."""
    recipe = RECIPES[study]
    sets = [
        tuple(range(recipe.convolutions) if layers == "all" else sorted(set(layers)))
        for layers in config.layers or [list(recipe.layers)]
    ]
    if (deepest := max(map(max, sets))) >= recipe.convolutions:
        raise ArgumentError(
            f"The network of {study} has no layer {deepest}. They count from 0 to {recipe.convolutions - 1}."
        )
    return list(dict.fromkeys(sets))


def _identify_dataset(name: str, data_folder: str | None, sweep_folder: Path, download: bool) -> _DatasetIdentity:
    """Return the checksums of a data set's images, and its number of test images.

    If the images are not here and may not be downloaded, the checksums come from the jobs already in `sweep_folder`.
    """
    try:
        data = load_dataset(name, data_folder, download=download)
    except DataError:
        if download:
            raise
        candidates = set()
        for request in filter(None, (CellFolder(path).read("request") for path in sweep_folder.glob("cells/*/"))):
            training = request["identity"]["training"]
            if training["dataset"] == name and (request["data"] is None) == (data_folder is None):
                candidates.add(tuple(training["images"]))
        if data_folder is not None and len(candidates) != 1:
            raise
        return _DatasetIdentity(list(min(candidates, default=())), _PUBLISHED_TEST_IMAGES)
    return _DatasetIdentity(_image_checksums(data), len(data.test))


def _image_checksums(data: Dataset) -> list[str]:
    """Return the checksums of a data set's training and test images.

    The built-in digits give only their name, since they are rendered with small differences on different processors.
    """
    return [data.name] if data.name == "digits" else [data.train.checksum, data.test.checksum]


def train_and_score(pickled_factory: bytes, folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Train a cell's network unless it is saved already, and return its scores, parameters and history."""
    training = request["identity"]["training"]
    data = _cached_dataset(training["dataset"], request["data"])
    if _image_checksums(data) != training["images"]:
        raise DataError(f"The images of {data.name} here are not those that the sweep read. Give it one data folder.")
    factory = pickle.loads(pickled_factory)  # These bytes came with the job, from the process that planned it.
    network = _load_or_train(folder, training, data, factory).to(default_device())
    test_images = data.test[: request["identity"]["test_images"]]
    scores = RECIPES[training["study"]].evaluate(network, test_images, training["seed"])

    history = network.notes["history"]
    stride = math.ceil(len(history["epoch"]) / _MAX_HISTORY_ROWS)
    device = device_of(network)
    return {
        "scores": [
            [name, None if level is None else float(level), float(accuracy)] for name, level, accuracy in scores
        ],
        "parameters": _mechanism_parameters(network),
        # Counting from the end keeps the last row.
        "history": [history[column][::-stride][::-1] for column in ("epoch", "loss", "accuracy")],
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "version": divnorm.__version__,
    }


def cell_recipe(training: dict[str, Any]) -> Recipe:
    """Return a study's training recipe, with the adapting layers and the budget from a sweep's dict `training`."""
    budget = {key: training[key] for key in _BUDGET}
    return replace(RECIPES[training["study"]], layers=tuple(training["layers"]), **budget)


def _load_or_train(
    folder: Path, training: dict[str, Any], data: Dataset, factory: MechanismFactory | None
) -> Sequential:
    """Load the network that a sweep's cell has saved in `folder`, or else train it as `training` says and save it.

    A damaged model file or checkpoint is made again.
    """
    checkpoints = folder / "checkpoints"
    network = None
    with suppress(ModelFileError):
        network = _load_network(folder, training, data, factory)
    if network is None:
        options = {"seed": training["seed"], "checkpoint": checkpoints / "network.safetensors", "ddp": False}
        train = partial(cell_recipe(training).train, data, factory, **options)
        try:
            network, _ = train()
        except DamagedCheckpointError:
            shutil.rmtree(checkpoints)
            network, _ = train()
        network.notes["cell"] = training
        save(network, folder / "model.safetensors")
    shutil.rmtree(checkpoints, ignore_errors=True)
    return network


def _load_network(
    folder: Path, training: dict[str, Any], data: Dataset, factory: MechanismFactory | None
) -> Sequential:
    """Read a cell's saved network, or raise a `ModelFileError` if the file is missing, damaged or another cell's."""
    file = folder / "model.safetensors"
    network = cell_recipe(training).build(data.train, factory, training["seed"])
    load(file, into=network)
    if json_digest(network.notes.get("cell")) != json_digest(training):
        raise ModelFileError(f"{file} is the network of another cell. Delete this cell's folder, and sweep again.")
    return network.eval()


def _mechanism_parameters(network: Sequential) -> list[list[Any]]:
    """Return `[name, layer, mean]` for each parameter of a network's mechanisms, with the mean over channels.

    `layer` is the number of the convolution that the mechanism follows, counted from 0.
    """
    activations = [network[index] for index in activation_indices(network)]
    return [
        [name, layer, float(values.detach().mean())]
        for layer, activation in enumerate(activations)
        if isinstance(activation, Mechanism)
        for name, values in activation.natural_values().items()
    ]
