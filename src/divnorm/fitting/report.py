"""The report of fits to recordings."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from divnorm.data.time_courses import TimeCourses
from divnorm.fitting.areas import RecordingFits
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Findings

_MOST_AREAS, _MOST_CONDITIONS = 12, 36  # that are drawn


def findings(
    fits: RecordingFits, source: str, areas: Mapping[str, TimeCourses], smoothing_ms: float | None, starts: int
) -> Findings:
    ranking = fits.ranking
    best, is_validated = ranking.index[0], ranking.cross_validated_r2.notna().any()
    score = "cross_validated_r2" if is_validated else "r2"
    by_area = (
        fits.scores.groupby(["area", "model"], sort=False)[score]
        .mean()
        .unstack("model")
        .loc[list(areas), ranking.index]
    )
    curves = fits.curves[fits.curves.model == best]
    plates = [
        CaptionedFigure(
            "ranking",
            "The ranking",
            "Bars are means over areas and experiments, and each dot is one of those. "
            + ("" if is_validated else "No experiment has two conditions, so nothing is cross-validated."),
            _ranking(fits.scores, ranking, score),
        )
    ]
    for number, area in enumerate(list(areas)[:_MOST_AREAS], start=1):  # no file is named by the user's text
        caption = f"The stimulus is on in the shaded spans. At most {_MOST_CONDITIONS} conditions are drawn."
        plates.append(
            CaptionedFigure(f"area-{number}", f"{area}: {best}", caption, _curves(curves[curves.area == area]))
        )
    missing = sum(int(np.isnan(data.response).sum()) for data in areas.values())
    return Findings(
        title=f"Mechanisms fitted to {source}",
        summary=f"The best of {len(ranking)} models is {best}, with a mean "
        f"{'cross-validated ' * bool(is_validated)}R² of {ranking[score].iloc[0]:.3f}. By area: "
        + "; ".join(f"{area}, {row.fillna(-math.inf).idxmax()} ({row.max():.3f})" for area, row in by_area.iterrows())
        + ".",
        method={
            "Data": f"{sum(len(data.conditions) for data in areas.values())} time courses, with {missing:,} samples "
            "missing or past a condition's end. The stimulus is scaled to a peak of 1 in each area.",
            "Model": "One set of parameters and a latency for each area, and a gain for each experiment",
            "Smoothing": "Fitted" if smoothing_ms is None else f"A Gaussian with an SD of {smoothing_ms:g} ms",
            "Fit": f"Least squares from {starts} starts",
            "Validation": "Each condition is predicted by a fresh fit to the others. R² is by experiment.",
        },
        plates=plates,
        tables={
            "ranking": ranking.reset_index(),
            "scores": fits.scores,
            "parameters": fits.parameters,
            "curves": curves,
        },
    )


def _ranking(scores: pd.DataFrame, ranking: pd.DataFrame, score: str) -> Figure:
    figure, (axes,) = plots.panels(1, 1, height=1.2 + 0.26 * len(ranking))
    places = pd.Series(range(len(ranking)), ranking.index)
    axes.barh(places, ranking[score], color="#CFE6F5")
    axes.plot(scores[score], places[scores.model], "o", color=plots.BLUE, markersize=3)
    axes.set_yticks(places, [f"{name}   {value:.3f}" for name, value in ranking[score].items()])
    axes.set(xlim=(0, 1), ylim=(len(ranking) - 0.4, -0.6), xlabel="R²" if score == "r2" else "Cross-validated R²")
    return figure


def _curves(table: pd.DataFrame) -> Figure:
    conditions = list(table.groupby(["experiment", "condition"], sort=False))[:_MOST_CONDITIONS]
    columns = min(len(conditions), 6)
    rows = math.ceil(len(conditions) / columns)
    figure, grid = plots.panels(rows, columns, height=0.9 + 1.6 * rows, sharey=True, sharex=True)
    for axes, ((_, name), own) in zip(grid, conditions, strict=False):
        strength = own.stimulus / table.stimulus.max()
        axes.fill_between(own.time_s, 0, strength, transform=axes.get_xaxis_transform(), color="0.9", linewidth=0)
        axes.plot(own.time_s, own.response, color="black", linewidth=1, label="Recorded")
        axes.plot(own.time_s, own.fitted, color=plots.BLUE, linewidth=1.2, label="Fitted")
        axes.plot(own.time_s, own.held_out, "--", color=plots.ORANGE, linewidth=1, label="Predicted when held out")
        axes.set_title(name[:24], size="small")
    for axes in grid[len(conditions) :]:
        axes.set_visible(False)
    figure.supxlabel("Time (s)", size="medium")
    figure.supylabel("Response", size="medium")
    plots.legend(figure, grid[0])
    return figure
