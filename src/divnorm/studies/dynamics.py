"""The study of one divisive unit under two steps of input (Lange 2023, Figures 1.1 and 1.2)."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.studies.running import Study
from divnorm.temporal import Divisive

STEPS = 200
FIRST_STIMULUS = range(20, 100)
SECOND_STIMULUS = range(130, 170)
K = 5.0
SIGMA = 1.0
ALPHA = 0.03

_Courses = Mapping[float, pd.DataFrame]
"""Such a mapping holds a time course for each value of one parameter."""


class Dynamics(Study):
    """The study that shows how a divisive unit adapts, and what its parameters K and σ do."""

    @property
    def configuration(self) -> dict[str, Any]:
        return {}  # Nothing here is random.

    def run(self, folder: Path) -> list[Findings]:
        """Simulate a divisive unit for three values each of K and σ, and return the report's section."""
        by_k = {k: time_course(k=k) for k in (3.0, K, 7.0)}
        by_sigma = {sigma: time_course(sigma=sigma) for sigma in (0.5, SIGMA, 2.0)}
        spans = " and ".join(f"{span[0]}–{span[-1]}" for span in (FIRST_STIMULUS, SECOND_STIMULUS))
        findings = Findings(
            title="Dynamics of divisive adaptation",
            summary="A unit's response R feeds a slow signal G that lowers its gain. The response peaks at onset, "
            "settles, and is smaller when the stimulus returns. The study follows Lange (2023), chapter 1.",
            method={
                "Unit": f"The unit is Divisive(k={K:g}, sigma={SIGMA:g}, alpha={ALPHA:g}, exponent=2).",
                "Equations": "For the input L, the response is R(t) = L(t)² max(K − G(t−1), 0) / σ², and the feedback "
                "is G(t) = (1−α) G(t−1) + α R(t−1).",
                "Input": f"The input is 1 on steps {spans} of {STEPS}, and 0 on the others.",
            },
            figures=[_response_figure(by_k[K]), _parameters_figure({"K": by_k, "σ": by_sigma})],
            tables={"dynamics": pd.concat([*by_k.values(), *by_sigma.values()]).drop_duplicates()},
            claims=list(_claims(by_k, by_sigma)),
        )
        return [findings]


def time_course(k: float = K, sigma: float = SIGMA) -> pd.DataFrame:
    """Return the input, the response and the feedback of a divisive unit at each time step."""
    unit = Divisive(k, sigma, ALPHA, exponent=2, learn=False)
    rows = []
    state = None
    for step in range(STEPS):
        drive = 1.0 if step in FIRST_STIMULUS or step in SECOND_STIMULUS else 0.0
        response, state = unit.stream(torch.tensor([[drive]]), state)
        rows.append((k, sigma, step, drive, float(response), float(state.feedback)))
    return pd.DataFrame(rows, columns=["k", "sigma", "step", "input", "response", "feedback"])


def _peak(course: pd.DataFrame, stimulus: range = FIRST_STIMULUS) -> float:
    """Return the largest response in a unit's time course during the time steps `stimulus`."""
    return course.response[stimulus].max()


def _settled_fraction(course: pd.DataFrame) -> float:
    """Return the response at the end of the first stimulus, as a fraction of its peak."""
    return course.response[FIRST_STIMULUS[-1]] / _peak(course)


def _half_time(course: pd.DataFrame) -> int:
    """Return how many time steps the response to the first stimulus takes to fall halfway from its peak to its end."""
    response = course.response[FIRST_STIMULUS]
    return int((response > (response.max() + response.iloc[-1]) / 2).sum())


def _claims(by_k: _Courses, by_sigma: _Courses) -> Iterator[Claim]:
    """Yield Lange's (2023) claims that a divisive unit adapts, and about what its parameters K and σ do."""
    statement = "The response falls while the stimulus stays on."
    yield Claim("response-adapts", statement, "Settled response over peak", _settled_fraction(by_k[K]), high=0.9)

    statement = "The response to the second stimulus is suppressed."
    ratio = _peak(by_k[K], SECOND_STIMULUS) / _peak(by_k[K])
    yield Claim("repetition-suppression", statement, "Second peak over first", ratio, high=0.95)

    statement = "K does not affect the settled response relative to the peak."
    fractions = [_settled_fraction(course) for course in by_k.values()]
    spread = round(max(fractions) - min(fractions), 5)
    quantity = "Range of settled response over peak, across K = 3, 5 and 7"
    yield Claim("k-only-scales", statement, quantity, spread, high=0.01)

    quantity = "Peak at σ = 0.5 over peak at σ = 2"
    ratio = _peak(by_sigma[0.5]) / _peak(by_sigma[2.0])
    yield Claim("small-sigma-is-larger", "A small σ gives a larger response.", quantity, ratio, low=1.1)

    quantity = "Steps to fall halfway at σ = 0.5 over those at σ = 2"
    ratio = _half_time(by_sigma[0.5]) / _half_time(by_sigma[2.0])
    yield Claim("small-sigma-is-faster", "A small σ gives faster adaptation.", quantity, ratio, high=0.9)


def _format_axes(axes: Axes) -> None:
    """Label the axes of a time course, and shade the steps on which the input is on."""
    for stimulus in FIRST_STIMULUS, SECOND_STIMULUS:
        axes.axvspan(stimulus[0] - 0.5, stimulus[-1] + 0.5, color="0.93", linewidth=0)
    axes.set(xlabel="Time step", ylabel="Response R, feedback G", xlim=(0, STEPS), ylim=(0, None))
    axes.legend(loc="upper right")


def _response_figure(course: pd.DataFrame) -> CaptionedFigure:
    """Draw a divisive unit's response and feedback over time, as a stimulus is shown twice."""
    figure, (axes,) = plots.panels(1, 1, height=3)
    axes.plot(course.step, course.response, color=plots.BLUE, label="Response R")
    axes.plot(course.step, course.feedback, "--", color=plots.ORANGE, label="Feedback G")
    _format_axes(axes)
    caption = "The input is on in the shaded spans. Some of G is left at the second onset, so that peak is lower."
    return CaptionedFigure("dynamics", "Response and feedback (Figure 1.1)", caption, figure)


def _parameters_figure(by_parameter: Mapping[str, _Courses]) -> CaptionedFigure:
    """Draw a divisive unit's response and feedback over time for three values of K, and beside that for three of σ."""
    figure, grid = plots.panels(1, 2, height=3.3)
    for axes, (symbol, courses) in zip(grid, by_parameter.items(), strict=True):
        for (value, course), colour in zip(courses.items(), (plots.GREEN, plots.BLUE, plots.ORANGE), strict=True):
            axes.plot(course.step, course.response, color=colour, label=f"{symbol} = {value:g}")
            axes.plot(course.step, course.feedback, "--", color=colour, linewidth=1)
        axes.set_title(f"Varying {symbol}")
        _format_axes(axes)
    caption = (
        "Solid lines are R, and dashed lines are G. K is the level of G at which the gain is zero, and it scales the "
        "whole response. σ divides the input, and also sets how fast the response adapts."
    )
    return CaptionedFigure("dynamics-parameters", "The roles of K and σ (Figure 1.2)", caption, figure)
