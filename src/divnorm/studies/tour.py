"""A first look at divnorm: the studies that are small enough to run offline in a few minutes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from divnorm.report.page import Findings
from divnorm.studies import Options, Study, dynamics, noise_suppression, photograph, surround


@dataclass
class Tour:
    stops: list[Study]

    @property
    def configuration(self) -> dict[str, Any]:
        return {name: value for stop in self.stops for name, value in stop.configuration.items()}

    def run(self, folder: Path) -> list[Findings]:
        return [findings for stop in self.stops for findings in stop.run(folder)]


def prepare(options: Options) -> Tour:
    small = Options(quick=True, seed=options.seed, dataset="digits", epochs=1 if options.quick else None)
    return Tour(
        [
            dynamics.prepare(small),
            replace(noise_suppression.prepare(small), control=False),
            surround.Surround(seed=options.seed, brief=True),
            photograph.Photograph(options.seed),
        ]
    )
