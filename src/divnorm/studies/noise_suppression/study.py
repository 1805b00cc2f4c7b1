"""The options, the training and the claims of the study of noise suppression."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from divnorm.data.datasets import SOURCES, dataset_title
from divnorm.errors import DataError
from divnorm.report.page import Claim, Findings
from divnorm.stimuli import NoiseTask, datasets_in, load_dataset
from divnorm.store.models import save
from divnorm.studies.models import MODELS, THESIS_MODELS, Audits, Tables, about_model
from divnorm.studies.noise_suppression import measurements
from divnorm.studies.noise_suppression.figures import draw_figures
from divnorm.studies.noise_suppression.measurements import PUBLISHED
from divnorm.studies.recipes import EPOCH_SIZE, HIGH_CONTRAST, LOW_CONTRAST, MATCHED_VARIANCE, RECIPES, UNSEEN_CONTRASTS
from divnorm.studies.running import Study, StudyOptions, check_count
from divnorm.temporal import Sequential

CONTROL = "lateral"
QUICK_EPOCHS = 4
QUICK_TEST_IMAGES = 2_000


@dataclass(frozen=True, kw_only=True)
class NoiseOptions(StudyOptions):
    """The options of the study of noise suppression.

    Parameters
    ----------
    data : str or path, optional
        A folder that holds the data set. By default the data set is downloaded, unless it is installed.
    dataset : str, optional
        The data set, which is cifar10, fashion-mnist or digits. By default it is cifar10, or fashion-mnist for a quick
        run, unless the data folder holds only the other.
    epochs : int, optional
        Train for this many epochs of 60,000 sequences. By default there are 20, or 4 in a quick run.
    variants : bool
        Also train the two forms of divisive adaptation that Lange's experiments use in place of the printed one.
    """

    data: str | Path | None = None
    dataset: str | None = None
    epochs: int | None = None
    variants: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs)


class NoiseSuppression(Study):
    """The study that trains networks in recurring noise, and asks whether they adapt or subtract.

    With `control`, a network with lateral recurrence is trained as well. That changes no other model's results.
    """

    options_type = NoiseOptions

    def __init__(self, options: NoiseOptions, *, control: bool = True) -> None:
        """Load the data set, and choose the training budget and the networks to compare."""
        super().__init__(options)
        self.data = load_dataset(options.dataset or _default_dataset(options), options.data)
        self.recipe = RECIPES["noise-suppression"]
        if options.quick:
            self.data = replace(self.data, test=self.data.test[:QUICK_TEST_IMAGES])
            self.recipe = replace(self.recipe, epochs=QUICK_EPOCHS)
        if options.epochs is not None:
            self.recipe = replace(self.recipe, epochs=options.epochs)
        self.models = tuple(name for name in MODELS if name != CONTROL) if options.variants else THESIS_MODELS
        self.controls = (CONTROL,) if control else ()
        self.networks: dict[str, Sequential] = {}
        self.histories: dict[str, pd.DataFrame] = {}

    @property
    def configuration(self) -> dict[str, Any]:
        return {
            "dataset": self.data.name,
            "seed": self.seed,
            "epochs": self.recipe.epochs,
            "epoch size": self.recipe.epoch_size,
            "models": self.models,
            "training images": repr(self.data.train),
            "test images": repr(self.data.test),
        }

    def train(self, folder: Path) -> None:
        for name in (*self.models, *self.controls):
            checkpoint = folder / "checkpoints" / f"{name}.safetensors"
            self.networks[name], self.histories[name] = self.recipe.train(
                self.data, MODELS[name].mechanism, seed=self.seed, checkpoint=checkpoint, progress=MODELS[name].label
            )
            self.networks[name].notes["baseline"] = "none"

    def run(self, folder: Path) -> list[Findings]:
        """Save the trained networks, test and audit them in noise, and return the report's section."""
        for name, network in self.networks.items():
            save(network, folder / "models" / f"{name}.safetensors")
        audits = Audits(self.networks, NoiseTask(self.data.test), self.seed)
        tables = {
            "accuracy": measurements.accuracy_table(self.networks, self.data.test, self.seed),
            "parameters": measurements.parameter_table(self.networks),
            "first-layer": measurements.first_layer_table(self.networks, self.data.test, self.seed),
            "audit": audits.table(),
            "training": measurements.training_table(self.histories),
        }
        findings = Findings(
            title=f"Noise suppression on {dataset_title(self.data)}",
            summary="Networks see a noise pattern, a blank, and then an image in the same noise. Adaptation after the "
            "first convolution is their only memory. The tests ask whether it helps, and whether it helps by adapting "
            "or by subtracting one frame from another. The study follows Lange (2023), sections 3.1 and 3.2.",
            method=self._method(),
            figures=draw_figures(self.networks, tables, self.data, self.seed),
            tables=tables,
            claims=[*_claims(tables, on_cifar=self.data.name == "cifar10"), *audits.claims(additive="subtracts")],
            remarks=audits.remarks(),
        )
        return [findings]

    def _method(self) -> dict[str, str]:
        """Return the report's account of the data and the training."""
        budget = f"{self.recipe.epochs} × {self.recipe.epoch_size:,} sequences"
        thesis = f"{RECIPES['noise-suppression'].epochs} × {EPOCH_SIZE:,} sequences"
        comparison = ", as in the thesis" if budget == thesis else f" (the thesis: {thesis})"
        return {
            "Data": f"The study uses {len(self.data.train):,} training images and {len(self.data.test):,} test images "
            f"of {dataset_title(self.data)}.",
            "Budget": f"The networks were trained on {budget}{comparison}.",
            "Training": f"Training used Adam at a rate of 0.001, batches of 64, contrasts of 0.2 and 1, and seed "
            f"{self.seed}.",
            "Intervals": "Intervals are Wilson's 95% intervals over test images, with dropout off. They do not cover "
            "other training seeds.",
            "Published": "The published values are those of the thesis, which are for CIFAR-10.",
        }


