"""The models that the studies of networks compare, and the claims and audits that refer to them by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from divnorm.lab.audit import audit
from divnorm.report import plots
from divnorm.report.page import Claim
from divnorm.stimuli import Task
from divnorm.temporal import Lateral, Mechanism, Sequential
from divnorm.temporal.names import mechanisms_in
from divnorm.temporal.registry import MECHANISMS

MechanismFactory = Callable[[int], Mechanism]
"""Such a function takes a convolution's number of channels, and returns a new mechanism to put after it."""

Networks = Mapping[str, Sequential]
"""Such a mapping holds a network for each of some models, under the model's name."""

Tables = Mapping[str, pd.DataFrame]
"""Such a mapping holds a study's measurements, under the names of their CSV files."""

AUDIT_SEQUENCES = 500


class ComparedModel(NamedTuple):
    """One of the networks that studies compare, such as the additive one, with its label and colour in figures.

    `subject` opens each claim about it, as in "The additive network", and `mechanism` builds its adaptation layer.
    """

    label: str
    subject: str
    colour: str
    mechanism: MechanismFactory | None


def _for_all_channels(name: str, **arguments: Any) -> MechanismFactory:
    """Return a factory for a built-in mechanism whose channels all have the same parameters."""
    return lambda channels: MECHANISMS[name](**arguments)


MODELS = {
    "none": ComparedModel("No adaptation", "The network without adaptation", plots.GREY, None),
    "additive": ComparedModel("Additive", "The additive network", plots.BLUE, _for_all_channels("additive")),
    "divisive": ComparedModel("Divisive", "The divisive network", plots.ORANGE, _for_all_channels("divisive")),
    "lateral": ComparedModel("Lateral recurrence", "The network with lateral recurrence", plots.PURPLE, Lateral),
    # These two forms are from the author's experiments, which differ from the printed equations.
    "divisive-delay-1": ComparedModel(
        "Divisive, delay 1",
        "The divisive network with a delay of 1",
        plots.PINK,
        _for_all_channels("divisive", delay=1),
    ),
    "divisive-no-root": ComparedModel(
        "Divisive, delay 1, no root",
        "The divisive network with a delay of 1 and no root",
        plots.GREEN,
        _for_all_channels("divisive", delay=1, root=False),
    ),
}
ADAPTING_MODELS = ("additive", "divisive")
THESIS_MODELS = ("none", *ADAPTING_MODELS)


def about_model(model: str, claims: Iterable[Claim]) -> list[Claim]:
    """Complete claims that lack a subject, such as "beats no adaptation.", and prefix their ids with the model."""
    subject = MODELS[model].subject
    return [replace(claim, id=f"{model}/{claim.id}", claim=f"{subject} {claim.claim}") for claim in claims]


class Audits:
    """The results of `dn.audit` for a study's additive and divisive networks, as a table, paragraphs and claims.

    An audit tests whether a trained mechanism adapts, or solves its task in another way, such as by subtracting frames.
    """

    def __init__(self, networks: Networks, task: Task, seed: int) -> None:
        layers = [layer.name for layer in mechanisms_in(networks["additive"])]
        self._audits = {
            name: audit(networks[name], task, layers, baseline=networks["none"], sequences=AUDIT_SEQUENCES, seed=seed)
            for name in ADAPTING_MODELS
        }

    def table(self) -> pd.DataFrame:
        """Return the audits' measurements, with a row for each model and layer."""
        tables = {name: result.table for name, result in self._audits.items()}
        return pd.concat(tables, names=["model"]).reset_index("model")

    def remarks(self) -> dict[str, list[str]]:
        """Return each audit's summary and its finding for each layer, as paragraphs under a heading."""
        return {
            f"Audit: {MODELS[name].label}": [result.summary, *map(str, result.values())]
            for name, result in self._audits.items()
        }

    def claims(self, **verdicts: str) -> list[Claim]:
        """Return a claim for each keyword such as `additive="adapts"`, which holds if that network's audit agrees."""
        claims = []
        for name, verdict in verdicts.items():
            agrees = self._audits[name].verdict == verdict
            claims += about_model(
                name, [Claim("audit", f"{verdict}, according to the audit.", "1 if so", agrees, low=1)]
            )
        return claims
