"""Does a task in which objects are replaced teach a network to recover? (Asked by Lange 2023, chapter 4.)"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from divnorm.report.page import Claim, Findings
from divnorm.studies import Options
from divnorm.studies.models import ADAPTING, labelled
from divnorm.studies.object_networks import ObjectNetworks, training_plate, training_table
from divnorm.studies.object_scores import value
from divnorm.studies.resensitization import figures, measurements
from divnorm.studies.resensitization.measurements import AFTEREFFECT_GAPS, NEW, ORIGINAL


@dataclass
class Resensitization:
    source: ObjectNetworks
    original: ObjectNetworks

    @property
    def configuration(self) -> dict[str, Any]:
        return self.source.configuration | self.original.configuration

    def run(self, folder: Path) -> list[Findings]:
        networks = {NEW: self.source.networks(folder), ORIGINAL: self.original.networks(folder)}
        data, seed = self.source.data, self.source.seed
        tables = {**measurements.tables(networks, data.test, seed), "training": training_table(networks[NEW])}
        findings = Findings(
            title="Resensitization",
            summary="In the novel-object task a place is never used twice, so nothing rewards recovering from "
            "adaptation. Here objects leave and others take their place. The tests compare networks trained on the "
            "two tasks, and look for the aftereffect that recovery leaves behind. After Lange (2023), chapter 4.",
            method={
                **self.source.method(networks[NEW]),
                "Compared with": f"The original task's networks, after {self.original.budget(networks[ORIGINAL])}",
                "Task": "40 frames and 10 objects, without noise in training",
            },
            plates=[*figures.plates(networks[NEW], tables, data, seed), training_plate(tables["training"])],
            tables=tables,
            claims=[claim for model in ADAPTING for claim in labelled(model, _claims(tables, model))],
        )
        return [findings]


def _claims(tables: Mapping[str, pd.DataFrame], model: str) -> Iterator[Claim]:
    def percent(name: str, trained_on: str) -> float:
        return value(tables["accuracy"], model=name, trained_on=trained_on, condition="clean")

    own = percent(model, NEW)
    yield Claim("gain", "beats no adaptation on the new task.", "Gain, points", own - percent("none", NEW), low=25)
    yield Claim("pays", "beats its twin from the original task.", "Lead, points", own - percent(model, ORIGINAL), low=0)

    new, original = (value(tables["recovery-time"], "value", model=model, trained_on=x) for x in (NEW, ORIGINAL))
    quantity = "Recovery time over that from the original task"
    yield Claim(
        "recovers", "learns to recover sooner.", quantity, new / original if original else float("nan"), high=0.9
    )

    levels = {"model": model, "trained_on": NEW, "gap": AFTEREFFECT_GAPS[1]}
    least = value(tables["aftereffect"], "low", place="same", **levels)
    quantity = "Bias away from it, lower end of the interval, points"
    yield Claim("aftereffect", "an adapter's class repels the next object in its place.", quantity, least, low=1)
    same, other = (value(tables["aftereffect"], "bias", place=x, **levels) for x in ("same", "other"))
    yield Claim(
        "local",
        "the aftereffect belongs to that place.",
        "Less the bias from another place, points",
        same - other,
        low=1,
    )


def prepare(options: Options) -> Resensitization:
    source = ObjectNetworks.prepare("resensitization", options)
    return Resensitization(
        source, replace(ObjectNetworks.prepare("resensitization-original", options, source.data), models=ADAPTING)
    )
