"""The thesis's statements about the task, as criteria. Accuracies are in percent, and differences in points."""

from collections.abc import Iterator, Mapping

import pandas as pd

from divnorm.report.page import Claim
from divnorm.studies.models import labelled
from divnorm.studies.noise_suppression.measurements import HIGH, LOW, MATCHED_VARIANCE, PUBLISHED, UNSEEN


class _Results:
    """One model's measurements."""

    def __init__(self, tables: Mapping[str, pd.DataFrame], model: str) -> None:
        self.scores = tables["accuracy"].query("model == @model")
        self.parameters = tables["parameters"].query("model == @model").set_index("parameter")
        self.layer = tables["first-layer"].set_index("model").loc[model]

    def percent(self, test: str, level: float | None = None) -> float:
        rows = self.scores[self.scores.test == test]
        return 100 * (rows if level is None else rows[rows.level == level]).accuracy.item()

    def cost(self, test: str, level: float | None = None) -> float:
        """The points lost against the training condition."""
        return self.percent("training") - self.percent(test, level)


def claims(tables: Mapping[str, pd.DataFrame], dataset: str) -> list[Claim]:
    """Claims about particular accuracies and parameter values are made for the thesis's CIFAR-10 alone."""
    results = {model: _Results(tables, model) for model in tables["accuracy"].model.unique()}
    baseline, on_cifar = results.pop("none"), dataset == "cifar10"
    found = {"none": list(_baseline(baseline)) if on_cifar else []}
    if control := results.pop("lateral", None):
        found["lateral"] = list(_lateral(control, results["additive"], baseline))
    for model, own in results.items():
        particular = _additive(own, on_cifar) if model == "additive" else _divisive(own, results["additive"])
        found[model] = [*_adaptation(own, baseline), *particular]
    return [claim for model, own in found.items() for claim in labelled(model, own)]


def _baseline(own: _Results) -> Iterator[Claim]:
    high, low = own.percent("contrast", HIGH), own.percent("contrast", LOW)
    yield Claim("high-contrast", "about 50% correct at high contrast.", "Accuracy, %", high, 45, 55, published=50)
    yield Claim("low-contrast", "under 30% correct at low contrast.", "Accuracy, %", low, high=30, published=30)


def _adaptation(own: _Results, baseline: _Results) -> Iterator[Claim]:
    gain = {c: own.percent("contrast", c) - baseline.percent("contrast", c) for c in (LOW, HIGH)}
    yield Claim("low-contrast-gain", "beats no adaptation at low contrast.", "Gain, points", gain[LOW], low=10)
    yield Claim(
        "gain-by-contrast",
        "gains more at low contrast than at high.",
        "Difference of the gains, points",
        gain[LOW] - gain[HIGH],
        low=0,
    )
    yield Claim(
        "unseen-contrasts",
        "generalizes to unseen contrasts.",
        "Worst unseen minus worst trained contrast, points",
        min(own.percent("contrast", c) for c in UNSEEN) - min(own.percent("contrast", c) for c in (LOW, HIGH)),
        low=-2,
    )
    yield Claim(
        "gaussian-noise",
        "generalizes to Gaussian noise.",
        "Loss at the training variance, points",
        own.cost("variance", MATCHED_VARIANCE),
        high=5,
    )
    yield Claim(
        "offset-noise",
        "generalizes to noise of another mean.",
        "Worst loss at a mean of ±0.2, points",
        max(own.cost("mean", -0.2), own.cost("mean", 0.2)),
        high=5,
    )
    yield Claim("shift", "relies on the noise staying in place.", "Loss at 1 px, points", own.cost("shift", 1), low=5)


def _lateral(own: _Results, additive: _Results, baseline: _Results) -> Iterator[Claim]:
    """The recurrent control, which might learn the task and generalize less."""
    gain = own.percent("contrast", LOW) - baseline.percent("contrast", LOW)
    yield Claim("low-contrast-gain", "beats no adaptation at low contrast.", "Gain, points", gain, low=10)
    worst = [max(x.cost("mean", -0.2), x.cost("mean", 0.2)) for x in (own, additive)]
    quantity = "Worst loss at a mean of ±0.2, less the additive model's, points"
    yield Claim("generalizes-less", "suffers more from noise of another mean.", quantity, worst[0] - worst[1], low=2)


def _additive(own: _Results, on_cifar: bool) -> Iterator[Claim]:
    learned = own.parameters.learned
    yield Claim(
        "weight",
        "its parameters subtract the adapter.",
        "α(1−α)β",
        learned.weight,
        0.8,
        1.2,
        PUBLISHED["weight"],
    )
    yield Claim(
        "measured-weight",
        "its first layer subtracts the adapter.",
        "Measured subtraction weight",
        own.layer.subtraction_weight,
        low=0.8,
        high=1.2,
    )
    yield Claim(
        "fresh-noise",
        "fresh noise brings it near chance (10%).",
        "Accuracy, %",
        own.percent("fresh"),
        high=15,
    )
    yield Claim(
        "fresh-activity",
        "fresh noise gives extreme activations.",
        "Mean response to fresh over repeated noise",
        own.layer.test_fresh / own.layer.test_repeated,
        low=2,
    )
    if on_cifar:
        shift = own.cost("shift", 1)
        yield Claim("shift-size", "a 1 px shift costs about 10 points.", "Loss, points", shift, 5, 15, published=10)
        yield Claim("alpha", "α ends near the published value.", "α", learned.alpha, 0.33, 0.53, PUBLISHED["alpha"])
        yield Claim("beta", "β ends near the published value.", "β", learned.beta, 3.3, 5, PUBLISHED["beta"])


def _divisive(own: _Results, additive: _Results) -> Iterator[Claim]:
    yield Claim(
        "fresh-noise",
        "fresh noise costs it much less than it costs the additive model.",
        "Additive loss minus this loss, points",
        additive.cost("fresh") - own.cost("fresh"),
        low=10,
    )
    for name, symbol in ("k", "K"), ("sigma", "σ"), ("alpha", "α"):
        initial, learned = own.parameters.loc[name, ["initial", "learned"]]
        quantity = f"{symbol}, against half its initial value"
        yield Claim(f"{name}-vanishes", f"{symbol} ends near zero.", quantity, learned, high=round(initial / 2, 4))
