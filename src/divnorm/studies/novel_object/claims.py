"""The thesis's statements about novel objects, as criteria."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean

import numpy as np
import pandas as pd

from divnorm.report.page import Claim
from divnorm.studies.models import ADAPTING, labelled
from divnorm.studies.novel_object.measurements import CONTRASTS, ONSETS, profile_correlation
from divnorm.studies.object_networks import LAYERS
from divnorm.studies.object_scores import four_object_claims, value

Tables = Mapping[str, pd.DataFrame]
LOW, HIGH = CONTRASTS[0], CONTRASTS[-1]
_EARLY, _LATE = range(10), range(15, 20)


def claims(tables: Tables) -> list[Claim]:
    found = labelled("none", _baseline(tables))
    for model in ADAPTING:
        own = *_behaviour(tables, model), *_salience(tables, model), *_contrast(tables, model)
        found += labelled(model, own)
    return found + labelled("divisive", _divisive(tables))


def _baseline(tables: Tables) -> Iterator[Claim]:
    one, four = (value(tables["by-objects"], model="none", objects=n) for n in (1, 4))
    yield Claim("one-object", "does well with one object.", "Accuracy, %", one, low=67, published=72)
    yield Claim("more-objects", "fails as objects are added.", "Loss from one to four, points", one - four, low=25)
    yield Claim(
        "onset", "fails when a second object comes.", "Least loss, points", min(_onset_losses(tables, "none")), low=20
    )


def _behaviour(tables: Tables, model: str) -> Iterator[Claim]:
    yield from four_object_claims(tables["by-objects"], model)
    worst = max(_onset_losses(tables, model))
    yield Claim("onset", "holds up when a second object comes.", "Worst loss, points", worst, high=10)
    early, late = (value(tables["one-object"], model=model, frame=frames) for frames in (_EARLY, _LATE))
    yield Claim("fades", "loses a lone object after frame 10.", "Loss by frames 15 to 19, points", early - late, low=2)


def _salience(tables: Tables, model: str) -> Iterator[Claim]:
    maps = tables["fading-maps"].query("model == @model and first_frame > 0")
    share = 100 * (maps.last_frame < maps.first_frame).mean()
    yield Claim("all-maps", "every feature map fades.", "Share of the active maps, %", share, low=100)

    field = partial(value, tables["fields"], "activity", model=model, contrast=1.0)
    peak = fmean([field(onset=x, frame=x, object="second") for x in ONSETS])
    yield Claim("same-peak", "a new object's response starts as high as the first one's did.", "Ratio", peak, 0.8, 1.2)
    lead = min(
        field(onset=x, frame=t, object="second") - field(onset=x, frame=t, object="first")
        for x in ONSETS
        for t in range(x, 20)
    )
    yield Claim("stays-higher", "the new object's response stays above the old one's.", "Least lead", lead, low=0)

    for onset in ONSETS:
        named = partial(value, tables["swap"], model=model, onset=onset, frame=range(onset, 20))
        before, after = (named(swapped=x, object="second") - named(swapped=x, object="first") for x in (False, True))
        statement = f"swapping the magnitudes reverses which object wins, for an onset at frame {onset}."
        quantity = "Lesser of the new object's lead before and the old one's after, points"
        yield Claim(f"swap-{onset}", statement, quantity, min(before, -after), low=1)


def _contrast(tables: Tables, model: str) -> Iterator[Claim]:
    percent = partial(value, tables["by-contrast"], model=model)
    start = percent(contrast=HIGH, frame=0) - percent(contrast=LOW, frame=0)
    yield Claim(
        "contrast-at-first", "contrast hardly matters at first.", "High less low contrast, points", start, -10, 10
    )
    later = percent(contrast=HIGH, frame=_LATE) - percent(contrast=LOW, frame=_LATE) - start
    yield Claim("faint-fade", "a faint object is lost sooner.", "Growth of that gap, points", later, low=2)
    yield Claim("magnitude", "activity grows with contrast.", "High over low contrast", _range(tables, model), low=1.1)
    alike = np.min([profile_correlation(tables["feature-maps"], model, layer) for layer in range(len(LAYERS))])
    quantity = "Correlation of a class's maps at low and high contrast, in the worst layer"
    yield Claim("same-maps", "all contrasts use the same feature maps.", quantity, alike, low=0.7)


def _divisive(tables: Tables) -> Iterator[Claim]:
    lead = value(tables["by-frame"], model="divisive") - value(tables["by-frame"], model="additive")
    yield Claim("lead", "slightly more accurate than the additive model.", "Lead, points", lead, 0, 5)
    alone = tables["one-object"].query("model == 'divisive'").set_index("frame").percent
    yield Claim(
        "improves",
        "improves on a lone object at first.",
        "Frames 1 to 5 less 0, points",
        alone[1:6].mean() - alone[0],
        low=1,
    )
    left = {x: value(tables["activity"], "activity", model=x, contrast=HIGH, frame=19) for x in ADAPTING}
    quantity = "Additive less divisive activity at the last frame"
    yield Claim(
        "aggressive", "adapts more than the additive model.", quantity, left["additive"] - left["divisive"], low=0
    )
    ratio = _range(tables, "divisive") / _range(tables, "additive")
    yield Claim(
        "range", "its activity follows contrast more than the additive model's.", "Ratio of their ranges", ratio, low=1
    )


def _onset_losses(tables: Tables, model: str) -> list[float]:
    percent = partial(value, tables["two-objects"], model=model)
    return [percent(onset=x, frame=x - 1) - percent(onset=x, frame=range(x, x + 3)) for x in ONSETS]


def _range(tables: Tables, model: str) -> float:
    low, high = (value(tables["activity"], "activity", model=model, frame=0, contrast=x) for x in (LOW, HIGH))
    return high / low if low else np.nan
