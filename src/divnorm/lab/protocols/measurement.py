"""The result of a temporal protocol: responses, indices with intervals, and a plot."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from divnorm.report import plots

Summary = Callable[[xr.DataArray], xr.DataArray]
"""Takes responses that are averaged over trials. It must leave alone any axis that it does not know."""


@dataclass(frozen=True)
class Measurement:
    """Intervals are 95%, from the jackknife over trials and Student's t. With one trial they are NaN."""

    title: str
    responses: xr.DataArray
    """By layer, trial and the protocol's conditions."""
    summary: Summary
    """Gives the `curve`, named for what it shows, with one axis besides the layers."""
    definitions: Mapping[str, Summary]
    """Those of the indices."""
    neutral: float | None = None
    """The value of the curve without adaptation."""
    times: Collection[str] = ()
    """The indices that cannot be negative. Their intervals are found for the logarithm."""

    @cached_property
    def curve(self) -> xr.Dataset:
        """The protocol's usual graph: `value`, `low` and `high` by layer and condition."""
        return self._estimate(self.summary)

    @cached_property
    def indices(self) -> pd.DataFrame:
        """`value`, `low` and `high`, by index and layer."""
        tables = {
            name: self._estimate(index, name in self.times).to_dataframe()[["value", "low", "high"]]
            for name, index in self.definitions.items()
        }
        return pd.concat(tables, names=["index"])

    def plot(self) -> Figure:
        """The curve of each layer, and each index by layer."""
        layers = [str(layer) for layer in self.responses.layer.values]
        colours, (axis,) = plots.depth_colours(len(layers)), set(self.curve.dims) - {"layer"}
        with plots.style():
            widths = [1.7, *[1] * len(self.definitions)]
            figure, (left, *others) = plots.panels(1, len(widths), height=3.5, width_ratios=widths)
            for layer, label, colour in zip(layers, _short(layers), colours, strict=True):
                own = self.curve.sel(layer=layer)
                marker = "o" if own.sizes[axis] < 20 else ""
                left.plot(own[axis], own.value, marker=marker, color=colour, label=label)
                left.fill_between(own[axis].values, own.low, own.high, color=colour, alpha=0.15, linewidth=0)
            if self.neutral is not None:
                left.axhline(self.neutral, color="black", linestyle=":", linewidth=0.8)
            left.set(title=self.title, xlabel=_label(self.curve[axis]), ylabel=_label(self.curve.value))
            for axes, name in zip(others, self.definitions, strict=True):
                for place, (value, low, high) in enumerate(self.indices.loc[name].to_numpy(), start=1):
                    if np.isfinite(value):
                        axes.errorbar(place, value, [[value - low], [high - value]], fmt="o", color=colours[place - 1])
                    else:
                        word, across = "undefined" if np.isnan(value) else "infinite", axes.get_xaxis_transform()
                        axes.text(place, 0.03, word, transform=across, rotation=90, ha="center", color=plots.GREY)
                axes.set(
                    title=name.replace("_", " ").capitalize().replace("Ssa", "SSA"),
                    xlabel="Layer, in order",
                    ylabel=self.curve[axis].attrs.get("units", "") if name in self.times else "",
                    xlim=(0.5, len(layers) + 0.5),
                )
                axes.locator_params("x", integer=True, min_n_ticks=1)
            plots.legend(figure, left)
        return figure

    def __repr__(self) -> str:
        text = f"{self.title}\n{self.indices.round(3)}"
        if "unsteady" in self.responses.coords and self.responses.unsteady.any():
            layers = ", ".join(self.responses.layer.values[self.responses.unsteady.values])
            text += f"\nThese layers oscillate, drift or are noisy in the blank, so `settling` may matter: {layers}."
        return text

    def _estimate(self, summary: Summary, is_time: bool = False) -> xr.Dataset:
        from scipy.stats import t

        trials = self.responses.sizes["trial"]
        mean = self.responses.mean("trial", skipna=False, keep_attrs=True)
        with np.errstate(all="ignore"):  # a silent layer has no ratios
            value = summary(mean)
            margin = xr.full_like(value, np.nan, float)
            if trials > 1:
                without = summary((trials * mean - self.responses) / (trials - 1))
                if is_time:  # a time of 0 has an interval only if every trial agrees
                    without = xr.where(without == value, 0, np.log(without / value)).where(np.isfinite(value))
                margin = t.ppf(0.975, trials - 1) * np.sqrt(trials - 1) * without.std("trial", skipna=False)
            low = value * np.exp(-margin) if is_time else value - margin
            high = value * np.exp(margin) if is_time else value + margin
        return xr.Dataset({"value": value.assign_attrs(long_name=value.name), "low": low, "high": high})


def each(function: Callable[..., float], curve: xr.DataArray, axis: str) -> xr.DataArray:
    """`function(levels, values)` for every curve along an axis."""
    levels = curve[axis].values
    return xr.apply_ufunc(lambda y: function(levels, y), curve, input_core_dims=[[axis]], vectorize=True)


def contrast_index(larger: xr.DataArray, smaller: xr.DataArray) -> xr.DataArray:
    """Return the difference over the sum, which stays from -1 to 1 if one response is below the blank's."""
    return ((larger - smaller) / (abs(larger) + abs(smaller))).where((larger > 0) | (smaller > 0))


def ratio(response: xr.DataArray, reference: xr.DataArray) -> xr.DataArray:
    """Return one response over another, or NaN where that one is not above the blank's."""
    return response / reference.where(reference > 0)


def _short(layers: list[str]) -> list[str]:
    """Each name with its place in the order, less the parts that all begin and end with."""
    parts = [name.split(".") for name in layers]
    for end in 0, -1:
        while min(map(len, parts)) > 1 and len(parts) > 1 and len({own[end] for own in parts}) == 1:
            parts = [own[1:] if end == 0 else own[:-1] for own in parts]
    return [f"{place}: layer {'.'.join(own)}" for place, own in enumerate(parts, start=1)]


def _label(array: xr.DataArray) -> str:
    name = str(array.attrs.get("long_name", array.name))
    return name[0].upper() + name[1:] + (f" ({array.attrs['units']})" if "units" in array.attrs else "")
