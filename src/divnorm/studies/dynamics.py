"""One divisive unit under two steps of input (Lange 2023, Figures 1.1 and 1.2)."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.studies import Options
from divnorm.temporal import Divisive

STEPS, FIRST, SECOND = 200, range(20, 100), range(130, 170)
K, SIGMA, ALPHA = 5.0, 1.0, 0.03
SWEEPS = {"k": (3.0, K, 7.0), "sigma": (0.5, SIGMA, 2.0)}
_SYMBOLS = {"k": "K", "sigma": "σ"}


class Dynamics:
    @property
    def configuration(self) -> dict[str, Any]:
        return {}

    def run(self, folder: Path) -> list[Findings]:
        sweeps = {name: {value: time_course(**{name: value}) for value in values} for name, values in SWEEPS.items()}
        table = pd.concat(course for sweep in sweeps.values() for course in sweep.values()).drop_duplicates()
        findings = Findings(
            title="Dynamics of divisive adaptation",
            summary="A unit's response R feeds a slow signal G that lowers its gain. The response peaks at "
            "onset, settles, and is smaller when the stimulus returns. After Lange (2023), chapter 1.",
            method={
                "Unit": f"Divisive(k={K:g}, sigma={SIGMA:g}, alpha={ALPHA:g}, exponent=2)",
                "Input": f"1 on steps {FIRST[0]}–{FIRST[-1]} and {SECOND[0]}–{SECOND[-1]} of {STEPS}, otherwise 0",
            },
            plates=[_response_plate(sweeps["k"][K]), _sweep_plate(sweeps)],
            tables={"dynamics": table},
            claims=_claims(sweeps),
        )
        return [findings]


def prepare(options: Options) -> Dynamics:
    return Dynamics()


def time_course(k: float = K, sigma: float = SIGMA) -> pd.DataFrame:
    """Input, response and feedback at each step."""
    unit = Divisive(k, sigma, ALPHA, exponent=2, learn=False)
    rows, state = [], None
    for step in range(STEPS):
        drive = float(step in FIRST or step in SECOND)
        response, state = unit.stream(torch.tensor([[drive]]), state)
        rows.append((k, sigma, step, drive, float(response), float(state.feedback)))
    return pd.DataFrame(rows, columns=["k", "sigma", "step", "input", "response", "feedback"])


def _claims(sweeps: dict[str, dict[float, pd.DataFrame]]) -> list[Claim]:
    def peak(course: pd.DataFrame, stimulus: range = FIRST) -> float:
        return course.response[stimulus].max()

    def settled(course: pd.DataFrame) -> float:
        return course.response[FIRST[-1]] / peak(course)

    def half_time(course: pd.DataFrame) -> int:
        response = course.response[FIRST]
        return int((response > (response.max() + response.iloc[-1]) / 2).sum())

    standard, sigmas = sweeps["k"][K], sweeps["sigma"]
    by_k = [settled(course) for course in sweeps["k"].values()]
    return [
        Claim(
            "response-adapts",
            "The response falls while the stimulus stays on.",
            "Settled response over peak",
            settled(standard),
            high=0.9,
        ),
        Claim(
            "repetition-suppression",
            "The response to the second stimulus is suppressed.",
            "Second peak over first",
            peak(standard, SECOND) / peak(standard),
            high=0.95,
        ),
        Claim(
            "k-only-scales",
            "K does not affect the settled response relative to the peak.",
            "Range of that ratio over K = 3, 5 and 7",
            round(max(by_k) - min(by_k), 5),
            high=0.01,
        ),
        Claim(
            "small-sigma-is-larger",
            "A small σ gives a larger response.",
            "Peak at σ = 0.5 over peak at σ = 2",
            peak(sigmas[0.5]) / peak(sigmas[2.0]),
            low=1.1,
        ),
        Claim(
            "small-sigma-is-faster",
            "A small σ gives faster adaptation.",
            "Steps to fall halfway at σ = 0.5 over those at σ = 2",
            half_time(sigmas[0.5]) / half_time(sigmas[2.0]),
            high=0.9,
        ),
    ]


def _stimulus_axes(axes: Axes) -> None:
    for stimulus in FIRST, SECOND:
        axes.axvspan(stimulus[0] - 0.5, stimulus[-1] + 0.5, color="0.93", linewidth=0)
    axes.set(xlabel="Time step", ylabel="Response R, feedback G", xlim=(0, STEPS), ylim=(0, None))
    axes.legend(loc="upper right")


def _response_plate(course: pd.DataFrame) -> CaptionedFigure:
    figure, (axes,) = plots.panels(1, 1, height=3)
    axes.plot(course.step, course.response, color=plots.BLUE, label="Response R")
    axes.plot(course.step, course.feedback, "--", color=plots.ORANGE, label="Feedback G")
    _stimulus_axes(axes)
    caption = "The input is on in the shaded spans. G has not decayed when it returns, so the second peak is lower."
    return CaptionedFigure("dynamics", "Response and feedback (Figure 1.1)", caption, figure)


def _sweep_plate(sweeps: dict[str, dict[float, pd.DataFrame]]) -> CaptionedFigure:
    figure, both = plots.panels(1, 2, height=3.3)
    for axes, (name, sweep) in zip(both, sweeps.items(), strict=True):
        for (value, course), colour in zip(sweep.items(), (plots.GREEN, plots.BLUE, plots.ORANGE), strict=True):
            axes.plot(course.step, course.response, color=colour, label=f"{_SYMBOLS[name]} = {value:g}")
            axes.plot(course.step, course.feedback, "--", color=colour, linewidth=1)
        axes.set_title(f"Varying {_SYMBOLS[name]}")
        _stimulus_axes(axes)
    caption = "Solid lines are R and dashed lines G. K scales the whole response; σ also sets how fast it adapts."
    return CaptionedFigure("dynamics-parameters", "The roles of K and σ (Figure 1.2)", caption, figure)
