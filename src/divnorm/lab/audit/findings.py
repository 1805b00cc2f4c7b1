"""The results of an audit, with the rules that turn its numbers into verdicts and sentences."""

import math
import textwrap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from divnorm.lab.audit.choice import Behaviour, Contest
from divnorm.lab.audit.dynamics import RECOVERY_GAPS, Course, Subtraction
from divnorm.lab.protocols import indices
from divnorm.lab.protocols.experiment import NEGLIGIBLE_SHRINKAGE
from divnorm.report import plots

Verdict = Literal["diverges", "subtracts", "adapts", "facilitates", "inherits", "static", "silent"]
"""A verdict says what a layer does over time. These are in order from the most telling to the least."""

_MIN_CHANGE = 0.05  # A response changes if its range exceeds this fraction of its peak.
_MIN_REBOUND = 0.02  # A rebound counts if it exceeds this fraction of the peak.
_MIN_CANCELLING_WEIGHT = 0.8
_MAX_CANCELLING_DIVISIVENESS = 0.25
_MIN_PREFERENCE = 0.1  # A network prefers one image if that wins by this fraction of the answers.

_PHRASES: dict[Verdict, str] = {
    "diverges": "diverges: its response to a held image grows without bound",
    "subtracts": "subtracts an earlier frame from the present one, which only looks like adaptation",
    "adapts": "adapts",
    "facilitates": "facilitates",
    "inherits": "only inherits its dynamics from earlier layers",
    "static": "does not change over time",
    "silent": "does not respond to the task's images",
}
_NETWORK_PHRASES = {"inherits": "adapts outside these layers", "static": "does not adapt", "silent": "is silent"}


def changes(course: Course) -> bool:
    """Return whether a response changes over time by enough to count."""
    return bool(np.ptp(course) > _MIN_CHANGE * np.abs(course).max())


def cancels(subtraction: Subtraction) -> bool:
    """Return whether a layer removes most of an earlier image from its response, by subtracting and not by dividing."""
    return subtraction.weight >= _MIN_CANCELLING_WEIGHT and not subtraction.divisiveness > _MAX_CANCELLING_DIVISIVENESS


