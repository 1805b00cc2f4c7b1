"""Surround suppression as inference in models of natural images (Fei & Pitkow, Figure 1C to E)."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from divnorm.data.cells import read_cells
from divnorm.report.page import Findings
from divnorm.studies import Options
from divnorm.studies.surround import anatomy, figures, measurements
from divnorm.studies.surround.claims import claims
from divnorm.studies.surround.fits import MAIN, Fitting, shipped


@dataclass
class Surround:
    fitting: Fitting | None = None
    """None for the shipped fits."""
    cells: pd.DataFrame | None = None
    seed: int = 0
    brief: bool = False
    """Only the two tuning curves, for the tour."""

    @property
    def configuration(self) -> dict[str, Any]:
        cells = None if self.cells is None else hashlib.sha256(self.cells.to_csv().encode()).hexdigest()[:16]
        return {
            "seed": self.seed,
            "fits": self.fitting.configuration if self.fitting else "shipped",
            "recordings": cells,
        }

    def run(self, folder: Path) -> list[Findings]:
        models = self.fitting.models(folder) if self.fitting else shipped()
        first = {name: next(model for (own, _), model in models.items() if own == name) for name in MAIN}
        tables = measurements.tuning(models, self.seed)
        if self.fitting:
            tables["likelihood"] = measurements.likelihood(models, self.fitting.held_out(), self.seed)
        if self.cells is not None:
            tables["recorded-cells"] = self.cells
        plates = [figures.tuning(tables, measurements.violins(first, self.seed), self.cells)]
        if not self.brief:
            tables["gates"] = measurements.gates(first, self.seed)
            tables["centre-sizes"] = measurements.centre_sizes(first["third-order"], self.seed)
            tables["correlations"] = measurements.correlations(first["third-order"])
            plates = [anatomy.model(first["third-order"]), *plates, *figures.others(tables, self.cells)]
            plates += [
                anatomy.gates(first["third-order"], tables["gates"]),
                anatomy.correlations(tables["correlations"]),
            ]
        findings = Findings(
            title="Surround suppression in models of natural images",
            summary="Three models are fitted to photographs, and never to gratings. A cell's response is the inferred "
            "amplitude of its Gaussian variables. In the third-order model, continuous gates decide how far each "
            "surround orientation shares its contrast with the centre. After Fei & Pitkow.",
            method=self._method(),
            plates=plates,
            tables=tables,
            claims=claims(tables),
        )
        return [findings]

    def _method(self) -> dict[str, str]:
        return {
            "Fits": self.fitting.description
            if self.fitting
            else "The shipped ones, to BSDS500's training images. Give --data to refit, and to test likelihood.",
            "Gate prior": "The third-order model's has two fixed humps and a ceiling on α, chosen with the V1 "
            "curves in view. The prior that likelihood alone picks is fitted beside it when --data is given.",
            "Gratings": "Vertical, 0.25 cycle/px, averaged over five phases. Monte Carlo errors are under 1%.",
            "Limits": "In the shipped third-order fit, the preference for a parallel surround holds only for a "
            "cardinal cell and a centre of 10 to 12 px, and is reversed at 6 to 9 px. Its size tuning rises in one "
            "step, as a gate opens.",
        }


def prepare(options: Options) -> Surround:
    cells = None if options.recordings is None else read_cells(options.recordings)
    fitting = None if options.data is None else Fitting.of(options.data, options.seed, options.quick, options.bits)
    return Surround(fitting, cells, options.seed)
