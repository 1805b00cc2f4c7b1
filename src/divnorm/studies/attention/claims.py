"""The criteria. But for the two on the pooled readout, they were set before any model saw these displays."""

import pandas as pd

from divnorm.report.page import Claim

LATTICE, REFERENCE = "Lattice", "Reynolds & Heeger"
POINT, POOLED = "point", "pooled"
"""A response is read at one filter position, or as the root mean square over 3x3."""
WIDE, NARROW, FEATURE, OTHER_FEATURE = "Wide field", "Narrow field", "Its orientation", "The orthogonal one"


def claims(tables: dict[str, pd.DataFrame]) -> list[Claim]:
    search = tables["pop-out"].set_index(["model", "readout", "difference"]).percent_found.sort_index()[LATTICE]
    found = search[POINT]
    area = tables["grouping"].query("model == @LATTICE").set_index("borders").area
    effects = tables["cue-effects"].set_index(["model", "cue"])
    gain, index = effects.percent_gain[LATTICE], effects.gain_index
    guided = tables["guided-search"].set_index(["model", "relevance", "readout"]).percent_found[LATTICE]["observed"]
    hits, kind = "Displays in which it is the most salient of 49 items, %", "Gain index (1 contrast, −1 response)"
    roc, rise = "Area under the ROC curve", "Rise in the mean response, %"
    return [
        Claim("pop-out", "An orthogonal singleton pops out.", hits, found[90], low=90),
        Claim("pop-out-fades", "It does so less at 15°.", "Fall from 90°, points", found[90] - found[15], low=30),
        Claim("pop-out-steady", "It fades steadily.", "Least step up in angle, points", found.diff().min(), low=-5),
        Claim("grouping", "Closed gates mark the borders between textures.", roc, area["all"], low=0.85),
        Claim("grouping-equal", "They do so at equal contrast.", roc, area["orientation"], low=0.85),
        Claim("spatial-cue", "A cue to its place raises the response.", rise, min(gain[WIDE], gain[NARROW]), low=5),
        Claim("feature-cue", "A cue to its orientation raises the response.", rise, gain[FEATURE], low=5),
        Claim(
            "feature-specific",
            "A cue to the orthogonal one does less.",
            "Difference in the rise, points",
            gain[FEATURE] - gain[OTHER_FEATURE],
            low=5,
        ),
        Claim(
            "reference-wide", "Reynolds & Heeger: a wide field gives contrast gain.", kind, index[REFERENCE, WIDE], 0
        ),
        Claim(
            "reference-narrow",
            "Reynolds & Heeger: a narrow field gives response gain.",
            kind,
            index[REFERENCE, NARROW],
            high=0,
        ),
        Claim("contrast-gain", "The lattice: a wide field gives contrast gain.", kind, index[LATTICE, WIDE], low=0),
        Claim(
            "response-gain", "The lattice: a narrow field gives response gain.", kind, index[LATTICE, NARROW], high=0
        ),
        Claim(
            "guided", "Attention inferred from relevance finds a target among mixed items.", hits, guided[POINT], low=90
        ),
        Claim("pop-out-pooled", "Post hoc: pop-out, with pooled responses.", hits, search[POOLED, 90], low=90),
        Claim("guided-pooled", "Post hoc: guided search, with pooled responses.", hits, guided[POOLED], low=90),
    ]
