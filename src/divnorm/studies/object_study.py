"""What the studies with objects have in common: options, shipped or retrained networks, claims and figures."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from divnorm.data.datasets import dataset_title
from divnorm.devices import default_device
from divnorm.errors import ArgumentError
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.stimuli import Batch, Dataset, SceneTask, batches, load_dataset
from divnorm.store.files import digest
from divnorm.store.models import load, save
from divnorm.studies import diagrams
from divnorm.studies.models import MODELS, THESIS_MODELS, Networks
from divnorm.studies.recipes import EPOCH_SIZE, PROBE_IMAGES, RECIPES, Recipe
from divnorm.studies.running import Study, StudyOptions, check_count
from divnorm.studies.scores import mean_where
from divnorm.temporal import Sequential

LAYERS = ("1", "4", "7", "10")
"""These are the names of the activations after the four convolutions."""
LATE_FRAMES = range(15, 20)
ACTIVITY_IMAGES = 256
"""Recorded activity is averaged over this many test images."""
SHIPPED_DATASET = "fashion-mnist"
QUICK_EPOCH_SIZE = 6_400
QUICK_TEST_IMAGES = 500


@dataclass(frozen=True, kw_only=True)
class ObjectOptions(StudyOptions):
    """The options of a study whose networks name the newest of several objects.

    Parameters
    ----------
    data : str or path, optional
        A folder that holds the data set. By default the data set is downloaded, unless it is installed.
    dataset : str, optional
        The data set, which is fashion-mnist (the default), cifar10 or digits. The last two need retrained networks.
    epochs : int, optional
        Retrain for this many epochs of 60,000 sequences.
    retrain : bool
        Train the networks afresh, in place of using the shipped ones.
    """

    data: str | Path | None = None
    dataset: str | None = None
    epochs: int | None = None
    retrain: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs)
        if self.epochs is not None:
            self._require_retraining("epochs")
        if self.dataset not in (None, SHIPPED_DATASET):
            self._require_retraining("dataset")

    def adjust(self, recipe: Recipe) -> Recipe:
        """Return a study's training recipe with the changes that these options ask for, such as fewer epochs."""
        if self.epochs is not None:
            return replace(recipe, epochs=self.epochs)
        return replace(recipe, epochs=1, epoch_size=QUICK_EPOCH_SIZE) if self.quick else recipe

    def _require_retraining(self, option: str) -> None:
        """Refuse an option that changes training, unless the networks are to be retrained."""
        if not self.retrain:
            raise ArgumentError(
                f"`{option}` changes how the networks are trained, so the shipped ones will not do. Add `retrain=True`."
            )


@dataclass
class NetworkSet:
    """Some networks with the same task and training, one for each kind of adaptation in `models`, such as "additive".

    Each is stored under the name `<name>-<model>`.
    """

    name: str
    recipe: Recipe
    models: Sequence[str] = THESIS_MODELS
    networks: dict[str, Sequential] = field(default_factory=dict)


class ObjectStudy(Study):
    """A study of networks that name the newest object. They are the shipped ones, unless the user asks to retrain."""

    options_type: ClassVar[type[StudyOptions]] = ObjectOptions
    recipe_name: ClassVar[str]
    budget_source: ClassVar[str] = "the thesis"

    def __init__(self, options: ObjectOptions) -> None:
        super().__init__(options)
        self.retrain = options.retrain
        self.data = load_dataset(options.dataset or SHIPPED_DATASET, options.data)
        if options.quick:
            self.data = replace(self.data, test=self.data.test[:QUICK_TEST_IMAGES])
        self.recipe = options.adjust(RECIPES[self.recipe_name])
        self.sets: list[NetworkSet] = []
        self.networks = self.add_networks(NetworkSet(self.recipe_name, self.recipe))

    def add_networks(self, new: NetworkSet) -> Networks:
        """Add a set of networks to the study, and return them. If they are to be retrained, `train` fills them in."""
        self.sets.append(new)
        if not self.retrain:
            new.networks.update({model: load(f"{new.name}-{model}").to(default_device()) for model in new.models})
        return new.networks

    @property
    def configuration(self) -> dict[str, Any]:
        configuration: dict[str, Any] = {"seed": self.seed, "test images": repr(self.data.test)}
        for group in self.sets:
            key = f"{group.name} networks"
            if self.retrain:
                recipe = group.recipe
                configuration[key] = f"{recipe.epochs} × {recipe.epoch_size} sequences of the task {recipe.task}"
                configuration["training images"] = repr(self.data.train)
            else:
                configuration[key] = [digest(network.state_dict()) for network in group.networks.values()]
        return configuration

    def train(self, folder: Path) -> None:
        """If the user asked to retrain, train all of the study's networks, with checkpoints in the run's folder."""
        if not self.retrain:
            return
        for group in self.sets:
            for name in group.models:
                checkpoint = folder / "checkpoints" / f"{group.name}-{name}.safetensors"
                network, _ = group.recipe.train(
                    self.data,
                    MODELS[name].mechanism,
                    seed=self.seed,
                    checkpoint=checkpoint,
                    progress=MODELS[name].label,
                )
                network.notes["baseline"] = f"{group.name}-none"
                group.networks[name] = network

    def run(self, folder: Path) -> list[Findings]:
        for group in self.sets:
            for name, network in group.networks.items():
                save(network, folder / "models" / f"{group.name}-{name}.safetensors")
        return self.measure()

    @abstractmethod
    def measure(self) -> list[Findings]:
        """Test the networks, and return the report's sections."""

    def describe_budget(self, networks: Networks) -> str:
        """Say how long some networks were trained, according to their notes, and what the full budget is."""
        budgets = {name: "{epochs} × {epoch_size:,}".format_map(network.notes) for name, network in networks.items()}
        distinct = set(budgets.values())
        actual = distinct.pop() if len(distinct) == 1 else ", ".join(f"{name} {x}" for name, x in budgets.items())
        return f"{actual} sequences ({self.budget_source}: {RECIPES[self.recipe_name].epochs} × {EPOCH_SIZE:,})"

    def method(self) -> dict[str, str]:
        """Return the report's account of the data and the networks."""
        images = len(self.data.test)
        origin = "were trained in this run" if self.retrain else "ship with divnorm"
        return {
            "Data": f"The tasks use {images:,} test images of {dataset_title(self.data)}. The probes score the first "
            f"{min(images, PROBE_IMAGES):,}, and activity is a mean over the first {min(images, ACTIVITY_IMAGES):,}.",
            "Budget": f"The networks were trained on {self.describe_budget(self.networks)}.",
            "Networks": f"The networks {origin}. Training used Adam at a rate of 0.001, batches of 64, and seed "
            f"{self.networks['additive'].notes['seed']}.",
            "Intervals": "The 95% intervals are over test images, with dropout off. They cover one training seed.",
        }


