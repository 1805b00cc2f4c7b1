"""Pop-out and grouping. Every model is read at the lattice's own positions, and scored by the same code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats
from torch import Tensor

from divnorm.spatial import MGSM, Cue, Lattice
from divnorm.spatial.filters import ORIENTATIONS
from divnorm.spatial.lattice import sites
from divnorm.spatial.maps import patches_at
from divnorm.stimuli.displays import PITCH, Border, Search, border_display, search_display
from divnorm.studies.attention.claims import LATTICE

MIXTURE, ENERGY = "MGSM", "Filter energy"
DIFFERENCES = (15, 30, 45, 60, 90)


@dataclass
class Observers:
    lattice: Lattice
    mixture: MGSM
    seed: int

    def infer(self, displays: list[Search] | list[Border], **options: Any) -> xr.Dataset:
        return self.lattice.infer(torch.stack([x.image for x in displays]), sweeps=100, seed=self.seed, **options)

    def energy(self, displays: list[Search] | list[Border]) -> Tensor:
        """The coefficients' squares, [displays, 8, orientations, rows, columns]."""
        return sites.coefficients(self.lattice._front_end(), torch.stack([x.image for x in displays])).square()

    def salience(self, displays: list[Search]) -> dict[str, Tensor]:
        """[displays, y, x] for each model. The MGSM's is zero away from the items that are scored."""
        lattice = torch.from_numpy(self.infer(displays).salience.values)
        mixture = torch.zeros_like(lattice)
        for own, display in zip(mixture, displays, strict=True):
            y, x = _owners(display, own.shape).any(0).nonzero().T
            patches = patches_at(display.image, *(sites.STEP * i + sites.STEP // 2 for i in (y, x)))
            own[y, x] = self.mixture.respond(patches, tolerance=0.03, seed=self.seed).amax(1)
        return {LATTICE: lattice, MIXTURE: mixture, ENERGY: sites.amplitudes(self.energy(displays).sqrt()).amax(1)}

    def closure(self, displays: list[Border]) -> dict[str, Tensor]:
        """[displays, pairs] for each model: how closed it is between two adjacent sites. See `pairs`."""
        found = self.infer(displays)
        right, below = (torch.from_numpy(found[x].mean("orientation").values) for x in ("gate_right", "gate_below"))
        logs = self.energy(displays).mean(1).clamp_min(1e-12).log()
        x, y = (sum(pairs(displays[0])) / 2).round().long()
        filters = self.mixture._front_end()
        coefficients = torch.stack([filters.observe(patches_at(one.image, y, x), self.seed) for one in displays])
        return {
            LATTICE: 1 - _inner(right[..., :-1], below[..., :-1, :]),
            MIXTURE: self.mixture.responsibilities(coefficients)[..., 0],
            ENERGY: _inner(*(logs.diff(dim=axis).norm(dim=1) for axis in (-1, -2))),
        }


def pop_out(observers: Observers, count: int) -> pd.DataFrame:
    rows = []
    for difference in DIFFERENCES:
        displays = [search_display(difference, rng) for rng in _streams(observers.seed, 0, count)]
        for model, maps in observers.salience(displays).items():
            rows.append({"model": model, "difference": difference, **_search_score(displays, maps)})
    return pd.DataFrame(rows)


def mixed_displays(seed: int, count: int) -> dict[int, list[Search]]:
    """By the target's orientation. Each distractor has one of the other three."""
    return {
        angle: [search_display(45, rng, target=angle) for rng in _streams(seed, 1 + angle, count // 4)]
        for angle in ORIENTATIONS
    }


def guided_search(observers: Observers, count: int) -> pd.DataFrame:
    """The task says which orientation matters, and never where it is."""
    groups, rows = mixed_displays(observers.seed, count), []
    for relevance in "none", "observed":
        maps = [
            observers.infer(own, relevance=None if relevance == "none" else Cue(orientation=angle)).salience.values
            for angle, own in groups.items()
        ]
        every = [display for own in groups.values() for display in own]
        rows.append({"relevance": relevance, **_search_score(every, torch.from_numpy(np.concatenate(maps)))})
    return pd.DataFrame(rows)


def border_displays(seed: int, count: int) -> dict[str, list[Border]]:
    return {
        "contrast": [border_display(rng.uniform(2, 4), 0, rng) for rng in _streams(seed, 2, count)],
        "orientation": [border_display(1, rng.uniform(45, 135), rng) for rng in _streams(seed, 3, count)],
    }


def grouping(observers: Observers, count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The areas, and the ROC curves. Pairs are pooled over displays, so one threshold must serve them all."""
    groups, areas, curves = border_displays(observers.seed, count), [], []
    displays = [display for own in groups.values() for display in own]
    first, second = (torch.stack([x.distance(*ends) for x in displays]) for ends in pairs(displays[0]))
    crosses, is_far = first * second < 0, (first + second).abs() / 2 > sites.SITE
    for model, closure in observers.closure(displays).items():
        for kind, own in {"contrast": slice(count), "orientation": slice(count, None), "all": slice(None)}.items():
            border, far, rest = (closure[own][which[own]].numpy() for which in (crosses, is_far, ~crosses))
            labels = {"model": model, "borders": kind}
            areas.append({**labels, "area": _area(border, far), "area_with_near_pairs": _area(border, rest)})
            for rate in np.linspace(0, 1, 41) ** 2:
                curves.append({**labels, "false_alarms": rate, "hits": np.mean(border >= np.quantile(far, 1 - rate))})
    return pd.DataFrame(areas), pd.DataFrame(curves)


def pairs(display: Border) -> tuple[Tensor, Tensor]:
    """The two ends, each as [x and y, pairs], of all adjacent sites but those at the image's edge."""
    centres = torch.from_numpy(sites.centres(len(display.image))).float()
    grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"))
    return _inner(grid[..., :-1], grid[..., :-1, :]), _inner(grid[..., 1:], grid[..., 1:, :])


def _inner(right: Tensor, below: Tensor) -> Tensor:
    return torch.cat([x[..., 1:-1, 1:-1].flatten(-2) for x in (right, below)], -1)


def _area(positives: Any, negatives: Any) -> float:
    statistic = stats.mannwhitneyu(positives.astype(float), negatives.astype(float)).statistic
    return statistic / len(positives) / len(negatives)


def _streams(seed: int, purpose: int, count: int) -> Iterator[np.random.Generator]:
    return (np.random.default_rng([seed, purpose, number]) for number in range(count))


def _owners(display: Search, shape: torch.Size) -> Tensor:
    """[items, y, x]: the filter positions within half a pitch of each item."""
    y, x = (sites.STEP * torch.arange(side) + sites.STEP // 2 for side in shape)
    across, down = display.places.T[..., None, None]
    return torch.hypot(x - across, y[:, None] - down) <= PITCH / 2


def _search_score(displays: list[Search], maps: Tensor) -> dict[str, float]:
    """An item's salience is the largest within it. The interval is Wilson's, at 95%."""
    items = torch.stack([(own * _owners(x, own.shape)).amax((1, 2)) for x, own in zip(displays, maps, strict=True)])
    targets = torch.tensor([display.target for display in displays])
    test = stats.binomtest(int((items.argmax(1) == targets).sum()), len(displays))
    low, high = test.proportion_ci(method="wilson")
    lead = items.gather(1, targets[:, None])[:, 0] / items.median(1).values
    return {
        "displays": len(displays),
        "percent_found": 100 * test.statistic,
        "low": 100 * low,
        "high": 100 * high,
        "target_over_median": float(lead.median()),
    }
