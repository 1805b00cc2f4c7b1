"""Networks that learn to cancel recurring noise (Lange 2023, Figure 3.1 and section 3.2)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from divnorm.data.datasets import SOURCES, title_of
from divnorm.devices import CPU, default_device, seeded
from divnorm.errors import DataError
from divnorm.report.page import Findings
from divnorm.stimuli import Dataset, NoiseTask, datasets_in, load_dataset
from divnorm.store.models import save
from divnorm.studies import Options
from divnorm.studies.audits import Audits
from divnorm.studies.models import EPOCH_SIZE, MODELS, THESIS_MODELS
from divnorm.studies.noise_suppression import figures, measurements
from divnorm.studies.noise_suppression.claims import claims
from divnorm.temporal import Sequential
from divnorm.temporal.networks import noise_network
from divnorm.training.loop import train

THESIS_EPOCHS = 20  # section 2.1, for both data sets
CONTROL = "lateral"
QUICK_EPOCHS, QUICK_TEST_IMAGES = 4, 2_000


@dataclass
class NoiseSuppression:
    data: Dataset
    models: tuple[str, ...] = THESIS_MODELS
    epochs: int = THESIS_EPOCHS
    epoch_size: int = EPOCH_SIZE
    seed: int = 0
    control: bool = True
    """Whether to train lateral recurrence beside the `models`. It changes none of their results."""

    @property
    def configuration(self) -> dict[str, Any]:
        return {
            "dataset": self.data.name,
            "seed": self.seed,
            "epochs": self.epochs,
            "epoch size": self.epoch_size,
            "models": self.models,
            "training images": repr(self.data.train),
            "test images": repr(self.data.test),
        }

    def run(self, folder: Path) -> list[Findings]:
        networks, histories = {}, {}
        for name in (*self.models, *[CONTROL] * self.control):
            networks[name], histories[name] = self._train(name, folder)
        audits = Audits.of(networks, NoiseTask(self.data.test), self.seed)
        tables = {
            "accuracy": measurements.accuracies(networks, self.data.test, self.seed),
            "parameters": measurements.parameters(networks),
            "first-layer": measurements.first_layer(networks, self.data.test, self.seed),
            "audit": audits.table,
            "training": measurements.training(histories),
        }
        findings = Findings(
            title=f"Noise suppression on {title_of(self.data)}",
            summary="Networks see a noise pattern, a blank, and then an image in the same noise. Adaptation "
            "after the first convolution is their only memory. The tests ask whether it helps, and whether it "
            "helps by adapting or by subtracting one frame from another. After Lange (2023), sections 3.1 and 3.2.",
            method=self._method(),
            plates=figures.plates(networks, tables, self.data, self.seed),
            tables=tables,
            claims=[*claims(tables, self.data.name), *audits.claims({"additive": "subtracts"})],
            remarks=audits.remarks,
        )
        return [findings]

    def _train(self, name: str, folder: Path) -> tuple[Sequential, pd.DataFrame]:
        with seeded(CPU, self.seed):  # every model starts from the same weights
            network = noise_network(MODELS[name].mechanism(), self.data.train.pixels.shape[1:])
        history = train(
            network.to(default_device()),
            NoiseTask(self.data.train),
            epochs=self.epochs,
            epoch_size=self.epoch_size,
            seed=self.seed,
            checkpoint=folder / "checkpoints" / f"{name}.safetensors",
            progress=MODELS[name].label,
        )
        network.notes = {
            "task": "noise",
            "baseline": "none",
            "dataset": self.data.name,
            "epochs": self.epochs,
            "epoch_size": self.epoch_size,
        }
        save(network, folder / "models" / f"{name}.safetensors")
        return network, history

    def _method(self) -> dict[str, str]:
        budget = f"{self.epochs} × {self.epoch_size:,} sequences"
        thesis = f"{THESIS_EPOCHS} × {EPOCH_SIZE:,} sequences"
        return {
            "Data": f"{title_of(self.data)}: {len(self.data.train):,} training and {len(self.data.test):,} test images",
            "Budget": f"{budget}, as in the thesis" if budget == thesis else f"{budget} (the thesis: {thesis})",
            "Training": f"Adam at 0.001, batches of 64, contrast 0.2 or 1, seed {self.seed}",
            "Intervals": "Wilson's 95% over test images, with dropout off. They do not cover other training seeds.",
            "Published": "The thesis's values, which are for CIFAR-10",
        }


def prepare(options: Options) -> NoiseSuppression:
    data = load_dataset(options.dataset or _default_dataset(options), options.data)
    if options.quick:
        data = Dataset(data.name, data.classes, data.train, data.test[:QUICK_TEST_IMAGES])
    return NoiseSuppression(
        data,
        models=tuple(name for name in MODELS if name != CONTROL) if options.variants else THESIS_MODELS,
        epochs=options.epochs or (QUICK_EPOCHS if options.quick else THESIS_EPOCHS),
        seed=options.seed,
    )


def _default_dataset(options: Options) -> str:
    """The thesis's CIFAR-10, or the smaller Fashion-MNIST if quick, unless the folder holds only the other."""
    preferred = "fashion-mnist" if options.quick else "cifar10"
    if options.data is None:
        return preferred
    present = datasets_in(options.data)
    if not present:
        remedies = " ".join(source.remedy for source in SOURCES.values())
        raise DataError(f"No data set was found in {options.data}. {remedies}")
    return preferred if preferred in present else present[0]
