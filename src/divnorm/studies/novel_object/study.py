"""The study of novel objects, and the thesis's statements about them as claims."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import numpy as np

from divnorm.report.page import Claim, Findings
from divnorm.stimuli import NovelObjectTask
from divnorm.studies.models import ADAPTING_MODELS, Audits, Tables, about_model
from divnorm.studies.novel_object.figures import draw_figures
from divnorm.studies.novel_object.measurements import FAINT, FULL, measure_all, profile_correlations
from divnorm.studies.object_study import LATE_FRAMES, ObjectStudy, four_object_claims, training_table
from divnorm.studies.recipes import ONSETS
from divnorm.studies.scores import mean_where

_FRAMES = 20


class NovelObject(ObjectStudy):
    """The study that asks whether adaptation alone lets a network name the newest object, and how it does so."""

    recipe_name = "novel-object"

    def measure(self) -> list[Findings]:
        """Test and audit the networks on naming the newest object, and return the report's section."""
        tables = measure_all(self.networks, self.data.test, self.seed)
        audits = Audits(self.networks, NovelObjectTask(self.data.test), self.seed)
        tables["audit"] = audits.table()
        tables["training"] = training_table(self.networks)
        findings = Findings(
            title="Novel objects",
            summary="Four objects appear one by one, and the network must name the newest. Adaptation after the first "
            "convolution is its only memory. The tests ask whether that is enough, and whether it works by making old "
            "objects fade, so that the strongest is the newest. The study follows Lange (2023), section 3.3.",
            method=self.method(),
            figures=draw_figures(self.networks, tables, self.data, self.seed),
            tables=tables,
            claims=[*_claims(tables), *audits.claims(additive="adapts", divisive="adapts")],
            remarks=audits.remarks(),
        )
        return [findings]


def _claims(tables: Tables) -> Iterator[Claim]:
    """Yield Lange's (2023) claims about the additive network, the divisive one and the one without adaptation."""
    yield from about_model("none", _baseline_claims(tables))
    for model in ADAPTING_MODELS:
        for claims_of in _behaviour_claims, _salience_claims, _contrast_claims:
            yield from about_model(model, claims_of(tables, model))
    yield from about_model("divisive", _divisive_claims(tables))


def _baseline_claims(tables: Tables) -> Iterator[Claim]:
    """Yield the claims that the network without adaptation can name one object, but not the newest of several."""
    one, four = (mean_where(tables["by-objects"], model="none", objects=count) for count in (1, 4))
    yield Claim("one-object", "does well with one object.", "Accuracy, %", one, low=67, published=72)
    yield Claim("more-objects", "fails as objects are added.", "Loss from one to four, points", one - four, low=25)
    least = min(_onset_losses(tables, "none"))
    yield Claim("onset", "fails when a second object comes.", "Least loss, points", least, low=20)


def _behaviour_claims(tables: Tables, model: str) -> Iterator[Claim]:
    """Yield the claims about an adapting model's accuracy."""
    yield from four_object_claims(tables["by-objects"], model)
    worst = max(_onset_losses(tables, model))
    yield Claim("onset", "holds up when a second object comes.", "Worst loss, points", worst, high=10)
    early, late = (mean_where(tables["one-object"], model=model, frame=frames) for frames in (range(10), LATE_FRAMES))
    yield Claim("fades", "loses a lone object after frame 10.", "Loss by frames 15 to 19, points", early - late, low=2)


