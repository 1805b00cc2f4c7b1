"""The result of fitting mechanisms to recordings: its tables, figures and report."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Findings, write_report

_MAX_AREAS_DRAWN = 12
_MAX_CONDITIONS_DRAWN = 36


@dataclass(frozen=True)
class RecordingFits:
    """The result of `fit_recordings`, as tidy tables. It prints as its `ranking`.

    Attributes
    ----------
    scores : pandas.DataFrame
        For each `area`, `model` and `experiment`, the `r2` of the fit to all conditions, and the `cross_validated_r2`
        of the held-out predictions.
    parameters : pandas.DataFrame
        For each `area` and `model`, the `value` of each `parameter` in the fit to all conditions, and the `stage` of
        its mechanism. Mechanisms count time in samples, and the column `ms` gives the times in milliseconds.
    curves : pandas.DataFrame
        For each `area`, `model`, `experiment`, `condition` and `time_s`, the `stimulus`, the recorded `response`, the
        `fitted` curve, and the curve that is predicted when the condition is `held_out`.
    baselines : pandas.DataFrame
        For each `area` and `experiment`, the mean response before the stimulus as `baseline`, its `standard_error`,
        and the `limit` up to which a baseline is accepted. They are NaN if too few samples precede the stimulus.

    Examples
    --------
    >>> import pandas as pd
    >>> import divnorm as dn
    >>> pulse = pd.Series([0] * 10 + [1] * 10 + [0] * 20)
    >>> table = pd.DataFrame({"condition": "pulse", "time_s": pulse.index / 100, "stimulus": pulse})
    >>> table.assign(response=3 * pulse.shift(2)).to_csv("cell.csv", index=False)
    >>> fits = dn.fit_recordings("cell.csv", models=["none"], smoothing_ms=0)
    >>> fits.parameters[["parameter", "value", "ms"]].round(1)
       parameter  value    ms
    0    latency    2.0  20.0
    1  gain, all    3.0   NaN
    """

    scores: pd.DataFrame
    parameters: pd.DataFrame
    curves: pd.DataFrame
    baselines: pd.DataFrame

    @property
    def ranking(self) -> pd.DataFrame:
        """A table of each model's mean scores over areas and experiments, with the best by cross-validation first."""
        means = self.scores.groupby("model", sort=False)[["cross_validated_r2", "r2"]].mean()
        return means.sort_values(list(means), ascending=False, kind="stable")

    def plot(self, ax: plots.AxesLike | None = None) -> Figure:
        """Draw the ranking, with a bar for each model's mean score and a dot for each of its experiments.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw into. By default a new figure is made.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the axes.
        """
        column, label = self._score
        means = self.ranking[column]
        rows = pd.Series(range(len(means)), means.index)
        with plots.style():
            figure, (axes,) = plots.panels(1, 1, height=1.2 + 0.26 * len(means), ax=ax)
            axes.barh(rows, means, color="#CFE6F5")
            axes.plot(self.scores[column], rows[self.scores.model], "o", color=plots.BLUE, markersize=3)
            axes.set_yticks(rows, [f"{name}   {mean:.3f}" for name, mean in means.items()])
            axes.set(xlim=(0, 1), ylim=(len(means) - 0.4, -0.6), xlabel=label[0].upper() + label[1:])
        return figure

    def __repr__(self) -> str:
        return f"{self.ranking.round(3)}\n{self._baseline_caveat}".rstrip()

    @property
    def _score(self) -> tuple[str, str]:
        """The column by which the models are ranked, and its name in words."""
        if self.scores.cross_validated_r2.notna().any():
            return "cross_validated_r2", "cross-validated R²"
        return "r2", "R²"

    @property
    def _baseline_caveat(self) -> str:
        """A sentence that names the experiments whose baseline may exceed the limit, or nothing if there are none."""
        is_within_limit = self.baselines.baseline.abs() + 2 * self.baselines.standard_error <= self.baselines.limit
        doubtful = self.baselines[~is_within_limit]
        if doubtful.empty:
            return ""
        names = "; ".join(f"{row.experiment} in area {row.area}" for row in doubtful.itertuples())
        return (
            "The fits assume a baseline of 0, and the samples before the stimulus do not determine that it is near 0 "
            f"in these experiments: {names}."
        )


