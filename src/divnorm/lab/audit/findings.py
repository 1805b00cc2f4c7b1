"""What the audit's numbers mean, in words."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from divnorm.lab.audit.choice import Behaviour, Contest
from divnorm.lab.audit.dynamics import GAPS, Subtraction
from divnorm.lab.protocols import courses
from divnorm.report import plots

Course = NDArray[np.float64]
Verdict = Literal["adapts", "subtracts", "facilitates", "inherits", "static", "silent", "diverges"]

NOTABLE = 0.05
"""The smallest change of a response that counts."""
CANCELLING = 0.8
"""The subtraction weight from which an adapter is cancelled, if its divisiveness is at most `MOST_DIVISIVE`."""
MOST_DIVISIVE = 0.25
_PREFERENCE = 0.1


def changes(course: Course) -> bool:
    return bool(np.ptp(course) > NOTABLE * np.abs(course).max())


def cancels(found: Subtraction) -> bool:
    return found.weight >= CANCELLING and not found.divisiveness > MOST_DIVISIVE


@dataclass(frozen=True)
class Finding:
    """What one layer does. Responses are means over its units less the blank's, as in the temporal protocols."""

    layer: str
    course: Course
    """At each frame of a held image."""
    recovery: Course
    """Adapted over rested responses, at each of the `GAPS`."""
    exactness: float
    """The share of the suppression particular to an image that a shift of one pixel undoes."""
    contest: Contest | None
    swapped: Contest | None
    """The contest with the two images' magnitudes swapped in this layer. None if its units cannot tell them apart."""
    own_course: Course
    """As `course`, with the layer's input held steady."""
    grows_for_ever: bool
    subtraction: Subtraction
    subtraction_gap: int
    """The blank frames between adapter and test, for that weight."""
    unsteady: bool = False
    """Whether it still oscillated or drifted in the blank when the probes began."""

    @property
    def depth(self) -> float:
        return courses.suppression_depth(self.course)

    @property
    def own_depth(self) -> float:
        return courses.suppression_depth(self.own_course)

    @property
    def recovery_time(self) -> float:
        return courses.recovery_time(GAPS, self.recovery)

    @property
    def subtraction_weight(self) -> float:
        return self.subtraction.weight

    @property
    def oscillates(self) -> bool:
        return bool(np.isfinite(self.course).all() and courses.rebounds(self.course))

    @property
    def magnitude_decides(self) -> bool | None:
        """Whether the swap reverses the network's preference, or at least halves it. None without either of them."""
        if self.contest is None or self.swapped is None or abs(self.contest.new - self.contest.old) < _PREFERENCE:
            return None
        return (self.swapped.new - self.swapped.old) / (self.contest.new - self.contest.old) <= 0.5

    @property
    def verdict(self) -> Verdict:
        if self.grows_for_ever or not np.isfinite(self.course).all():
            return "diverges"
        if not self.course.any():
            return "silent"
        if not changes(self.own_course):
            return "inherits" if changes(self.course) else "static"
        if cancels(self.subtraction):
            return "subtracts"
        return "adapts" if self.own_depth > 0 else "facilitates"

    def __str__(self) -> str:
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        yield (
            f"Layer {self.layer} "
            + {
                "adapts": "adapts.",
                "subtracts": "subtracts an earlier frame from the present one, which only looks like adaptation.",
                "facilitates": "facilitates.",
                "inherits": "only inherits its dynamics from earlier layers.",
                "static": "does not change over time.",
                "silent": "does not respond to the task's images.",
                "diverges": "diverges: its response to a held image grows without bound.",
            }[self.verdict]
        )
        if self.verdict in ("static", "silent", "diverges"):
            return
        if self.unsteady:
            yield "It is not steady in the blank, so these numbers depend on how long that lasts."
        own = "stays level" if self.verdict == "inherits" else _change(self.own_depth)
        yield f"Its response to a held image {_change(self.depth)}."
        if not np.allclose(self.own_course, self.course, rtol=1e-3):
            yield f"With its own input held steady, it {own}."
        if self.oscillates:
            peaks = courses.rebounds(self.course)
            yield f"It oscillates, rebounding first at frame {peaks[0]} and last at frame {peaks[-1]}."
        if self.recovery_time == math.inf:
            yield f"It has not recovered after {GAPS[-1]} blank frames."
        elif not math.isnan(self.recovery_time):
            yield f"Its recovery time is {self.recovery_time:.1f} frames."
        weight, divisiveness = self.subtraction
        if not math.isnan(weight):
            ago = f"{self.subtraction_gap + 1} frames" if self.subtraction_gap else "1 frame"
            way = ", by lowering the gain" if divisiveness > MOST_DIVISIVE and self.verdict != "inherits" else ""
            yield f"An image of {ago} ago is taken away with weight {weight:z.2f}{way}."
        yield f"A one-pixel shift undoes {self.exactness:z.0%} of the effect that is particular to an image."
        if self.contest and self.swapped and self.magnitude_decides is not None:
            reverses = (self.contest.new > self.contest.old) != (self.swapped.new > self.swapped.old)
            role = "causes" if reverses else "is a large part of" if self.magnitude_decides else "does not decide"
            yield (
                f"Magnitude here {role} the choice: a new image "
                f"wins {self.contest.new:.0%} to {self.contest.old:.0%} against an old one, and "
                f"{self.swapped.new:.0%} to {self.swapped.old:.0%} with their magnitudes swapped."
            )