def _default_dataset(options: NoiseOptions) -> str:
    """Choose the thesis's CIFAR-10, or Fashion-MNIST for a quick run, unless the data folder holds only the other."""
    preferred = "fashion-mnist" if options.quick else "cifar10"
    if options.data is None:
        return preferred
    present = datasets_in(options.data)
    if not present:
        advice = " ".join(source.advice for source in SOURCES.values())
        raise DataError(f"No data set was found in {options.data}. {advice}")
    return preferred if preferred in present else present[0]


class _ModelResults:
    """One model's rows of the study's tables, with the look-ups that the claims need."""

    def __init__(self, tables: Tables, model: str) -> None:
        self.scores = tables["accuracy"].query("model == @model")
        self.parameters = tables["parameters"].query("model == @model").set_index("parameter")
        self.first_layer = tables["first-layer"].set_index("model").loc[model]

    def percent(self, test: str, level: float | None = None) -> float:
        """Return the accuracy in one test condition, in percent."""
        rows = self.scores[self.scores.test == test]
        return 100 * (rows if level is None else rows[rows.level == level]).accuracy.item()

    def loss(self, test: str, level: float | None = None) -> float:
        """Return how many points lower the accuracy is in a test condition than in the training condition."""
        return self.percent("training") - self.percent(test, level)

    def offset_loss(self) -> float:
        """Return the points of accuracy lost in Gaussian noise with a mean off by −0.2 or 0.2, whichever is worse."""
        return max(self.loss("mean", -0.2), self.loss("mean", 0.2))

    def gain_over(self, baseline: "_ModelResults", contrast: float) -> float:
        """Return how many points higher the accuracy is than another model's, at one contrast."""
        return self.percent("contrast", contrast) - baseline.percent("contrast", contrast)


def _claims(tables: Tables, *, on_cifar: bool) -> Iterator[Claim]:
    """Yield Lange's (2023) claims about each network in noise. Those about particular values need `on_cifar`.

    They were published for CIFAR-10, and are not tested on other data sets.
    """
    results = {model: _ModelResults(tables, model) for model in tables["accuracy"].model.unique()}
    baseline = results.pop("none")
    additive = results["additive"]
    if on_cifar:
        yield from about_model("none", _baseline_claims(baseline))
    if CONTROL in results:
        yield from about_model(CONTROL, _control_claims(results.pop(CONTROL), additive, baseline))
    for name, model in results.items():
        yield from about_model(name, _adaptation_claims(model, baseline))
        specific = _additive_claims(model, on_cifar) if name == "additive" else _divisive_claims(model, additive)
        yield from about_model(name, specific)


def _baseline_claims(model: _ModelResults) -> Iterator[Claim]:
    """Yield the claims that the network without adaptation has the published accuracies."""
    high = model.percent("contrast", HIGH_CONTRAST)
    yield Claim("high-contrast", "is about 50% correct at high contrast.", "Accuracy, %", high, 45, 55, published=50)
    low = model.percent("contrast", LOW_CONTRAST)
    yield Claim("low-contrast", "is under 30% correct at low contrast.", "Accuracy, %", low, high=30, published=30)