@dataclass(frozen=True)
class Finding:
    """What an audit found that one layer does. Print it to read that in words.

    As in the protocols over time, a response is the mean over the layer's units, less that in the blank.

    Attributes
    ----------
    layer : str
        The name of the layer.
    course : numpy.ndarray
        The response at each of the 24 frames of a held image.
    recovery : numpy.ndarray
        The adapted over the rested response to that image, after each of 14 gaps from 0 to 96 blank frames.
    exactness : float
        The fraction of an adapter's image-specific effect that a shift of one pixel undoes.
    contest : tuple of float or None
        The fractions of the network's answers that name the `new` and the `old` image, when a new one joins the old.
        It is None unless the network is a classifier that tells the two apart.
    swapped : tuple of float or None
        The same fractions, with the two images' magnitudes swapped in this layer. It is also None if the layer has no
        units that are centred on each image.
    own_course : numpy.ndarray
        The response at each frame while the layer's own input is held steady.
    grows_for_ever : bool
        Whether that response grows without bound.
    subtraction : tuple of float
        The `weight` with which the layer takes a faint adapter away from a later test, and its `divisiveness`, which
        is 0 if it only subtracts and 1 if it only divides.
    subtraction_gap : int
        The number of blank frames between that adapter and the test.
    unsteady : bool
        Whether the layer still oscillated, drifted or was noisy in the blank when the probes began.
    shrinkage : float
        A rough estimate of the fraction by which noise makes `course` too small, as in a `Measurement`.

    Examples
    --------
    >>> import numpy as np
    >>> import divnorm as dn
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.LabelledImages(np.full((4, 1, 4, 4), 128, np.uint8), np.arange(4)))
    >>> finding = dn.audit(dn.Sequential(dn.Additive(alpha=0.8, beta=1)), task)["0"]
    >>> finding.verdict, round(finding.own_depth, 2), round(finding.subtraction_weight, 2)
    ('adapts', 0.5, 0.16)
    """

    layer: str
    course: Course
    recovery: Course
    exactness: float
    contest: Contest | None
    swapped: Contest | None
    own_course: Course
    grows_for_ever: bool
    subtraction: Subtraction
    subtraction_gap: int
    unsteady: bool = False
    shrinkage: float = 0.0

    @property
    def depth(self) -> float:
        """The fraction of its early peak that the response to a held image loses. It is negative for growth."""
        return _suppression_depth(self.course)

    @property
    def own_depth(self) -> float:
        """The fraction of its early peak that the response loses while the layer's own input is held steady."""
        return _suppression_depth(self.own_course)

    @property
    def recovery_time(self) -> float:
        """The number of blank frames in which the effect of a held image falls from its largest to 1/e of that."""
        return indices.recovery_time(RECOVERY_GAPS, self.recovery)

    @property
    def subtraction_weight(self) -> float:
        """The multiple of its response to a faint adapter that the layer takes away from a later test response."""
        return self.subtraction.weight

    @property
    def oscillates(self) -> bool:
        """Whether the response to a held image dips and peaks again, by over 2% of its highest value."""
        return bool(np.isfinite(self.course).all() and _rebounds(self.course))

    @property
    def magnitude_decides(self) -> bool | None:
        """Whether swapping two images' magnitudes in this layer reverses or at least halves the network's preference.

        It is None if the network has no preference between a new and an old image, or if no swap was possible.
        """
        if self.contest is None or self.swapped is None or abs(self.contest.new - self.contest.old) < _MIN_PREFERENCE:
            return None
        return (self.swapped.new - self.swapped.old) / (self.contest.new - self.contest.old) <= 0.5

    @property
    def verdict(self) -> Verdict:
        """One word for what the layer does: diverges, subtracts, adapts, facilitates, inherits, static or silent."""
        if self.grows_for_ever or not np.isfinite(self.course).all():
            return "diverges"
        if not self.course.any():
            return "silent"
        if not changes(self.own_course):
            return "inherits" if changes(self.course) else "static"
        if cancels(self.subtraction):
            return "subtracts"
        return "adapts" if self.own_depth > 0 else "facilitates"

    def plot(self, ax: plots.AxesLike | None = None) -> Figure:
        """Draw this layer's curves as `Audit.plot` does, into three axes `ax` or a new figure, which it returns."""
        return _plot_findings([self], ax)

    def __repr__(self) -> str:
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        """Yield the verdict, and then a sentence for each number that is defined and bears on it."""
        yield f"Layer {self.layer} {_PHRASES[self.verdict]}."
        if self.verdict in ("static", "silent", "diverges"):
            return
        is_inherited = self.verdict == "inherits"
        if self.unsteady:
            yield "It is not steady in the blank, so these numbers depend on how long that lasts."
        if self.shrinkage > NEGLIGIBLE_SHRINKAGE:
            yield "Noise hides which of its units the images excite, so the size of its response is not determined."
        yield f"Its response to a held image {_describe_change(self.depth)}."
        if not np.allclose(self.own_course, self.course, rtol=1e-3):
            change = "stays level" if is_inherited else _describe_change(self.own_depth)
            yield f"With its own input held steady, it {change}."
        if self.oscillates:
            peaks = _rebounds(self.course)
            yield f"It oscillates, rebounding first at frame {peaks[0]} and last at frame {peaks[-1]}."
        if self.recovery_time == math.inf:
            yield f"It has not recovered after {RECOVERY_GAPS[-1]} blank frames."
        elif not math.isnan(self.recovery_time):
            yield f"Its recovery time is {self.recovery_time:.1f} frames."
        weight, divisiveness = self.subtraction
        if not math.isnan(weight):
            ago = f"{self.subtraction_gap + 1} frames" if self.subtraction_gap else "1 frame"
            way = ", by lowering the gain" if divisiveness > _MAX_CANCELLING_DIVISIVENESS and not is_inherited else ""
            yield f"An image of {ago} ago is taken away with weight {weight:z.2f}{way}."
        yield f"A one-pixel shift undoes {self.exactness:z.0%} of the effect that is particular to an image."
        if self.contest and self.swapped and self.magnitude_decides is not None:
            role = "is a large part of" if self.magnitude_decides else "does not decide"
            if (self.contest.new > self.contest.old) != (self.swapped.new > self.swapped.old):
                role = "causes"
            yield (
                f"Magnitude here {role} the choice: a new image "
                f"wins {self.contest.new:.0%} to {self.contest.old:.0%} against an old one, and "
                f"{self.swapped.new:.0%} to {self.swapped.old:.0%} with their magnitudes swapped."
            )


