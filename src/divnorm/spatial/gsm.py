"""The Gaussian scale mixture (Wainwright & Simoncelli 2000), with a Rayleigh mixer."""

import math
from typing import Any, Self

import torch
import xarray as xr
from torch import Tensor

from divnorm.devices import as_tensor
from divnorm.spatial import rayleigh
from divnorm.spatial.em import converge
from divnorm.spatial.filters import GROUPS, Filters
from divnorm.spatial.groups import Groups, columns
from divnorm.spatial.model import Inferred, SpatialModel
from divnorm.spatial.rayleigh import Evidence
from divnorm.spatial.sampling import generator_for


class GSM(SpatialModel):
    """All coefficients share one mixer: k = v g, with g ~ N(0, covariance). Everything is in closed form.

    Given a covariance, it is ready. Given nothing, it takes the size of what it is fitted to. It responds to
    pixels only if it is given `filters`. Any `groups` are merged into one.
    """

    _ASSIGNABLE = (*SpatialModel._ASSIGNABLE, "covariance")

    covariance: Tensor

    def __init__(self, covariance: Any = None, *, groups: Groups | None = None, filters: Filters | None = None) -> None:
        given = None if covariance is None else _checked(as_tensor(covariance))
        size = sum(map(len, columns(GROUPS if groups is None else groups)))
        if given is not None and groups is not None and len(given) != size:
            raise ValueError(f"The groups hold {size} coefficients, but the covariance is for {len(given)}.")
        super().__init__([size if given is None else len(given)], filters=filters)
        unfitted = torch.full((size, size), math.nan, dtype=torch.float64)
        self.register_buffer("covariance", unfitted if given is None else given)
        self._sized_by_data = covariance is None and groups is None and filters is None

    def fit(self, coefficients: Any, *, tolerance: float = 1e-6) -> Self:
        """Maximize the likelihood by EM, to within `tolerance` nats a row."""
        if self._sized_by_data and not self.is_fitted and as_tensor(coefficients).dim() >= 2:
            self.groups[:] = columns(as_tensor(coefficients).shape[-1:])
        k = self._training_rows(coefficients)
        covariance = k.T @ k / (2 * len(k))

        def step() -> float:
            nonlocal covariance
            evidence = Evidence(k, covariance)
            covariance = evidence.updated_covariance(k.new_ones(len(k)))
            return float(evidence.log_prob().mean())

        self.notes = {"rows": len(k), "EM steps": len(converge(step, tolerance))}
        self.covariance = covariance
        return self

    def log_prob(self, coefficients: Any) -> Tensor:
        return self._like(coefficients, Evidence(self._rows(coefficients), self.covariance).log_prob())

    def posterior(self, coefficients: Any, *, draws: int = 1000, seed: int = 0) -> xr.Dataset:
        k = self._rows(coefficients)
        v = Evidence(k, self.covariance).draw_mixers(draws, generator_for(seed))
        return self._dataset(k, v.T[None, ..., None])

    def _infer(self, k: Tensor, effort: int, generator: torch.Generator, mirrored: Tensor | None = None) -> Inferred:
        return Inferred(
            Evidence(k, self.covariance).gain()[..., None], k[..., :0], k.new_ones(len(k), dtype=torch.bool)
        )

    def _sample(self, count: int, generator: torch.Generator) -> Tensor:
        return rayleigh.sample(self.covariance.double(), count, generator)

    def _centre_covariance(self) -> Tensor:
        return self.covariance


def _checked(covariance: Tensor) -> Tensor:
    matrix = covariance.detach().double().clone()
    if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"The covariance must be a square matrix, not of shape {list(matrix.shape)}.")
    if not (matrix - matrix.T).abs().max() <= 1e-5 * matrix.abs().max() or torch.linalg.cholesky_ex(matrix).info:
        raise ValueError("The covariance must be symmetric and positive definite.")
    return matrix