def four_object_claims(by_objects: pd.DataFrame, model: str) -> Iterator[Claim]:
    """Yield the claims that an adapting model copes with four objects in view."""
    four = mean_where(by_objects, model=model, objects=4)
    gain = four - mean_where(by_objects, model="none", objects=4)
    yield Claim("four-objects", "beats the one without adaptation among four objects.", "Gain, points", gain, low=25)
    loss = mean_where(by_objects, model=model, objects=1) - four
    yield Claim("barely-drops", "does nearly as well with four objects as with one.", "Loss, points", loss, high=10)


def busiest_sequence(task: SceneTask, seed: int) -> Batch:
    """Return the sequence, among a task's first 16, whose answer changes most often. It has no batch axis."""
    frames, labels = next(batches(task, 16, seed))
    busiest = (labels.diff() != 0).sum(1).argmax()
    return Batch(frames[busiest], labels[busiest])


def draw_task(task: SceneTask, network: Sequential, data: Dataset, seed: int) -> Figure:
    """Draw 20 frames of one sequence with their correct answers, beside a diagram of the network."""
    frames, labels = busiest_sequence(task, seed)
    times = range(0, len(frames), len(frames) // 20)
    titles = [f"{t}: {data.classes[labels[t]]}" for t in times]
    figure, (left, right) = diagrams.split_figure(5.2, (3, 2), ("a  A sequence, by frame and answer", "b  The network"))
    diagrams.draw_pictures(left.subplots(4, 5).ravel(), frames[times], titles, cmap="gray", vmax=1)
    diagrams.draw_network(right.subplots(), network)
    return figure


def training_table(networks: Networks) -> pd.DataFrame:
    """Return the training histories in the networks' notes, with a row for each model, step and quantity."""
    histories = (pd.DataFrame(network.notes["history"]).assign(model=name) for name, network in networks.items())
    return pd.concat(history.melt(["model", "step", "epoch"], var_name="quantity") for history in histories)


def training_figure(table: pd.DataFrame) -> CaptionedFigure:
    """Draw the training accuracy and the mechanisms' parameters over the epochs, with a line style for each layer."""
    titles = {"accuracy": "Training accuracy", "alpha": "α", "beta": "β", "k": "K", "sigma": "σ"}
    dashes = dict(zip(LAYERS, ("-", "--", "-.", ":"), strict=True))
    figure, grid = plots.panels(1, len(titles), height=2.8, sharex=True, width_ratios=[1.6, 1, 1, 1, 1])
    panels = dict(zip(titles, grid, strict=True))
    for (name, column), rows in table[diagrams.is_full_row(table)].groupby(["model", "quantity"], sort=False):
        layer, _, quantity = column.rpartition(".")
        if quantity in panels:
            model = MODELS[name]
            dash = dashes.get(layer, "-")
            panels[quantity].plot(rows.epoch, rows.value, dash, color=model.colour, label=model.label, linewidth=1)
    for quantity, axes in panels.items():
        diagrams.include_origin(axes)
        axes.set(title=titles[quantity], xlabel="Epoch")
        axes.locator_params("x", nbins=3)
    if table.quantity.str.startswith(LAYERS[-1]).any():
        keys = [grid[0].plot([], dash, color="black", linewidth=1)[0] for dash in dashes.values()]
        grid[0].legend(keys, [f"Layer {n}" for n in range(len(LAYERS))], fontsize="x-small", loc="lower right", ncols=2)
    plots.legend(figure, grid[0])
    caption = (
        "Accuracy is measured on the training sequences, with dropout on. A curve that is still moving at the end "
        "would go on changing with more epochs."
    )
    return CaptionedFigure("training", "The course of training", caption, figure)
