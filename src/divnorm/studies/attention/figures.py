"""Each figure shows the first display of its kind, and then the scores over all."""

from typing import Any

import pandas as pd
from matplotlib.patches import Circle

from divnorm.maps.pictures import draw, photograph
from divnorm.maps.responses import respond
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure
from divnorm.spatial import Cue
from divnorm.stimuli.displays import PITCH, SCORED, Search
from divnorm.studies.attention import bottom_up
from divnorm.studies.attention.bottom_up import DIVIDED, ENERGY, MIXTURE, Observers
from divnorm.studies.attention.claims import LATTICE, POINT, POOLED, REFERENCE
from divnorm.studies.attention.cueing import CONDITIONS

_COLOURS = {LATTICE: plots.BLUE, MIXTURE: plots.ORANGE, ENERGY: plots.GREY, DIVIDED: plots.GREEN}
_READOUTS = {POINT: "At one position", POOLED: "Pooled (post hoc)"}
_FOUND = "Target most salient (%)"


def pop_out(observers: Observers, table: pd.DataFrame) -> CaptionedFigure:
    figure, axes = plots.panels(1, 4, height=3.1)
    [display] = bottom_up.singleton_displays(observers.seed, 1, 90)
    _search(axes[0], display)
    draw(axes[1], _maps(observers, display), "salience")
    for panel, (readout, title) in zip(axes[2:], _READOUTS.items(), strict=True):
        for model, own in table[table.readout == readout].groupby("model", sort=False):
            panel.plot(own.difference, own.percent_found, "o-", color=_COLOURS[model], label=model)
            panel.fill_between(own.difference, own.low, own.high, color=_COLOURS[model], alpha=0.2, linewidth=0)
        panel.axhline(90, color="black", linestyle=":", linewidth=0.8)
        panel.set(title=title, xlabel="Difference (°)", ylabel=_FOUND, ylim=(0, 103), xticks=bottom_up.DIFFERENCES)
    plots.legend(figure, axes[2])
    caption = (
        f"The singleton competes with the other {SCORED**2 - 1} inner items, so chance is 2%. Pooled responses are the "
        "root mean square over 3×3 filter positions. Plain division is by that over 7×7, within each orientation. "
        "Bands are 95% intervals, and the dotted line is the criterion."
    )
    return CaptionedFigure("attention-pop-out", "Pop-out", caption, figure)


def grouping(observers: Observers, areas: pd.DataFrame, curves: pd.DataFrame) -> CaptionedFigure:
    figure, axes = plots.panels(2, 3, height=6)
    scores = areas.set_index(["borders", "model"]).area
    for row, (kind, [display]) in zip(
        (axes[:3], axes[3:]), bottom_up.border_displays(observers.seed, 1).items(), strict=True
    ):
        photograph(row[0], display.image, f"A border in {kind}")
        draw(row[1], _maps(observers, display), "gate")
        for model, own in curves[curves.borders == kind].groupby("model", sort=False):
            row[2].plot(own.false_alarms, own.hits, color=_COLOURS[model], label=f"{model}: {scores[kind, model]:.2f}")
        row[2].plot([0, 1], [0, 1], color="black", linestyle=":", linewidth=0.8)
        row[2].set(title="ROC, with its area", xlabel="False alarms", ylabel="Hits", aspect="equal")
        row[2].legend(loc="lower right", fontsize="small", handlelength=1, borderaxespad=0)
    caption = (
        "Each pair of adjacent sites is scored: those that straddle the border against those over 6 px from it. The "
        "lattice's score is its gates' closure, the MGSM's the probability that no surround is shared, and filter "
        "energy's the distance between the two sites' log energies."
    )
    return CaptionedFigure("attention-grouping", "Grouping", caption, figure)


def cueing(curves: pd.DataFrame, effects: pd.DataFrame) -> CaptionedFigure:
    figure, axes = plots.panels(2, len(CONDITIONS), height=5, sharey="row")
    cells, found = (
        [(model, cue) for model in (LATTICE, REFERENCE) for cue in CONDITIONS],
        effects.set_index(["model", "cue"]),
    )
    for panel, (model, cue) in zip(axes, cells, strict=True):
        own, effect = curves[(curves.model == model) & (curves.cue == cue)], found.loc[model, cue]
        panel.semilogx(own.contrast, own.neutral, color=plots.GREY, label="No cue")
        panel.semilogx(own.contrast, own.cued, color=plots.BLUE, label="Cued")
        kind = "contrast gain" if effect.gain_index > 0 else "response gain"
        words = f"{effect.percent_gain:+.0f}%, {kind}" if abs(effect.percent_gain) >= 5 else "under 5% change"
        panel.set(title=f"{cue}\n{words}" if model == LATTICE else words, xlabel="Contrast")
        panel.xaxis.set_major_formatter("{x:g}")
    axes[0].set_ylabel(LATTICE)
    axes[len(CONDITIONS)].set_ylabel(REFERENCE)
    plots.legend(figure, axes[0])
    caption = (
        "Responses to a vertical Gabor patch. Left two: a cue to its place, of SD 30 px on a patch of SD 3, and of "
        "SD 3 on one of SD 5. Right two: a cue to an orientation, everywhere. Contrast gain shifts a curve left, and "
        "response gain scales it. Each panel names the one that fits better, and the change in the mean response."
    )
    return CaptionedFigure("attention-cueing", "Cueing", caption, figure)


def guided_search(observers: Observers, table: pd.DataFrame) -> CaptionedFigure:
    figure, axes = plots.panels(1, 4, height=3.1)
    [display] = bottom_up.mixed_displays(observers.seed, 4)[0]
    maps = _maps(observers, display, relevance=Cue(orientation=0))
    _search(axes[0], display)
    draw(axes[1], maps, "attention", layer=0)
    draw(axes[2], maps, "salience")
    for model, own in table[table.readout == POINT].groupby("model", sort=False):
        errors = (own.percent_found - own.low).clip(0), (own.high - own.percent_found).clip(0)
        axes[3].errorbar(own.relevance, own.percent_found, errors, fmt="o-", color=_COLOURS[model], label=model)
    axes[3].set(title="All displays", xlabel="Relevance", ylabel=_FOUND, ylim=(0, 103), xlim=(-0.4, 1.4))
    plots.legend(figure, axes[3])
    caption = (
        "The distractors have three orientations, so the target is no singleton. The lattice observes which "
        "orientation is relevant, and infers where to attend. For filter energy, that orientation is simply doubled. "
        "Bars are 95% intervals."
    )
    return CaptionedFigure("attention-guided", "Attention inferred from relevance", caption, figure)


def _maps(observers: Observers, display: Any, **options: Any) -> Any:
    return respond(display.image, observers.lattice, progress=None, seed=observers.seed, **options)


def _search(panel: Any, display: Search) -> None:
    photograph(panel, display.image, "Display")
    x, y = display.places[display.target].tolist()
    panel.add_patch(Circle((x, y), 0.75 * PITCH, fill=False, color="yellow"))