def _salience_claims(tables: Tables, model: str) -> Iterator[Claim]:
    """Yield the claims that an adapting model picks the newest object because its response is the strongest."""
    maps = tables["fading-maps"].query("model == @model and first_frame > 0")
    fading = 100 * (maps.last_frame < maps.first_frame).mean()
    yield Claim("all-maps", "fades in every feature map.", "Share of the active maps, %", fading, low=100)

    activity = partial(mean_where, tables["fields"], "activity", model=model, contrast=FULL)
    peak = fmean(activity(onset=onset, frame=onset, object="second") for onset in ONSETS)
    yield Claim("same-peak", "responds as strongly to a new object as it did to the first.", "Ratio", peak, 0.8, 1.2)
    lead = min(
        activity(onset=onset, frame=frame, object="second") - activity(onset=onset, frame=frame, object="first")
        for onset in ONSETS
        for frame in range(onset, _FRAMES)
    )
    yield Claim("stays-higher", "keeps responding more to the new object than to the old.", "Least lead", lead, low=0)

    for onset in ONSETS:
        named = partial(mean_where, tables["swap"], model=model, onset=onset, frame=range(onset, _FRAMES))
        lead_before = named(swapped=False, object="second") - named(swapped=False, object="first")
        lead_after = named(swapped=True, object="first") - named(swapped=True, object="second")
        statement = f"names the old object once the two magnitudes are swapped, for an onset at frame {onset}."
        quantity = "Lesser of the new object's lead before and the old one's after, points"
        yield Claim(f"swap-{onset}", statement, quantity, min(lead_before, lead_after), low=1)


def _contrast_claims(tables: Tables, model: str) -> Iterator[Claim]:
    """Yield the claims about how contrast affects an adapting model."""
    percent = partial(mean_where, tables["by-contrast"], model=model)
    gap = percent(contrast=FULL, frame=0) - percent(contrast=FAINT, frame=0)
    statement = "is about as accurate at any contrast, in the first frame."
    yield Claim("contrast-at-first", statement, "High less low contrast, points", gap, -10, 10)
    growth = percent(contrast=FULL, frame=LATE_FRAMES) - percent(contrast=FAINT, frame=LATE_FRAMES) - gap
    yield Claim("faint-fade", "loses a faint object sooner.", "Growth of that gap, points", growth, low=2)
    ratio = _contrast_range(tables, model)
    yield Claim("magnitude", "is more active at a higher contrast.", "High over low contrast", ratio, low=1.1)
    correlation = np.min(profile_correlations(tables["feature-maps"], model))
    quantity = "Correlation of a class's maps at low and high contrast, in the worst layer"
    yield Claim("same-maps", "uses the same feature maps at all contrasts.", quantity, correlation, low=0.7)


def _divisive_claims(tables: Tables) -> Iterator[Claim]:
    """Yield the claims about how the divisive model differs from the additive one."""
    lead = mean_where(tables["by-frame"], model="divisive") - mean_where(tables["by-frame"], model="additive")
    yield Claim("lead", "is slightly more accurate than the additive one.", "Lead, points", lead, 0, 5)
    alone = partial(mean_where, tables["one-object"], model="divisive")
    improvement = alone(frame=range(1, 6)) - alone(frame=0)
    yield Claim("improves", "improves on a lone object at first.", "Frames 1 to 5 less 0, points", improvement, low=1)
    remaining = partial(mean_where, tables["activity"], "activity", contrast=FULL, frame=_FRAMES - 1)
    difference = remaining(model="additive") - remaining(model="divisive")
    quantity = "Additive less divisive activity at the last frame"
    yield Claim("aggressive", "adapts more than the additive one.", quantity, difference, low=0)
    ratio = _contrast_range(tables, "divisive") / _contrast_range(tables, "additive")
    statement = "follows contrast in its activity more than the additive one does."
    yield Claim("range", statement, "Ratio of their ranges", ratio, low=1)


def _onset_losses(tables: Tables, model: str) -> list[float]:
    """Return, for each onset of a second object, the points of accuracy that are lost over its first three frames."""
    percent = partial(mean_where, tables["two-objects"], model=model)
    return [percent(onset=t, frame=t - 1) - percent(onset=t, frame=range(t, t + 3)) for t in ONSETS]


def _contrast_range(tables: Tables, model: str) -> float:
    """Return the first frame's activity at full contrast, divided by that at the lowest contrast."""
    activity = partial(mean_where, tables["activity"], "activity", model=model, frame=0)
    faint = activity(contrast=FAINT)
    return activity(contrast=FULL) / faint if faint else math.nan
