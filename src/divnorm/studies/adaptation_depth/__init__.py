"""Adaptation after every convolution, for objects that never look the same twice (Lange 2023, Figure 3.4)."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from divnorm import lab
from divnorm.report.page import Claim, Findings
from divnorm.stimuli import AugmentedTask, OneObjectProbe, SceneTask
from divnorm.studies import Options
from divnorm.studies.adaptation_depth import figures
from divnorm.studies.audits import Audits
from divnorm.studies.models import ADAPTING, labelled
from divnorm.studies.object_networks import (
    ACTIVITY_IMAGES,
    LAYERS,
    Networks,
    ObjectNetworks,
    training_plate,
    training_table,
)
from divnorm.studies.object_scores import accuracy_by, answers, four_object_claims, value

_LATE = range(15, 20)
_NOTABLE = 5  # percent


@dataclass
class AdaptationDepth:
    source: ObjectNetworks

    @property
    def configuration(self) -> dict[str, Any]:
        return self.source.configuration

    def run(self, folder: Path) -> list[Findings]:
        networks, data, seed = self.source.networks(folder), self.source.data, self.source.seed
        task = self.source.task(data.test)
        assert isinstance(task, AugmentedTask)
        scores, probe = answers(networks, task, seed), replace(task, task=OneObjectProbe(data.test[:ACTIVITY_IMAGES]))
        audits = Audits.of(networks, task, seed)
        tables = {
            "by-frame": accuracy_by(scores, "frame"),
            "by-objects": accuracy_by(scores, "objects"),
            "activity": pd.concat(activity(networks, probe, seed), ignore_index=True),
            "audit": audits.table,
            "training": training_table(networks),
        }
        changes = (
            "build up over a sequence, as the thesis says"
            if task.augmentation.cumulative
            else "are redrawn from the clean object at each frame, as in the author's experiments"
        )
        findings = Findings(
            title="Adaptation in depth",
            summary="The novel-object task again, but every object moves, turns and flickers, so that no first-layer "
            "unit sees the same thing twice. Every convolution now adapts. The tests ask whether later layers fade "
            "more, and whether they do so themselves or only inherit it. After Lange (2023), section 3.3.4.",
            method={
                **self.source.method(networks),
                "Augmentations": f"All seven. They {changes}.",
                "Layers": f"Counted from 0, as in the thesis. The audits use the modules' names: {', '.join(LAYERS)}.",
            },
            plates=[*figures.plates(networks, tables, task, data, seed), training_plate(tables["training"])],
            tables=tables,
            claims=[claim for model in ADAPTING for claim in labelled(model, _claims(tables, model))],
            remarks=audits.remarks,
        )
        return [findings]


def activity(networks: Networks, probe: SceneTask, seed: int) -> Iterator[pd.DataFrame]:
    """Each layer's mean over that of its first frame: as it is, and with the layer before it `clamped`."""
    for name, network in networks.items():
        for before in (None, *LAYERS[:-1]) if name in ADAPTING else (None,):
            with lab.clamp(network, before) if before else nullcontext():
                recorded = lab.record(network, probe, LAYERS, reduce="mean", seed=seed)
            for depth, layer in enumerate(LAYERS):
                course = recorded[layer].mean("batch")
                table = pd.DataFrame({"frame": course.time, "activity": course / course.where(course > 0)[0]})
                if before is None:
                    yield table.assign(model=name, layer=depth, clamped=False)
                if before == (None, *LAYERS)[depth] and name in ADAPTING:  # the first layer's input never fades
                    yield table.assign(model=name, layer=depth, clamped=True)


def _claims(tables: Mapping[str, pd.DataFrame], model: str) -> Iterator[Claim]:
    yield from four_object_claims(tables["by-objects"], model)
    first, late = (value(tables["by-frame"], model=model, frame=frames) for frames in (0, _LATE))
    yield Claim("stable", "accuracy is stable over frames.", "Loss by frames 15 to 19, points", first - late, high=10)

    def falls(clamped: bool) -> list[float]:
        levels = {"model": model, "clamped": clamped, "frame": _LATE}
        return [100 * (1 - value(tables["activity"], "activity", layer=x, **levels)) for x in range(len(LAYERS))]

    free, own = falls(clamped=False), falls(clamped=True)
    beyond = np.mean(free[1:]) - free[0]
    yield Claim(
        "later-layers",
        "activity falls further in later layers.",
        "Their mean fall less layer 0's, points",
        beyond,
        low=0,
    )
    yield Claim(
        "every-step", "it falls further at every layer.", "Least step in the fall, points", np.diff(free).min(), low=0
    )
    for layer, fall in enumerate(own):
        words, limit = ("adapts itself", {"low": _NOTABLE}) if layer < 2 else ("only inherits", {"high": _NOTABLE})
        yield Claim(f"layer-{layer}", f"layer {layer} {words}.", "Fall with the layer before clamped, %", fall, **limit)


def prepare(options: Options) -> AdaptationDepth:
    return AdaptationDepth(ObjectNetworks.prepare("adaptation-depth", options))
