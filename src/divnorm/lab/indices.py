"""The numbers by which physiologists summarize tuning curves. Each is NaN for a unit that never responds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from divnorm.lab.measurement import each


def suppression_index(responses: xr.DataArray) -> xr.DataArray:
    """(peak - response at the largest diameter) / peak"""
    return _along(responses, "diameter", lambda _, y: 1 - y[-1] / y.max())


def summation_field(responses: xr.DataArray) -> xr.DataArray:
    """The smallest diameter tested that reaches 95% of the peak."""
    return _along(responses, "diameter", lambda x, y: x[np.argmax(y >= 0.95 * y.max())])


def c50(responses: xr.DataArray) -> xr.DataArray:
    """The contrast at which the response first comes halfway from its value at the lowest contrast to its peak.

    It is interpolated in log contrast, and assumes no form for the curve. It is NaN if the response never rises.
    """

    def halfway(x: Any, y: Any) -> float:
        half = (y[0] + y.max()) / 2
        if (above := int(np.argmax(y >= half))) == 0:
            return np.nan
        (low, high), share = x[above - 1 : above + 1], (half - y[above - 1]) / (y[above] - y[above - 1])
        return low * (high / low) ** share if low > 0 else high * share

    return _along(responses, "contrast", halfway)


def _along(responses: xr.DataArray, axis: str, index: Callable[[Any, Any], float]) -> xr.DataArray:
    if axis not in responses.dims:
        raise ValueError(
            f"This index needs responses by {axis}, and these are by {', '.join(map(str, responses.dims))}."
        )
    ordered = responses.sortby(axis)
    return each(lambda x, y: index(x.astype(float), y) if y.max() > 0 else np.nan, ordered, axis)