def _low_contrast_claim(model: _ModelResults, baseline: _ModelResults) -> Claim:
    """Return the claim that a model beats the network without adaptation at low contrast."""
    statement = "beats the one without adaptation at low contrast."
    return Claim("low-contrast-gain", statement, "Gain, points", model.gain_over(baseline, LOW_CONTRAST), low=10)


def _control_claims(model: _ModelResults, additive: _ModelResults, baseline: _ModelResults) -> Iterator[Claim]:
    """Yield the claims that the recurrent control learns the task, but generalizes less than adaptation does."""
    yield _low_contrast_claim(model, baseline)
    statement = "suffers more than the additive one from noise of another mean."
    quantity = "Worst loss at a mean of ±0.2, less the additive model's, points"
    yield Claim("generalizes-less", statement, quantity, model.offset_loss() - additive.offset_loss(), low=2)


def _adaptation_claims(model: _ModelResults, baseline: _ModelResults) -> Iterator[Claim]:
    """Yield the claims that an adapting network beats `baseline` in recurring noise, and how far that generalizes."""
    yield _low_contrast_claim(model, baseline)
    statement = "gains more at low contrast than at high contrast."
    difference = model.gain_over(baseline, LOW_CONTRAST) - model.gain_over(baseline, HIGH_CONTRAST)
    yield Claim("gain-by-contrast", statement, "Difference of the gains, points", difference, low=0)

    unseen = min(model.percent("contrast", contrast) for contrast in UNSEEN_CONTRASTS)
    trained = min(model.percent("contrast", contrast) for contrast in (LOW_CONTRAST, HIGH_CONTRAST))
    quantity = "Worst unseen minus worst trained contrast, points"
    yield Claim("unseen-contrasts", "generalizes to unseen contrasts.", quantity, unseen - trained, low=-2)

    loss = model.loss("variance", MATCHED_VARIANCE)
    yield Claim(
        "gaussian-noise", "generalizes to Gaussian noise.", "Loss at the training variance, points", loss, high=5
    )
    quantity = "Worst loss at a mean of ±0.2, points"
    yield Claim("offset-noise", "generalizes to noise of another mean.", quantity, model.offset_loss(), high=5)
    yield Claim("shift", "relies on the noise staying in place.", "Loss at 1 px, points", model.loss("shift", 1), low=5)


def _additive_claims(model: _ModelResults, on_cifar: bool) -> Iterator[Claim]:
    """Yield the claims that the additive network learns to subtract the first frame, the noise alone, from the last."""
    learned = model.parameters.learned
    layer = model.first_layer
    statement = "learns parameters that subtract the adapter."
    yield Claim("weight", statement, "α(1−α)β", learned.weight, 0.8, 1.2, PUBLISHED["weight"])
    statement = "subtracts the adapter in its first layer."
    yield Claim("measured-weight", statement, "Measured subtraction weight", layer.subtraction_weight, 0.8, 1.2)
    yield Claim("fresh-noise", "is near chance (10%) in fresh noise.", "Accuracy, %", model.percent("fresh"), high=15)
    quantity = "Mean response to fresh over repeated noise"
    ratio = layer.test_fresh / layer.test_repeated
    yield Claim("fresh-activity", "has extreme activations in fresh noise.", quantity, ratio, low=2)
    if on_cifar:
        statement = "loses about 10 points when the noise shifts by 1 px."
        yield Claim("shift-size", statement, "Loss, points", model.loss("shift", 1), 5, 15, published=10)
        yield Claim("alpha", "learns an α near the published one.", "α", learned.alpha, 0.33, 0.53, PUBLISHED["alpha"])
        yield Claim("beta", "learns a β near the published one.", "β", learned.beta, 3.3, 5, PUBLISHED["beta"])


def _divisive_claims(model: _ModelResults, additive: _ModelResults) -> Iterator[Claim]:
    """Yield the claims that a divisive network copes when the noise changes, and that K, σ and α fall towards zero."""
    statement = "loses much less in fresh noise than the additive one does."
    difference = additive.loss("fresh") - model.loss("fresh")
    yield Claim("fresh-noise", statement, "Additive loss minus this loss, points", difference, low=10)
    for name, symbol in ("k", "K"), ("sigma", "σ"), ("alpha", "α"):
        initial, learned = model.parameters.loc[name, ["initial", "learned"]]
        quantity = f"{symbol}, against half its initial value"
        yield Claim(f"{name}-vanishes", f"ends with {symbol} near zero.", quantity, learned, high=round(initial / 2, 4))
