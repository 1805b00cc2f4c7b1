"""Adaptation makes new objects salient (Lange 2023, Figures 3.2 and 3.3)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from divnorm.report.page import Findings
from divnorm.studies import Options
from divnorm.studies.audits import Audits
from divnorm.studies.novel_object import behaviour_figures, measurements, mechanism_figures
from divnorm.studies.novel_object.claims import claims
from divnorm.studies.object_networks import ObjectNetworks, training_plate, training_table


@dataclass
class NovelObject:
    source: ObjectNetworks

    @property
    def configuration(self) -> dict[str, Any]:
        return self.source.configuration

    def run(self, folder: Path) -> list[Findings]:
        networks, data, seed = self.source.networks(folder), self.source.data, self.source.seed
        tables = measurements.tables(networks, data.test, seed)
        audits = Audits.of(networks, self.source.task(data.test), seed)
        findings = Findings(
            title="Novel objects",
            summary="Four objects appear one by one, and the network must name the newest. Adaptation after the first "
            "convolution is its only memory. The tests ask whether that is enough, and whether it works as one would "
            "hope: by making old objects fade, so that the strongest is the newest. After Lange (2023), section 3.3.",
            method=self.source.method(networks),
            plates=[
                *behaviour_figures.plates(networks, tables, data, seed),
                *mechanism_figures.plates(networks, tables, data, seed),
                training_plate(training := training_table(networks)),
            ],
            tables={**tables, "audit": audits.table, "training": training},
            claims=[*claims(tables), *audits.claims(dict.fromkeys(audits.found, "adapts"))],
            remarks=audits.remarks,
        )
        return [findings]


def prepare(options: Options) -> NovelObject:
    return NovelObject(ObjectNetworks.prepare("novel-object", options))
