"""Attention as inference in a lattice of gates, as the discussion of Fei & Pitkow proposes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from divnorm.report.page import Findings
from divnorm.report.progress import tracked
from divnorm.store.models import load
from divnorm.studies import Options
from divnorm.studies.attention import bottom_up, cueing, figures
from divnorm.studies.attention.claims import claims


@dataclass
class Attention:
    seed: int
    displays: int
    """In each condition."""
    cue_sweeps: int
    """For the contrast-response curves, which reach down to threshold."""

    @property
    def configuration(self) -> dict[str, Any]:
        return {"seed": self.seed, "displays": self.displays, "cue sweeps": self.cue_sweeps}

    def run(self, folder: Path) -> list[Findings]:
        observers = bottom_up.Observers(load("lattice-bsds500"), load("mgsm-bsds500"), self.seed)
        parts = {
            "pop-out": lambda: {"pop-out": bottom_up.pop_out(observers, self.displays)},
            "grouping": lambda: bottom_up.grouping(observers, self.displays),
            "guided search": lambda: {"guided-search": bottom_up.guided_search(observers, self.displays)},
            "cueing": lambda: cueing.measure(observers.lattice, self.seed, self.cue_sweeps),
        }
        tables = {name: table for _, part in tracked(parts, "Attention") for name, table in part().items()}
        findings = Findings(
            title="Attention as inference in a lattice of gates",
            summary="One model of the whole image, with a mixer for each place and orientation, and gates between "
            "neighbours. It was fitted to photographs, and is tested on displays whose answers are known.",
            method={
                "Models": "The shipped lattice and MGSM, fitted to BSDS500's training images, and plain filter energy",
                "Displays": f"{self.displays} in each condition, from seed {self.seed}",
                "Criteria": "Set before any model saw the displays, but for the two that are marked post hoc. The "
                "lattice's structure was chosen with pop-out in view, on other displays.",
            },
            plates=[
                figures.pop_out(observers, tables["pop-out"]),
                figures.grouping(observers, tables["grouping"], tables["grouping-roc"]),
                figures.cueing(tables["cue-curves"], tables["cue-effects"]),
                figures.guided_search(observers, tables["guided-search"]),
            ],
            tables=tables,
            claims=claims(tables),
        )
        return [findings]


def prepare(options: Options) -> Attention:
    return Attention(options.seed, 12, 60) if options.quick else Attention(options.seed, 400, 600)