@dataclass(frozen=True)
class Audit(Mapping[str, Finding]):
    """The result of `audit`, which maps the name of each layer to its `Finding`. Print it to read them all in words.

    Attributes
    ----------
    findings : dict of Finding
        The finding for each layer, by name.
    behaviour : tuple of Accuracy or None
        The network's `Accuracy` on its `task`, on `jittered` frames, after a `fresh` past and when `rested` by a blank
        one, and that of the `baseline` network. It is None if the network does not give a logit for each class.
    unscored : str
        A sentence on why `behaviour` is None, if it is.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> import divnorm as dn
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.LabelledImages(np.full((4, 1, 4, 4), 128, np.uint8), np.arange(4)))
    >>> findings = dn.audit(dn.Sequential(dn.Additive(alpha=0.8, beta=1), torch.nn.ReLU()), task)
    >>> findings.table[["layer", "verdict"]]
      layer   verdict
    0     0    adapts
    1     1  inherits
    """

    findings: dict[str, Finding]
    behaviour: Behaviour | None
    unscored: str = ""

    def __getitem__(self, layer: str) -> Finding:
        return self.findings[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        return "\n\n".join(textwrap.fill(text, 100) for text in (self.summary, *map(str, self.values())))

    @property
    def verdict(self) -> Verdict:
        """The first of these that any layer has: diverges, subtracts, adapts, facilitates, inherits, static, silent."""
        return min((finding.verdict for finding in self.values()), key=get_args(Verdict).index)

    @property
    def summary(self) -> str:
        """A paragraph that gives the network's verdict and, for a classifier, its accuracies."""
        verdict = f"This network {_NETWORK_PHRASES.get(self.verdict, self.verdict)}."
        if self.behaviour is None:
            return f"{verdict} {self.unscored}".strip()
        task, jittered, fresh, rested, baseline = self.behaviour
        controls = {"after blank frames": rested, "of the network without adaptation": baseline}
        comparisons = " and ".join(
            f"{'below' if fresh.high < control.low else 'against'} the {control.accuracy:.0%} {name}"
            for name, control in controls.items()
            if control
        )
        return (
            f"{verdict} It answers {task.accuracy:.0%} of the task correctly, and {jittered.accuracy:.0%} when the "
            f"frames jitter by a pixel. With the earlier frames drawn anew it gets {fresh.accuracy:.0%}, {comparisons}."
        )

    @property
    def table(self) -> pd.DataFrame:
        """A table of the findings' numbers, with a row for each layer."""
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

    def plot(self, ax: plots.AxesLike | None = None) -> Figure:
        """Draw each layer's response to a held image, its response to a steady input, and its recovery.

        Parameters
        ----------
        ax : sequence of matplotlib.axes.Axes, optional
            Three axes to draw into, one for each of those panels. By default a new figure is made.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that holds the axes.
        """
        return _plot_findings(self.values(), ax)


def _plot_findings(findings: Collection[Finding], ax: plots.AxesLike | None) -> Figure:
    """Draw each layer's response to a held image, its response to a steady input and its recovery, in three panels."""
    with plots.style():
        figure, (held, steady, recovery) = plots.panels(1, 3, height=3.4, ax=ax)
        for finding, colour in zip(findings, plots.depth_colours(len(findings)), strict=True):
            for axes, course in (held, finding.course), (steady, finding.own_course):
                first = course[course > 0][:1]
                axes.plot(course / first if len(first) else course, color=colour, label=f"Layer {finding.layer}")
            recovery.plot(RECOVERY_GAPS, finding.recovery, "o-", color=colour)
        limits = [0, *held.get_ylim(), *steady.get_ylim()]
        held.set(
            title="A held image", xlabel="Frame", ylabel="Response over the first", ylim=(min(limits), max(limits))
        )
        steady.set(title="With its input held steady", xlabel="Frame", ylim=held.get_ylim())
        recovery.set(title="Recovery", xlabel="Blank frames", ylabel="Adapted over rested response")
        recovery.set_ylim(bottom=min(recovery.get_ylim()[0], 0))
        plots.legend(figure, held)
    return figure


def _suppression_depth(course: Course) -> float:
    """Return the fraction of the peak in the first third of a response over time that is gone in its last third.

    A response that grows is compared with its first positive value instead, which gives a negative number.
    """
    third = max(len(course) // 3, 1)
    peak = course[:third].max()
    late = course[-third:].mean()
    if not peak > 0:
        return math.nan
    return float(1 - late / (course[course > 0][0] if late >= peak else peak))


def _rebounds(course: Course) -> list[int]:
    """Return the frames at which a response peaks again after a dip."""
    from scipy.signal import find_peaks

    padded = np.concatenate([[-math.inf], course])  # The padding lets the first frame be a peak.
    peaks, _ = find_peaks(padded, prominence=_MIN_REBOUND * course.max())
    return [int(frame) - 1 for frame in peaks[1:]]


def _describe_change(depth: float) -> str:
    return f"{'falls' if depth >= 0 else 'rises'} by {abs(depth):.0%}"