def write_fit_report(folder: Path, fits: RecordingFits, source: str, smoothing_ms: float | None, starts: int) -> None:
    """Write the report of fits to the file called `source`, with the ranking and the best model's curves by area."""
    ranking = fits.ranking
    best = ranking.index[0]
    column, label = fits._score
    curves = fits.curves[fits.curves.model == best]
    areas = list(curves.area.unique())
    by_area = fits.scores.groupby(["area", "model"])[column].mean().unstack("model").loc[areas, ranking.index]
    winners = [f"{area}, {row.fillna(-math.inf).idxmax()} ({row.max():.3f})" for area, row in by_area.iterrows()]
    summary = (
        f"The best of {len(ranking)} models is {best}, with a mean {label} of {ranking[column].iloc[0]:.3f}. "
        f"By area: {'; '.join(winners)}. {fits._baseline_caveat}"
    )
    method = {
        "Data": f"{curves.groupby(['area', 'experiment', 'condition']).ngroups} time courses, with "
        f"{curves.response.isna().sum():,} samples missing or past a condition's end. The stimulus is scaled to a peak "
        "of 1 in each area.",
        "Model": "One set of parameters and a latency for each area, and a gain for each experiment",
        "Smoothing": "Fitted" if smoothing_ms is None else f"A Gaussian with an SD of {smoothing_ms:g} ms",
        "Fit": f"Least squares from {starts} starts",
        "Validation": "Each condition is predicted by a fresh fit to the others. R² is by experiment.",
    }
    tables = {
        "ranking": ranking.reset_index(),
        "scores": fits.scores,
        "parameters": fits.parameters,
        "baselines": fits.baselines,
        "curves": curves,
    }

    caption = "Bars are means over areas and experiments, and each dot is one of those."
    if column == "r2":
        caption += " No experiment has two conditions, so nothing is cross-validated."
    with plots.style():
        figures = [CaptionedFigure("ranking", "The ranking", caption, fits.plot())]
        caption = f"The stimulus is on in the shaded spans. At most {_MAX_CONDITIONS_DRAWN} conditions are drawn."
        for number, area in enumerate(areas[:_MAX_AREAS_DRAWN], start=1):  # The user's text never names a file.
            figure = _plot_curves(curves[curves.area == area])
            figures.append(CaptionedFigure(f"area-{number}", f"{area}: {best}", caption, figure))
        title = f"Mechanisms fitted to {source}"
        write_report(folder, title, [Findings(title, summary.rstrip(), method, figures=figures, tables=tables)])


def _plot_curves(curves: pd.DataFrame) -> Figure:
    """Draw the recorded, fitted and held-out responses of one model in one area, with a panel for each condition."""
    conditions = list(curves.groupby(["experiment", "condition"], sort=False))[:_MAX_CONDITIONS_DRAWN]
    columns = min(len(conditions), 6)
    rows = math.ceil(len(conditions) / columns)
    figure, grid = plots.panels(rows, columns, height=0.9 + 1.6 * rows, sharey=True, sharex=True)
    for axes, ((_, name), curve) in zip(grid, conditions, strict=False):
        strength = curve.stimulus / curves.stimulus.max()
        axes.fill_between(curve.time_s, 0, strength, transform=axes.get_xaxis_transform(), color="0.9", linewidth=0)
        axes.plot(curve.time_s, curve.response, color="black", linewidth=1, label="Recorded")
        axes.plot(curve.time_s, curve.fitted, color=plots.BLUE, linewidth=1.2, label="Fitted")
        axes.plot(curve.time_s, curve.held_out, "--", color=plots.ORANGE, linewidth=1, label="Predicted when held out")
        axes.set_title(name[:24], size="small")
    for axes in grid[len(conditions) :]:
        axes.set_visible(False)
    figure.supxlabel("Time (s)", size="medium")
    figure.supylabel("Response", size="medium")
    plots.legend(figure, grid[0])
    return figure
