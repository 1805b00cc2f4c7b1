"""The tour's last stop: the third-order model's view of a whole photograph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from divnorm.maps import pictures
from divnorm.maps.responses import respond
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Findings
from divnorm.stimuli import read_image, sample_photographs


@dataclass
class Photograph:
    seed: int

    @property
    def configuration(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def run(self, folder: Path) -> list[Findings]:
        image = read_image(next(file for file in sample_photographs() if file.stem == "camera"))
        maps = respond(image, preview=True, seed=self.seed, progress=None)
        figure, axes = plots.panels(1, 3, height=3.7)
        pictures.photograph(axes[0], image)
        for panel, name in zip(axes[1:], ("salience", "gate"), strict=True):
            pictures.draw(panel, maps, name)
        caption = f"{pictures.description(maps)}. The photograph is by Lav Varshney (CC0), from scikit-image."
        findings = Findings(
            title="A whole photograph",
            summary="Where the centre and its surround have like contrast, as in the sky, the gates open, and at "
            "outlines they close. An open gate makes the two share one estimate of contrast. That lowers the response "
            "if the surround has more contrast than the centre, and raises it if the surround has less.",
            method={"Command": "divnorm respond --preview IMAGE"},
            plates=[CaptionedFigure("photograph", "Salience and gates", caption, figure)],
            tables={"preview-error": pd.DataFrame([maps.attrs])},
        )
        return [findings]
