"""The numbers that summarize a time course."""

import math

import numpy as np
from numpy.typing import ArrayLike

_NO_EFFECT = 1e-4  # of the response: what rounding can do


def suppression_depth(course: ArrayLike) -> float:
    """The share of a held stimulus's early peak that is gone in the last third. Negative if the response grows."""
    values = np.asarray(course, float)
    third = max(len(values) // 3, 1)
    peak, late = values[:third].max(), values[-third:].mean()
    if not peak > 0:
        return math.nan
    return float(1 - late / (values[values > 0][0] if late >= peak else peak))


def recovery_time(gaps: ArrayLike, ratios: ArrayLike) -> float:
    """The gap beyond which an adapter's effect stays under 1/e of its largest, interpolated as an exponential.

    `ratios` are adapted over rested responses. It is infinite if no gap is long enough, and NaN without an effect.
    """
    gap, effect = np.asarray(gaps, float), np.abs(1 - np.asarray(ratios, float))
    if not (np.isfinite(effect).all() and effect.max() > _NO_EFFECT):
        return math.nan
    level = effect.max() / math.e
    if (last := int(np.flatnonzero(effect > level)[-1])) == len(gap) - 1:
        return math.inf
    share = math.log(effect[last] / level) / math.log(effect[last] / max(effect[last + 1], 1e-3 * level))
    return float(gap[last] + share * (gap[last + 1] - gap[last]))


def rebounds(course: ArrayLike, smallest: float = 0.02) -> list[int]:
    """The frames at which a response peaks again, after a dip, by more than a share of its highest value."""
    from scipy.signal import find_peaks

    values = np.asarray(course, float)
    padded = np.concatenate([[-math.inf], values])  # so that the first frame can be a peak
    return [int(frame) - 1 for frame in find_peaks(padded, prominence=smallest * values.max())[0][1:]]
