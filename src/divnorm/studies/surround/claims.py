"""What the third-order model should show. Each claim takes the worst of the seeds."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from divnorm.report.page import Claim


def claims(tables: Mapping[str, pd.DataFrame]) -> list[Claim]:
    found = list(_tuning(tables["indices"].query("model == 'third-order'")))
    if "likelihood" in tables:
        found += _likelihood(tables["likelihood"].query("split == 'test'").set_index("model"))
    if "gates" in tables:
        shared = tables["gates"].query("model == 'mgsm' and protocol == 'size'").groupby("level").share.sum()
        found.append(
            Claim(
                "mgsm-recruitment",
                "In the MGSM, a 7 px grating recruits the surround and a 5 px one does not (Coen-Cagli et al. 2012).",
                "The smaller of P(shared | 7 px) and P(independent | 5 px)",
                min(shared[7], 1 - shared[5]),
                low=0.5,
            )
        )
    return found


def _tuning(own: pd.DataFrame) -> Iterator[Claim]:
    low, high = 0.25, 0.7
    yield Claim(
        "size-tuning",
        "A large grating suppresses the response, as in V1.",
        "Suppression index at full contrast",
        own.suppression_index.iloc[np.argmax(np.abs(own.suppression_index.to_numpy() - (low + high) / 2))],
        low,
        high,
    )
    yield Claim(
        "summation-field",
        "The summation field is larger at low contrast.",
        "Field at 10% contrast less that at 100%, px",
        (own.field_low - own.field_high).min(skipna=False),
        low=0.5,
    )
    yield Claim(
        "deepest-suppression",
        "For the vertical cell and an 11 px centre, a nearly parallel surround suppresses most.",
        "Degrees from parallel",
        own.deepest_orientation.abs().max(skipna=False),
        high=30,
    )
    yield Claim(
        "orientation-tuning",
        "For that cell and centre, a parallel surround suppresses more than an orthogonal one.",
        "Parallel over orthogonal, 11 px centre at 30% contrast",
        own.parallel_over_orthogonal.max(skipna=False),
        high=0.8,
    )


def _likelihood(test: pd.DataFrame) -> Iterator[Claim]:
    gains = test.over_mgsm[["third-order"]]
    yield Claim("likelihood", "It explains new images better than the MGSM.", "Nats a patch", gains.min(), low=2)
    yield Claim(
        "gates-add",
        "Its gates explain more than constant gates do.",
        "Nats a patch",
        gains.min() - test.over_mgsm["constant-gates"],
        low=0,
    )
