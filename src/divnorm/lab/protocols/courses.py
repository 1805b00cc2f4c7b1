"""The numbers that summarize a time course."""

import math

import numpy as np
from numpy.typing import ArrayLike

ROUNDING = 2e-6
"""The fraction of a value by which single precision can change it on the way through a model."""
_NO_EFFECT = 1e-4  # of the response
_EXPONENTIAL = 0.02  # how far a decay's logarithm may leave a straight line, as a fraction of its fall


def suppression_depth(course: ArrayLike) -> float:
    """The share of a held stimulus's early peak that is gone in the last third. Negative if the response grows."""
    values = np.asarray(course, float)
    third = max(len(values) // 3, 1)
    peak, late = values[:third].max(), values[-third:].mean()
    if not peak > 0:
        return math.nan
    return float(1 - late / (values[values > 0][0] if late >= peak else peak))


def recovery_time(gaps: ArrayLike, ratios: ArrayLike) -> float:
    """Return the time in which an adapter's effect falls from its largest to 1/e of that, and stays below.

    `ratios` are adapted over rested responses. For an exponential recovery this is its time constant, at any gaps.
    Any other is interpolated between the gaps, and gives infinity if none is long enough. It is NaN without an
    effect, and where the effect vanishes between two gaps, so that its course is unknown.
    """
    gap, effect = np.asarray(gaps, float), np.abs(1 - np.asarray(ratios, float))
    if len(gap) < 2 or not (np.isfinite(effect).all() and effect.max() > _NO_EFFECT):
        return math.nan
    first = int(np.flatnonzero(effect >= effect.max() - ROUNDING)[-1])
    time, effect = gap[first:] - gap[first], effect[first:]
    fall = np.log(effect[0] / np.maximum(effect, ROUNDING))
    last = int(np.flatnonzero(fall < 1)[-1])
    is_last = last == len(time) - 1
    if not is_last and effect[last + 1] > 5 * ROUNDING:
        return float(np.interp(1, fall[last : last + 2], time[last : last + 2]))

    # No gap measures the effect below 1/e, so only an exponential through the earlier ones can tell.
    if effect[0] - effect[last] > _NO_EFFECT:
        constant = time[last] / fall[last]
        is_exponential = np.abs(fall - time / constant)[: last + 1].max() <= _EXPONENTIAL * fall[last]
        if is_exponential and (is_last or effect[0] * math.exp(-time[last + 1] / constant) <= _NO_EFFECT):
            return float(constant)
    return math.inf if is_last else math.nan


def rebounds(course: ArrayLike, smallest: float = 0.02) -> list[int]:
    """The frames at which a response peaks again, after a dip, by more than a share of its highest value."""
    from scipy.signal import find_peaks

    values = np.asarray(course, float)
    padded = np.concatenate([[-math.inf], values])  # so that the first frame can be a peak
    return [int(frame) - 1 for frame in find_peaks(padded, prominence=smallest * values.max())[0][1:]]
