"""The numbers by which physiologists summarize tuning curves. Each is NaN where the curve does not determine it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from divnorm.lab.protocols.measurement import each

_FLAT = 1e-5  # of the largest response: what rounding can do
_SUMMED = 0.95  # of the peak
_STILL_GROWING = 0.25  # the slope of response against diameter, both in logarithms
_SATURATING = 0.75  # of the steepest slope against log contrast


def suppression_index(responses: xr.DataArray) -> xr.DataArray:
    """(peak - response at the largest diameter) / peak. It is NaN if no response is above 0."""
    return _along(responses, "diameter", lambda _, y: 1 - y[-1] / y.max() if _responds(y) else np.nan)


def summation_field(responses: xr.DataArray) -> xr.DataArray:
    """The smallest diameter tested that reaches 95% of the peak.

    It is NaN if that is the first diameter, or if the response is still growing to a peak at the last.
    """

    def field(x: Any, y: Any) -> float:
        reached = int(np.argmax(y >= _SUMMED * y.max()))
        is_growing = y[-1] == y.max() and y[-2] < y[-1] * (x[-2] / x[-1]) ** _STILL_GROWING
        return x[reached] if _responds(y) and 0 < reached < len(x) - 1 and not is_growing else np.nan

    return _along(responses, "diameter", field)


def c50(responses: xr.DataArray) -> xr.DataArray:
    """The contrast at which the response comes halfway from its value without contrast to its peak.

    It is interpolated in log contrast, and assumes no form for the curve. It is NaN if the response does not rise,
    passes halfway more than once on the way to its peak, or does so below the lowest contrast above 0. It is also
    NaN if the curve does not level off at the highest contrast, or at the lowest where it lacks a contrast of 0.
    """
    starts_at_zero = "blank" in responses.attrs and "mask" not in responses.coords  # a protocol subtracted the blank

    def halfway(x: Any, y: Any) -> float:
        has_baseline = x[0] == 0 or starts_at_zero
        baseline = 0 if x[0] > 0 and starts_at_zero else y[0]
        x, y = np.log(x[x > 0]), y[x > 0]
        half = (baseline + y.max()) / 2
        is_above = y[: y.argmax() + 1] >= half
        if y.max() - baseline <= _FLAT * np.abs(y).max() or is_above[0] or np.diff(is_above).sum() != 1:
            return np.nan
        slopes = np.diff(y) / np.diff(x)
        is_steep = slopes > _SATURATING * slopes.max()
        if is_steep[-1] or (is_steep[0] and not has_baseline):
            return np.nan
        step = slice(is_above.argmax() - 1, is_above.argmax() + 1)
        return float(np.exp(np.interp(half, y[step], x[step])))

    return _along(responses, "contrast", halfway)


def _responds(responses: Any) -> bool:
    return bool(responses.max() > _FLAT * np.abs(responses).max())


def _along(responses: xr.DataArray, axis: str, index: Callable[[Any, Any], float]) -> xr.DataArray:
    if axis not in responses.dims:
        raise ValueError(
            f"This index needs responses by {axis}, and these are by {', '.join(map(str, responses.dims))}."
        )
    levels = responses[axis].values
    if axis not in responses.coords or len(set(levels)) < len(levels) or not (levels >= 0).all():
        raise ValueError(f"This index needs each response labelled with its {axis}, from 0 up and without repeats.")

    def where_defined(x: Any, y: Any) -> float:
        return float(index(x.astype(float), y.astype(float))) if len(x) > 1 and np.isfinite(y).all() else np.nan

    return each(where_defined, responses.sortby(axis), axis)
