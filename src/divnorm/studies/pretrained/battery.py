"""Every temporal protocol on one network, with what physiology would predict of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from torch import Tensor, nn

from divnorm import lab
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.report.progress import tracked

_CAPTIONS = {
    "duration": "A held image. The summation exponent is 1 if the total response is proportional to the duration.",
    "repetition": "An image for 8 frames, twice. A recovery time (in frames) that the gaps do not give is not drawn.",
    "alternation": "An image after itself or after another, 4 blank frames later.",
    "oddball": "One image as the common standard, among equally rare ones, and as the rare deviant.",
    "tilt": "A drifting grating, then a test. A curve that rises through 0 is repulsion.",
    "morph": "One image, then its blend with another. The blend is the share of the second.",
    "discriminability": "The even blend, then its neighbours. Above 1, they are easier to tell apart after it.",
}


@dataclass
class Battery:
    prefix: str
    results: dict[str, lab.Measurement]

    @staticmethod
    def run(
        prefix: str, network: nn.Module, images: Tensor, layers: Sequence[str], quick: bool, seed: int
    ) -> "Battery":
        """Aftereffects pair each image with the one before."""
        pairs, shape = (images, images.roll(1, 0)), images.shape[1:]
        protocols: dict[str, Callable[..., lab.Measurement]] = {
            "duration": partial(lab.duration, network, images),
            "repetition": partial(lab.repetition, network, images, gaps=(1, 8, 32) if quick else (1, 4, 16, 48)),
            "alternation": partial(lab.alternation, network, images),
            "oddball": partial(lab.oddball, network, images, deviants=2, seed=seed),
            "tilt": partial(lab.tilt_aftereffect, network, shape, orientations=range(0, 180, 60 if quick else 30)),
            "morph": partial(lab.morph_aftereffect, network, *pairs),
            "discriminability": partial(lab.discriminability, network, *pairs),
        }
        return Battery(prefix, {name: run(layers=layers) for name, run in tracked(protocols, prefix.capitalize())})

    def findings(self, title: str, summary: str, method: dict[str, str]) -> Findings:
        indices = pd.concat({name: x.indices for name, x in self.results.items()}, names=["protocol"]).reset_index()
        curves = {f"{self.prefix}-{name}": x.curve.to_dataframe().reset_index() for name, x in self.results.items()}
        return Findings(
            title,
            summary,
            {**method, "Responses": "Means over a layer less the blank's, with 95% jackknife intervals over images"},
            plates=[
                CaptionedFigure(f"{self.prefix}-{name}", x.title, _CAPTIONS[name], x.plot())
                for name, x in self.results.items()
            ],
            tables={f"{self.prefix}-indices": indices, **curves},
            claims=[replace(claim, id=f"{self.prefix}/{claim.id}") for claim in _claims(indices.set_index("index"))],
        )


def _claims(indices: pd.DataFrame) -> Iterator[Claim]:
    """Each rests on the end of an interval that is least in its favour."""
    highest = indices.high[["summation_exponent"]].iloc[-1]
    yield Claim(
        "subadditive",
        "Responses sum less than linearly over time.",
        "Last layer's exponent, upper end",
        highest,
        high=0.99,
    )
    for index, statement in {
        "repetition_index": "A repeated image is suppressed against an alternating one.",
        "ssa_index": "A deviant evokes more than a standard.",
        "deviance_detection": "A deviant evokes more than its equiprobable control.",
        "enhancement": "Images near the adapter become easier to tell apart.",
    }.items():
        yield Claim(
            index.replace("_", "-"),
            statement,
            "Last layer's index, lower end",
            indices.low[[index]].iloc[-1],
            low=0.001,
        )
    for protocol in "tilt", "morph":
        lowest = indices[indices.protocol == protocol].low.iloc[-1]
        yield Claim(
            protocol,
            f"The {protocol} aftereffect is repulsive.",
            "Last layer's repulsion, lower end",
            lowest,
            low=0.001,
        )
    by_layer = indices.value[["repetition_index"]]
    growth = by_layer.iloc[-1] - by_layer.iloc[0]
    yield Claim(
        "depth", "Repetition suppression grows with depth.", "Last layer's index less the first's", growth, low=0.001
    )
