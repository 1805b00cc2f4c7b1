"""The audits of a study's networks, as parts of its report."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from divnorm import lab
from divnorm.report.page import Claim
from divnorm.stimuli import Task
from divnorm.studies.models import ADAPTING, MODELS, labelled
from divnorm.temporal import Sequential
from divnorm.temporal.names import mechanisms_in

_SEQUENCES = 500


@dataclass
class Audits:
    found: dict[str, lab.Audit]

    @staticmethod
    def of(networks: Mapping[str, Sequential], task: Task, seed: int) -> "Audits":
        """Those of the additive and the divisive network, at their mechanisms."""
        options = {"baseline": networks["none"], "sequences": _SEQUENCES, "seed": seed}
        layers = [layer.name for layer in mechanisms_in(networks["additive"])]
        return Audits({name: lab.audit(networks[name], task, layers, **options) for name in ADAPTING})  # type: ignore[arg-type]

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat({name: x.table for name, x in self.found.items()}, names=["model"]).reset_index("model")

    @property
    def remarks(self) -> dict[str, list[str]]:
        return {f"Audit: {MODELS[name].label}": [x.summary, *map(str, x.values())] for name, x in self.found.items()}

    def claims(self, expected: Mapping[str, str]) -> list[Claim]:
        found = []
        for name, verdict in expected.items():
            agrees = self.found[name].verdict == verdict
            found += labelled(name, [Claim("audit", f"the audit finds that it {verdict}.", "1 if so", agrees, low=1)])
        return found
