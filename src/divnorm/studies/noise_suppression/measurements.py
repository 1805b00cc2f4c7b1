"""The study's tests, each giving a tidy table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from divnorm import lab
from divnorm.devices import device_of
from divnorm.report.progress import progress_bar
from divnorm.stimuli import LabelledImages, NoiseTask, batches
from divnorm.studies.models import MODELS
from divnorm.temporal import Additive, Mechanism, Sequential

Networks = Mapping[str, Sequential]

PUBLISHED = {"alpha": 0.43, "beta": 4.14, "weight": 1.015}
"""What the thesis's additive model learned on CIFAR-10 (section 3.2), and α(1-α)β at those values."""

LOW, HIGH = NoiseTask.contrasts
UNSEEN = (0.4, 0.6, 0.8)
MATCHED_VARIANCE = 0.083  # that of the uniform training noise is 1/12

# (test, level) -> how the task differs from training. Without a contrast, it is the training mix.
CONDITIONS: dict[tuple[str, float | None], dict[str, Any]] = {
    ("training", None): {},
    ("fresh", None): {"fresh": True},
    **{("contrast", c): {"contrasts": (c,)} for c in (LOW, *UNSEEN, HIGH)},
    **{("fresh-contrast", c): {"contrasts": (c,), "fresh": True} for c in (LOW, HIGH)},
    **{("variance", v): {"variance": v} for v in (0.01, 0.02, 0.04, MATCHED_VARIANCE, 0.16, 0.32, 0.64)},
    **{("mean", m): {"variance": MATCHED_VARIANCE, "offset": m} for m in (-0.4, -0.2, -0.1, 0, 0.1, 0.2, 0.4)},
    **{("shift", pixels): {"shift": pixels} for pixels in (0, 1, 2, 4, 6, 16)},
}


def accuracies(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Every model sees the same images in the same noise."""
    rows = []
    with progress_bar() as bar:
        line = bar.add_task("Testing", total=len(networks) * len(CONDITIONS), note="")
        for name, network in networks.items():
            for (test, level), changes in CONDITIONS.items():
                score = lab.accuracy(network, NoiseTask(images, **changes), seed)
                rows.append({"model": name, "test": test, "level": level, **score._asdict()})
                bar.advance(line)
    return pd.DataFrame(rows)


def additive_weight(alpha: Any, beta: Any) -> Any:
    """The weight with which `Additive` subtracts an adapter after one silent frame."""
    return alpha * (1 - alpha) * beta


def parameters(networks: Networks) -> pd.DataFrame:
    def values(mechanism: Mechanism | None) -> dict[str, float]:
        found = {} if mechanism is None else {name: x.item() for name, x in mechanism.natural_values().items()}
        return {**found, "weight": additive_weight(**found)} if isinstance(mechanism, Additive) else found

    rows = [
        (name, parameter, values(MODELS[name].mechanism())[parameter], learned)
        for name, network in networks.items()
        if isinstance(mechanism := network[1], Mechanism)
        for parameter, learned in values(mechanism).items()
    ]
    return pd.DataFrame(rows, columns=["model", "parameter", "initial", "learned"])


def feature_maps(network: Sequential, frames: Tensor) -> Tensor:
    """The first layer's responses, after adaptation and before pooling."""
    with lab.evaluating(network):
        return network[:2](frames.to(device_of(network))).cpu()


def first_layer(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Mean responses and the measured subtraction weight, over 256 sequences at low contrast."""
    repeated, fresh = (
        next(batches(NoiseTask(images, (LOW,), fresh=fresh), 256, seed)).frames for fresh in (False, True)
    )
    rows = []
    for name, network in networks.items():
        adapter, blank, test = feature_maps(network, repeated).mean((0, 2, 3, 4)).tolist()
        rows.append(
            {
                "model": name,
                "adapter": adapter,
                "blank": blank,
                "test_repeated": test,
                "test_fresh": feature_maps(network, fresh)[:, -1].mean().item(),
                "subtraction_weight": lab.subtraction_weight(network[:2], repeated),
            }
        )
    return pd.DataFrame(rows)


def training(histories: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    tables = []
    for name, history in histories.items():
        wide = history.rename(columns=lambda column: column.rpartition(".")[2]).assign(model=name)
        if "beta" in wide:
            wide["weight"] = additive_weight(wide.alpha, wide.beta)
        tables.append(wide.melt(["model", "step", "epoch"], var_name="quantity"))
    return pd.concat(tables, ignore_index=True)
