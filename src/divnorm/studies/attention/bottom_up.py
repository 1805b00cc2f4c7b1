"""Pop-out and grouping. Every model is read at the lattice's own positions, and scored by the same code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy import stats
from torch import Tensor
from torch.nn import functional

from divnorm.maps.tiling import patches_at
from divnorm.spatial import MGSM, Cue, Lattice
from divnorm.spatial.filters import ORIENTATIONS
from divnorm.spatial.lattice import sites
from divnorm.stimuli.displays import PITCH, Border, Search, border_display, search_display
from divnorm.studies.attention.claims import LATTICE, POINT, POOLED

MIXTURE, ENERGY, DIVIDED = "MGSM", "Filter energy", "Plain division (post hoc)"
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

    def responses(self, displays: list[Search]) -> dict[str, Tensor]:
        """[displays, orientations, y, x] for each model. The MGSM's are zero where no score reads them."""
        lattice = torch.from_numpy(self.infer(displays).response.values)
        mixture = torch.zeros_like(lattice)
        for own, display in zip(mixture, displays, strict=True):
            y, x = _pooled(_owners(display).any(0, keepdim=True).float())[0].nonzero().T
            patches = patches_at(display.image, *_positions(display)[torch.stack([y, x])])
            own[:, y, x] = self.mixture.respond(patches, tolerance=0.03, seed=self.seed).T
        plain = sites.amplitudes(self.energy(displays).sqrt())
        return {LATTICE: lattice, MIXTURE: mixture, ENERGY: plain, DIVIDED: plain / _pooled(plain, 7).clamp_min(1e-6)}

    def closure(self, displays: list[Border]) -> dict[str, Tensor]:
        """[displays, pairs] for each model: how closed it is between two adjacent sites. See `pairs`."""
        found = self.infer(displays)
        right, below = (torch.from_numpy(found[x].mean("orientation").values) for x in ("gate_right", "gate_below"))
        logs = self.energy(displays).mean(1).clamp_min(1e-12).log()
        x, y = torch.stack(pairs(displays[0])).mean(0).round().long()
        filters = self.mixture._front_end()
        coefficients = torch.stack([filters.observe(patches_at(one.image, y, x), self.seed) for one in displays])
        return {
            LATTICE: 1 - _inner(right[..., :-1], below[..., :-1, :]),
            MIXTURE: self.mixture.responsibilities(coefficients)[..., 0],
            ENERGY: _inner(*(logs.diff(dim=axis).norm(dim=1) for axis in (-1, -2))),
        }


def singleton_displays(seed: int, count: int, difference: float) -> list[Search]:
    return [search_display(difference, rng) for rng in _streams(seed, 0, count)]


def pop_out(observers: Observers, count: int) -> pd.DataFrame:
    rows = []
    for difference in DIFFERENCES:
        displays = singleton_displays(observers.seed, count, difference)
        for model, maps in observers.responses(displays).items():
            rows += [{"model": model, "difference": difference, **score} for score in _scores(displays, maps)]
    return pd.DataFrame(rows)


def mixed_displays(seed: int, count: int) -> dict[int, list[Search]]:
    """By the target's orientation. Each distractor has one of the other three."""
    return {
        angle: [search_display(45, rng, target=angle) for rng in _streams(seed, 10 + angle, count // 4)]
        for angle in ORIENTATIONS
    }


def guided_search(observers: Observers, count: int) -> pd.DataFrame:
    """The task says which orientation matters, and never where it is."""
    groups, maps = mixed_displays(observers.seed, count), defaultdict(list)
    for angle, own in groups.items():
        cue, plain = Cue(orientation=angle), sites.amplitudes(observers.energy(own).sqrt())
        for relevance, given in ("none", None), ("observed", cue):
            maps[LATTICE, relevance].append(torch.from_numpy(observers.infer(own, relevance=given).response.values))
            maps[ENERGY, relevance].append(plain * (1 + cue.field(ORIENTATIONS, [0], [0])) if given else plain)
    every = [display for own in groups.values() for display in own]
    return pd.DataFrame(
        {"model": model, "relevance": relevance, **score}
        for (model, relevance), own in maps.items()
        for score in _scores(every, torch.cat(own))
    )


def border_displays(seed: int, count: int) -> dict[str, list[Border]]:
    return {
        "contrast": [border_display(rng.uniform(2, 4), 0, rng) for rng in _streams(seed, 2, count)],
        "orientation": [border_display(1, rng.uniform(45, 135), rng) for rng in _streams(seed, 3, count)],
    }


def grouping(observers: Observers, count: int) -> dict[str, pd.DataFrame]:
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
    return {"grouping": pd.DataFrame(areas), "grouping-roc": pd.DataFrame(curves)}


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


def _positions(display: Search) -> Tensor:
    return torch.from_numpy(sites.positions(len(display.image)))


def _owners(display: Search) -> Tensor:
    """[items, y, x]: the filter positions within half a pitch of each item."""
    (x, y), positions = display.places.T[..., None, None], _positions(display)
    return torch.hypot(positions - x, positions[:, None] - y) <= PITCH / 2


def _pooled(responses: Tensor, side: int = 3) -> Tensor:
    return functional.avg_pool2d(responses.square(), side, 1, side // 2, count_include_pad=False).sqrt()


def _scores(displays: list[Search], responses: Tensor) -> Iterator[dict[str, Any]]:
    """An item's salience is the largest response within it. The interval is Wilson's, at 95%."""
    owners, targets = torch.stack([*map(_owners, displays)]), torch.tensor([x.target for x in displays])
    for readout, maps in (POINT, responses), (POOLED, _pooled(responses)):
        items = (maps.amax(1, keepdim=True) * owners).amax((2, 3))
        test = stats.binomtest(int((items.argmax(1) == targets).sum()), len(displays))
        low, high = (100 * x for x in test.proportion_ci(method="wilson"))
        yield {"readout": readout, "displays": test.n, "percent_found": 100 * test.statistic, "low": low, "high": high}
