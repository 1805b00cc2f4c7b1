"""The mixture of Gaussian scale mixtures (Coen-Cagli, Dayan & Schwartz 2012)."""

import math
from collections.abc import Iterable
from typing import Any, Self

import torch
import xarray as xr
from torch import Tensor

from divnorm.spatial import rayleigh
from divnorm.spatial.blocks import Blocks
from divnorm.spatial.em import converge
from divnorm.spatial.filters import Filters
from divnorm.spatial.groups import Groups
from divnorm.spatial.model import Inferred, SpatialModel
from divnorm.spatial.rayleigh import Evidence
from divnorm.spatial.sampling import choose, generator_for


class MGSM(SpatialModel):
    """In component 0 every group is a GSM of its own. In component i, the centre and group i form one GSM.

    Attributes:
        own: Each group's covariance when it is alone.
        joint: The covariance of the centre and each surround group when they share a mixer.
        weights: The components' prior probabilities. If you change them, they are taken relative to their sum.
    """

    _ASSIGNABLE = (*SpatialModel._ASSIGNABLE, "weights")

    weights: Tensor

    def __init__(self, groups: Groups | None = None, *, filters: Filters | None = None) -> None:
        super().__init__(groups, filters=filters)
        centre, *surround = map(len, self.groups)
        if not surround:
            raise ValueError("An MGSM needs a centre and at least one surround group. For one group, use GSM.")
        self.own, self.joint = Blocks([centre, *surround]), Blocks(centre + size for size in surround)
        self.register_buffer("weights", torch.full((len(self.groups),), math.nan, dtype=torch.float64))

    def fit(self, coefficients: Any, *, tolerance: float = 1e-4) -> Self:
        """Maximize the likelihood by EM, to within `tolerance` nats a row."""
        own, joint = self._parts(self._training_rows(coefficients))
        moments = [k.T @ k / (2 * len(k)) for k in (*own, *joint)]
        covariances = moments[: len(own)], moments[len(own) :]
        weights = moments[0].new_full((len(own),), 1 / len(own))

        def step() -> float:
            nonlocal covariances, weights
            alone, together, log_joint = _evidence(own, joint, *covariances, weights)
            shares = log_joint.softmax(-1).T
            covariances = (
                [*map(_updated, alone, [shares[0], *(1 - shares[1:])])],
                [*map(_updated, together, shares[1:])],
            )
            weights = shares.mean(1)
            return float(log_joint.logsumexp(-1).mean())

        self.notes = {"rows": len(own[0]), "EM steps": len(converge(step, tolerance))}
        self.own.assign(covariances[0])
        self.joint.assign(covariances[1])
        self.weights = weights
        return self

    def log_prob(self, coefficients: Any) -> Tensor:
        return self._like(coefficients, self._evidence(*self._parts(self._rows(coefficients)))[2].logsumexp(-1))

    def responsibilities(self, coefficients: Any) -> Tensor:
        """The posterior probability of each component."""
        return self._like(coefficients, self._evidence(*self._parts(self._rows(coefficients)))[2].softmax(-1))

    def posterior(self, coefficients: Any, *, draws: int = 1000, seed: int = 0) -> xr.Dataset:
        k, generator = self._rows(coefficients), generator_for(seed)
        alone, together, log_joint = self._evidence(*self._parts(k))
        component = choose(log_joint.softmax(-1), draws, generator)
        v = torch.stack([evidence.draw_mixers(draws, generator) for evidence in alone], -1)
        for i, evidence in enumerate(together, start=1):
            shared = evidence.draw_mixers(draws, generator)[..., None]
            v[..., [0, i]] = shared.where(component[..., None] == i, v[..., [0, i]])
        return self._dataset(k, v.transpose(0, 1)[None], component=((), component.T[None]))

    def _infer(self, k: Tensor, effort: int, generator: torch.Generator, mirrored: Tensor | None = None) -> Inferred:
        alone, together, log_joint = self._evidence(*self._parts(k))
        shares = log_joint.softmax(-1)
        own, shared = (torch.stack([evidence.gain() for evidence in kind], -1) for kind in (alone, together))
        centre = shares[..., :1] * own[..., :1] + (shares[..., 1:] * shared).sum(-1, keepdim=True)
        gains = torch.cat([centre, torch.lerp(own[..., 1:], shared, shares[..., 1:])], -1)
        return Inferred(gains, shares[..., 1:], k.new_ones(len(k), dtype=torch.bool))

    def _sample(self, count: int, generator: torch.Generator) -> Tensor:
        k, component = self.own[0].new_empty(count, self.size), choose(self.weights, count, generator)
        for group, covariance in zip(self.groups, self.own, strict=True):
            k[:, group] = rayleigh.sample(covariance, count, generator)
        for i, covariance in enumerate(self.joint, start=1):
            rows = (component == i).nonzero()
            k[rows, self.groups[0] + self.groups[i]] = rayleigh.sample(covariance, len(rows), generator)
        return k

    def _centre_covariance(self) -> Tensor:
        size = len(self.groups[0])
        blocks = torch.stack([block[:size, :size] for block in (self.own[0], *self.joint)])
        return (self.weights[:, None, None] * blocks).sum(0) / self.weights.sum()

    def _parts(self, k: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The coefficients of each group, and of each surround group with the centre."""
        return self.split(k), [k[..., self.groups[0] + group] for group in self.groups[1:]]

    def _evidence(self, own: list[Tensor], joint: list[Tensor]) -> tuple[list[Evidence], list[Evidence], Tensor]:
        return _evidence(own, joint, self.own, self.joint, self.weights)


def _evidence(
    own: list[Tensor],
    joint: list[Tensor],
    own_covariances: Iterable[Tensor],
    joint_covariances: Iterable[Tensor],
    weights: Tensor,
) -> tuple[list[Evidence], list[Evidence], Tensor]:
    """Return the evidence of each part, and log p(k, component)."""
    alone, together = list(map(Evidence, own, own_covariances)), list(map(Evidence, joint, joint_covariances))
    apart = torch.stack([evidence.log_prob() for evidence in alone], -1)
    shared = torch.stack([evidence.log_prob() for evidence in together], -1)
    gain = torch.cat([torch.zeros_like(apart[..., :1]), shared - apart[..., :1] - apart[..., 1:]], -1)
    return alone, together, apart.sum(-1, keepdim=True) + gain + (weights / weights.sum()).log()


def _updated(evidence: Evidence, shares: Tensor) -> Tensor:
    """Return a part's next covariance, given the share of each row that is its own.

    A component that is left with a few rows would shrink onto them, for an unbounded likelihood. So it borrows
    evenly from all the rows until it has twice as many as it has dimensions.
    """
    missing = (2 * evidence.size - shares.sum()).clamp_min(1e-3)
    return evidence.updated_covariance(shares + missing / len(shares))