def _change(depth: float) -> str:
    return f"{'falls' if depth >= 0 else 'rises'} by {abs(depth):.0%}"


@dataclass(frozen=True)
class Audit(Mapping[str, Finding]):
    """The finding for each layer, by its name. `print` it for the whole story."""

    findings: dict[str, Finding]
    behaviour: Behaviour | None
    """None for a network whose output is not a class's logits."""

    def __getitem__(self, layer: str) -> Finding:
        return self.findings[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    @property
    def verdict(self) -> Verdict:
        """The most telling of the layers' verdicts."""
        found = {finding.verdict for finding in self.values()}
        order: list[Verdict] = ["diverges", "subtracts", "adapts", "facilitates", "inherits", "static", "silent"]
        return next(verdict for verdict in order if verdict in found)

    @property
    def summary(self) -> str:
        words = {"inherits": "adapts outside these layers", "static": "does not adapt", "silent": "is silent"}
        text = f"This network {words.get(self.verdict, self.verdict)}."
        if (scores := self.behaviour) is None:
            return text
        controls = {"after blank frames": scores.rested, "of the network without adaptation": scores.baseline}
        comparisons = [
            f"{'below' if scores.fresh.high < other.low else 'against'} the {other.accuracy:.0%} {name}"
            for name, other in controls.items()
            if other
        ]
        return (
            f"{text} It answers {scores.task.accuracy:.0%} of the task correctly, and {scores.jittered.accuracy:.0%} "
            "when the frames jitter by a pixel. With the earlier frames drawn anew it gets "
            f"{scores.fresh.accuracy:.0%}, {' and '.join(comparisons)}."
        )

    @property
    def table(self) -> pd.DataFrame:
        """The numbers, with a row for each layer."""
        names = "layer verdict depth own_depth recovery_time subtraction_weight subtraction_gap exactness oscillates"
        return pd.DataFrame(
            {
                **{name: getattr(finding, name) for name in (*names.split(), "unsteady", "magnitude_decides")},
                "divisiveness": finding.subtraction.divisiveness,
                "new_wins": finding.contest.new if finding.contest else math.nan,
                "new_wins_swapped": finding.swapped.new if finding.swapped else math.nan,
            }
            for finding in self.values()
        )

    def plot(self) -> Figure:
        with plots.style():
            figure, (held, own, recovery) = plots.panels(1, 3, height=3.4)
            for finding, colour in zip(self.values(), plots.depth_colours(len(self)), strict=True):
                for axes, course in (held, finding.course), (own, finding.own_course):
                    first = course[course > 0][:1]
                    axes.plot(course / first if len(first) else course, color=colour, label=f"Layer {finding.layer}")
                recovery.plot(GAPS, finding.recovery, "o-", color=colour)
            held.set(title="A held image", xlabel="Frame", ylabel="Response over the first")
            own.set(title="With its input held steady", xlabel="Frame")
            own.sharey(held)
            held.autoscale()
            held.set_ylim(bottom=min(held.get_ylim()[0], 0))
            recovery.set(title="Recovery", xlabel="Blank frames", ylabel="Adapted over rested response")
            recovery.set_ylim(bottom=min(recovery.get_ylim()[0], 0))
            plots.legend(figure, held)
        return figure

    def __str__(self) -> str:
        return "\n\n".join(textwrap.fill(text, 100) for text in (self.summary, *map(str, self.values())))

    __repr__ = __str__
