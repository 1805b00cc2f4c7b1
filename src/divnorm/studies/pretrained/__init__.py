"""The physiologist's protocols on networks that were never trained for them (Lange 2023, section 3.2)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from divnorm import lab
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.stimuli import LabelledImages, QuadrantNoiseTask, scenes
from divnorm.studies import Options, diagrams
from divnorm.studies.models import ADAPTING, labelled
from divnorm.studies.object_networks import LAYERS, PROBE_IMAGES, Networks, ObjectNetworks
from divnorm.studies.object_scores import value
from divnorm.studies.pretrained.battery import Battery
from divnorm.studies.pretrained.subject import PRESET, Subject

_OBJECTS, _QUICK_OBJECTS = 16, 4
_VARIANCES = (0.0, 0.003, 0.01, 0.03, 0.083)  # the last is that of the thesis's noise


@dataclass
class Pretrained:
    subject: Subject
    objects: ObjectNetworks
    quick: bool

    @property
    def configuration(self) -> dict[str, Any]:
        return {**self.subject.configuration, **self.objects.configuration, "quick": self.quick}

    def run(self, folder: Path) -> list[Findings]:
        networks = self.objects.networks(folder)
        return [self._preset(), *(self._trained(name, networks) for name in ADAPTING), self._noise(networks)]

    def _preset(self) -> Findings:
        subject = self.subject
        battery = Battery.run(
            "pretrained", subject.network, subject.images, subject.layers, self.quick, self.objects.seed
        )
        return battery.findings(
            f"{subject.name} with preset adaptation",
            f"Additive adaptation with α = {PRESET['alpha']} and β = {PRESET['beta']} is added to a trained network, "
            "after Vinken et al. (2020). Nothing is trained. The protocols ask which signatures of cortex follow.",
            subject.method,
        )

    def _trained(self, name: str, networks: Networks) -> Findings:
        images = self.objects.data.test[: _QUICK_OBJECTS if self.quick else _OBJECTS]
        frames = scenes.still(images, scenes.TOP_LEFT, 1.0)
        return Battery.run(name, networks[name], frames, LAYERS, self.quick, self.objects.seed).findings(
            f"The {name} novel-object network",
            "This network learned its adaptation on the novel-object task, and meets the protocols without retraining. "
            "That is the test which the thesis argues for. Only its first layer adapts.",
            {
                "Images": f"{len(images)} test objects, top left, at full contrast",
                "Budget": self.objects.budget(networks),
            },
        )

    def _noise(self, networks: Networks) -> Findings:
        table = noise_accuracy(networks, self.objects.data.test[:PROBE_IMAGES], self.objects.seed)
        claims = []
        for name in ADAPTING:
            noisy: dict[str, Any] = {"variance": list(_VARIANCES[1:])}
            own = value(table, model=name, fresh=False, **noisy)
            gain, lead = (
                own - value(table, model="none", fresh=False, **noisy),
                own - value(table, model=name, fresh=True, **noisy),
            )
            own_claims = (
                Claim("noise-gain", "beats no adaptation in recurring noise.", "Mean gain, points", gain, low=2),
                Claim(
                    "noise-repeated", "does better in recurring noise than in fresh.", "Mean lead, points", lead, low=2
                ),
            )
            claims += labelled(name, own_claims)
        caption = "Solid lines are recurring noise, and dashed ones fresh noise. Bands are 95% intervals."
        return Findings(
            "The noise task without retraining",
            "The novel-object networks see noise, a blank, and an object in noise, all in their top left quadrant. "
            "They never met noise in training.",
            {
                "Images": f"{table.sequences.max():,} test objects, at contrast 0.2 or 1",
                "Budget": self.objects.budget(networks),
            },
            plates=[CaptionedFigure("noise-transfer", "Accuracy in Gaussian noise", caption, _noise_figure(table))],
            tables={"noise-transfer": table},
            claims=claims,
        )


def noise_accuracy(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    rows = [
        (name, variance, fresh, *(100 * x for x in score[:3]), score.sequences)
        for name, network in networks.items()
        for fresh in (False, True)
        for variance in _VARIANCES
        for score in [lab.accuracy(network, QuadrantNoiseTask(images, variance=variance, fresh=fresh), seed)]
    ]
    return pd.DataFrame(rows, columns=["model", "variance", "fresh", "percent", "low", "high", "sequences"])


def _noise_figure(table: pd.DataFrame) -> Figure:
    figure, (axes,) = plots.panels(1, 1, height=3.6)
    table = table.assign(deviation=table.variance**0.5)
    diagrams.by_model(axes, table[~table.fresh], "deviation", marker="o")
    diagrams.by_model(axes, table[table.fresh], "deviation", linestyle="--", label=None)
    diagrams.accuracy_axes(axes, "", "Standard deviation of the noise")
    axes.locator_params("x", integer=False)
    plots.legend(figure, axes)
    return figure


def prepare(options: Options) -> Pretrained:
    objects = ObjectNetworks.prepare("novel-object", options)
    return Pretrained(Subject.prepare(options), objects, options.quick)
