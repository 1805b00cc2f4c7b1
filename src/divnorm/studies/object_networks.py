"""The networks of the three studies on objects that come and go: shipped, or trained afresh."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from divnorm.data.datasets import title_of
from divnorm.devices import CPU, default_device, seeded
from divnorm.errors import RunError
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.stimuli import TASKS, Dataset, LabelledImages, SceneTask, load_dataset
from divnorm.store.files import digest
from divnorm.store.models import load, save
from divnorm.studies import Options
from divnorm.studies.models import EPOCH_SIZE, MODELS, THESIS_MODELS
from divnorm.temporal import Sequential
from divnorm.temporal.networks import novel_object_network
from divnorm.training.loop import STEPS_PER_ROW, train

SHIPPED_DATASET = "fashion-mnist"
QUICK_EPOCH_SIZE, QUICK_TEST_IMAGES = 6_400, 500
PROBE_IMAGES, ACTIVITY_IMAGES = 1_000, 256
"""How many test images a probe scores, and how many its activity is averaged over."""
LAYERS = ("1", "4", "7", "10")
"""The names of the activations after the four convolutions."""

Networks = dict[str, Sequential]


class Recipe(NamedTuple):
    task: str
    epochs: int
    every_layer: bool = False


RECIPES = {
    "novel-object": Recipe("novel-object", 10),  # the budgets of Lange (2023), section 2.1
    "adaptation-depth": Recipe("augmented", 50, every_layer=True),
    "resensitization": Recipe("replacement", 10),
    # Recovery times drift with training, so the networks to compare with must have had as many steps.
    "resensitization-original": Recipe("novel-object", 10),
}


@dataclass
class ObjectNetworks:
    study: str
    data: Dataset
    recipe: Recipe
    epoch_size: int
    retrain: bool
    seed: int
    models: tuple[str, ...] = THESIS_MODELS

    @staticmethod
    def prepare(study: str, options: Options, data: Dataset | None = None) -> "ObjectNetworks":
        dataset, recipe = options.dataset or SHIPPED_DATASET, RECIPES[study]
        changes = {
            "--epochs": options.epochs,
            "--cumulative": options.cumulative,
            "--dataset": dataset != SHIPPED_DATASET,
        }
        for flag in (flag for flag, given in changes.items() if given and not options.retrain):
            raise RunError(
                f"{flag} changes how the networks are trained, so the shipped ones will not do. Add --retrain."
            )
        data = data or load_dataset(dataset, options.data)
        if options.quick:
            data = Dataset(data.name, data.classes, data.train, data.test[:QUICK_TEST_IMAGES])
        recipe = recipe._replace(
            task="augmented-cumulative" if options.cumulative else recipe.task,
            epochs=options.epochs or (1 if options.quick else recipe.epochs),
        )
        epoch_size = QUICK_EPOCH_SIZE if options.quick and not options.epochs else EPOCH_SIZE
        return ObjectNetworks(study, data, recipe, epoch_size, options.retrain, options.seed)

    @property
    def configuration(self) -> dict[str, Any]:
        common = {"seed": self.seed, "test images": repr(self.data.test)}
        if not self.retrain:
            return {**common, f"{self.study} networks": [digest(x.state_dict()) for x in self._shipped.values()]}
        budget = f"{self.recipe.epochs} × {self.epoch_size} sequences of the task {self.recipe.task}"
        return {**common, f"{self.study} networks": budget, "training images": repr(self.data.train)}

    def task(self, images: LabelledImages) -> SceneTask:
        return TASKS[self.recipe.task](images)

    def networks(self, folder: Path) -> Networks:
        """They are also saved in the run's folder."""
        found = {}
        for name in self.models:
            file = f"{self.study}-{name}.safetensors"
            found[name] = self.train(name, folder / "checkpoints" / file) if self.retrain else self._shipped[name]
            save(found[name], folder / "models" / file)
        return found

    def train(self, name: str, checkpoint: Path) -> Sequential:
        channels, height, width = self.data.train.pixels.shape[1:]
        shape = channels, 2 * height, 2 * width
        with seeded(CPU, self.seed):  # every model starts from the same weights
            network = novel_object_network(MODELS[name].mechanism(), shape, every_layer=self.recipe.every_layer)
        network.to(default_device())
        budget: dict[str, Any] = {"epochs": self.recipe.epochs, "epoch_size": self.epoch_size, "seed": self.seed}
        history = train(
            network, self.task(self.data.train), checkpoint=checkpoint, progress=MODELS[name].label, **budget
        )
        network.notes = {
            "task": self.recipe.task,
            "dataset": self.data.name,
            "baseline": f"{self.study}-none",
            **budget,
            "history": history.round(5).to_dict("list"),
        }
        return network

    def budget(self, networks: Networks) -> str:
        """What these networks really had."""
        used = {name: f"{x.notes['epochs']} × {x.notes['epoch_size']:,}" for name, x in networks.items()}
        each = ", ".join(f"{name} {budget}" for name, budget in used.items())
        full, source = RECIPES[self.study].epochs, "the default" if "resensitization" in self.study else "the thesis"
        budget = each if len(set(used.values())) > 1 else next(iter(used.values()))
        return f"{budget} sequences ({source}: {full} × {EPOCH_SIZE:,})"

    def method(self, networks: Networks) -> dict[str, str]:
        seed, test = next(iter(networks.values())).notes["seed"], len(self.data.test)
        return {
            "Data": f"{title_of(self.data)}: {test:,} test images. The probes score the first "
            f"{min(test, PROBE_IMAGES):,}, and activity is a mean over the first {min(test, ACTIVITY_IMAGES):,}.",
            "Budget": self.budget(networks),
            "Networks": f"{'Trained in this run' if self.retrain else 'Shipped with divnorm'}: Adam at 0.001, "
            f"batches of 64, seed {seed}",
            "Intervals": "95% over test images, with dropout off. They do not cover other training seeds.",
        }

    @cached_property
    def _shipped(self) -> Networks:
        return {name: load(f"{self.study}-{name}").to(default_device()) for name in self.models}


