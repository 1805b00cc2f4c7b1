"""From a sweep's settings to its cells."""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from divnorm.errors import DataError, RunError
from divnorm.stimuli import load_dataset
from divnorm.store.files import json_digest
from divnorm.studies.models import EPOCH_SIZE
from divnorm.sweeps.cell import fingerprint
from divnorm.sweeps.cell_folders import CellFolder, Job
from divnorm.sweeps.designs import DESIGNS
from divnorm.sweeps.mechanisms import NONE
from divnorm.sweeps.settings import ALL, MOST_CELLS

AXES = ["study", "mechanism", "layers", "seed"]
_PUBLISHED_TESTS = 10_000  # images, in each data set that can be downloaded


class Cell(NamedTuple):
    study: str
    mechanism: str
    layers: str
    """Such as 0+1. Without a mechanism, none."""
    seed: int
    job: Job


class _Images(NamedTuple):
    fingerprint: list[str]
    tests: int
    """How many test images there are."""


def model_name(mechanism: str, layers: str) -> str:
    return "No adaptation" if mechanism == NONE else f"{mechanism} after {layers}"


def cell_name(cell: Any) -> str:
    """Of a `Cell`, or a table's row."""
    return f"{cell.study}, {model_name(cell.mechanism, cell.layers)}, seed {cell.seed}"


def cells_of(settings: dict[str, Any], folder: Path, *, download: bool = True) -> list[Cell]:
    """A cell's folder is named for what it trains, so any grid that holds it finds it again."""
    models = [
        (study, name, layers)
        for study in settings["study"]
        for sets in [_layer_sets(settings, study)]
        for name in settings["mechanism"]
        for layers in ([()] if name == NONE else sets)
    ]
    if (count := len(models) * len(settings["seed"])) > MOST_CELLS:
        raise RunError(f"This grid has {count:,} cells, and the limit is {MOST_CELLS:,}. Split it into several.")
    chosen = {study: settings.get("dataset", DESIGNS[study].dataset) for study in settings["study"]}
    # Read here, so that a download happens once, and not on a compute node.
    data = {name: _images(name, settings, folder, download) for name in dict.fromkeys(chosen.values())}
    cells = []
    for (study, name, layers), seed in product(models, settings["seed"]):
        images, label = data[chosen[study]], "+".join(map(str, layers)) or NONE
        training = {
            "study": study,
            "mechanism": settings["mechanisms"][name],
            "layers": list(layers),
            "seed": seed,
            "dataset": chosen[study],
            "images": images.fingerprint,
            "epochs": settings.get("epochs", DESIGNS[study].epochs),
            "epoch_size": settings.get("epoch_size", EPOCH_SIZE),
            "batch_size": settings.get("batch_size", 64),
            "learning_rate": settings.get("learning_rate", 1e-3),
        }
        model = f"{training['mechanism']['type']}-{label}" if layers else NONE
        place = CellFolder(folder / "cells" / f"{study}-{model}-seed-{seed}-{json_digest(training)[:10]}")
        identity = {"training": training, "test_images": min(settings.get("test_images", images.tests), images.tests)}
        cells.append(Cell(study, name, label, seed, Job(place, identity, {"data": settings.get("data")})))
    return cells


def _images(name: str, settings: dict[str, Any], folder: Path, download: bool) -> _Images:
    """Identify a data set's images. If they are not on this machine, the cells that were started elsewhere tell."""
    try:
        data = load_dataset(name, settings.get("data"), download=download)
    except DataError:
        if download:
            raise
        requests = filter(None, (CellFolder(path).requested() for path in sorted(folder.glob("cells/*/"))))
        has_folder = "data" in settings
        trainings = (x["identity"]["training"] for x in requests if (x["data"] is not None) == has_folder)
        known = {tuple(own["images"]) for own in trainings if own["dataset"] == name}
        if has_folder and len(known) != 1:
            raise
        return _Images(list(min(known, default=())), _PUBLISHED_TESTS)
    return _Images(fingerprint(data), len(data.test))


def _layer_sets(settings: dict[str, Any], study: str) -> list[tuple[int, ...]]:
    design = DESIGNS[study]
    sets = [tuple(range(design.convolutions)) if x == ALL else x for x in settings.get("layers", [design.layers])]
    if (deepest := max(map(max, sets))) >= design.convolutions:
        raise RunError(
            f"The network of {study} has no layer {deepest}. They count from 0 to {design.convolutions - 1}."
        )
    return list(dict.fromkeys(sets))