def training_table(networks: Networks) -> pd.DataFrame:
    tables = (pd.DataFrame(x.notes["history"]).assign(model=name) for name, x in networks.items())
    return pd.concat(x.melt(["model", "step", "epoch"], var_name="quantity") for x in tables)


def training_plate(table: pd.DataFrame) -> CaptionedFigure:
    caption = (
        "Accuracy is on the training sequences, with dropout on. A curve that still moves would go on with more epochs."
    )
    is_whole = (table.step % STEPS_PER_ROW == 0) | (table.step < STEPS_PER_ROW)  # a short last row is noisy
    return CaptionedFigure("training", "The course of training", caption, _training(table[is_whole]))


def _training(table: pd.DataFrame) -> Figure:
    titles = {"accuracy": "Training accuracy", "alpha": "α", "beta": "β", "k": "K", "sigma": "σ"}
    figure, grid = plots.panels(1, len(titles), height=2.8, sharex=True, width_ratios=[1.6, 1, 1, 1, 1])
    dashes = dict(zip(("", *LAYERS), ("-", "-", "--", "-.", ":"), strict=True))
    for (name, quantity), rows in table.groupby(["model", "quantity"], sort=False):
        layer, _, kind = quantity.rpartition(".")
        if kind in titles:
            style: dict[str, Any] = {"color": MODELS[name].colour, "linestyle": dashes[layer], "linewidth": 1}
            grid[list(titles).index(kind)].plot(rows.epoch, rows.value, label=MODELS[name].label, **style)
    for axes, title in zip(grid, titles.values(), strict=True):
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        axes.set(title=title, xlabel="Epoch")
        axes.locator_params("x", nbins=3)
    if table.quantity.str.startswith(LAYERS[-1]).any():
        keys = [grid[0].plot([], dashes[x], color="black", linewidth=1)[0] for x in LAYERS]
        grid[0].legend(keys, [f"Layer {n}" for n in range(len(LAYERS))], fontsize="x-small", loc="lower right", ncols=2)
    plots.legend(figure, grid[0])
    return figure
