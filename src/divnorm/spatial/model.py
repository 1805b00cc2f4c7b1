"""The interface that every model of coefficients shares."""

import math
import warnings
from typing import Any, NamedTuple, Self

import torch
import xarray as xr
from torch import Tensor
from torch.nn import functional

from divnorm.errors import DataError
from divnorm.spatial import filters as front_end
from divnorm.spatial.estimation import MOST_DRAWS, Block, Estimate, Precision, ordinary_torch, until_precise
from divnorm.spatial.filters import Filters, as_tensor
from divnorm.spatial.fitted import Fitted
from divnorm.spatial.groups import Groups, columns
from divnorm.spatial.sampling import generator_for

_PAIRS = 16  # of opposite noise patterns, at the least effort
_DITHER = 0.1
_FAINT = 5  # a centre within this many standard deviations of the noise
_GATE_ERROR = 0.02


class Inferred(NamedTuple):
    gains: Tensor
    """[stimuli, copies, groups]: E[1/v | k]"""
    gates: Tensor
    """[stimuli, copies, surround groups]: how far each is open, from 0 to 1."""
    trusted: Tensor
    """[stimuli]"""


class SpatialModel(Fitted):
    """A density of coefficients k = v g, where each group of Gaussian variables g is scaled by a mixer v.

    Args:
        groups: The centre and then each surround group, as sizes or as lists of columns.
        filters: Turn pixels into coefficients, for `respond`. With neither argument, the standard `Filters`.
    """

    def __init__(self, groups: Groups | None = None, *, filters: Filters | None = None) -> None:
        super().__init__(Filters() if groups is None and filters is None else filters)
        self.groups = columns(front_end.GROUPS if groups is None else groups)
        if self.filters is not None and (len(self.filters.kernels), self.groups[0][:8]) != (self.size, [*range(8)]):
            raise ValueError("With filters, the groups must hold all their coefficients, the centre's eight first.")

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return sum(map(len, self.groups))

    def settings(self) -> dict[str, Any]:
        return {"groups": self.groups}

    def fit(self, coefficients: Any) -> Self:
        """Fit the model, in place, to [n, size] coefficients."""
        raise NotImplementedError

    def log_prob(self, coefficients: Any) -> Tensor:
        """The log density in nats of each row of [..., size]."""
        raise NotImplementedError

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """[count, size] coefficients. Without a seed, it follows torch's generator."""
        self._check_fitted()
        return self._sample(count, torch.default_generator if seed is None else generator_for(seed))

    def posterior_mean(self, coefficients: Any) -> Tensor:
        """E[g | k], in the shape of the coefficients."""
        k = self._rows(coefficients)
        gains = self._infer(k[:, None], 0, generator_for(0)).gains[:, 0]
        return self._like(coefficients, k * self._spread(gains))

    def posterior(self, coefficients: Any, *, draws: int = 1000, seed: int = 0) -> xr.Dataset:
        """Draws of the latent variables for each row of coefficients, as ArviZ reads them."""
        raise NotImplementedError

    def respond(self, patches: Any, **options: Any) -> Tensor:
        """The complex cells' responses [n, 4] to [n, 21, 21] patches. Column 0 is vertical. See `estimate`."""
        return self.estimate(patches, **options).value

    def forward(self, patches: Any) -> Tensor:
        return self.respond(patches)

    @ordinary_torch()
    def estimate(
        self,
        patches: Any,
        *,
        tolerance: float = 0.01,
        absolute_tolerance: float | None = None,
        max_draws: int = MOST_DRAWS,
        seed: int = 0,
        gates: bool = False,
    ) -> Estimate:
        """The responses with their Monte Carlo errors.

        A response is the amplitude of E[g | k] over an even and odd centre pair (eq. 2 of Fei & Pitkow), after
        averaging over the observation noise. Work on a stimulus goes on until each error is under `tolerance`
        times the response, or under `absolute_tolerance`: by default 0.5% of `response_scale`.

        With `gates`, one more column for each surround group says how far its gate is open, from 0 to 1, with an
        error under 0.02. That is E[w / (1 + w)], or for the MGSM the probability that the group is the shared one.
        """
        filters = self._front_end()
        k, extra = filters(patches).double(), len(self.groups) - 1 if gates else 0

        def block(which: Tensor, effort: int, round_number: int) -> Block:
            generator = generator_for(seed, round_number)
            noise = filters.draw_noise(self._pairs(effort), generator)
            noisy = k[which, None] + torch.cat([noise, -noise])
            # Opposite noise cancels only if both halves get the same draws, which for a strong stimulus is waste.
            faint = k[which, :8].norm(dim=1) < _FAINT * math.sqrt(8) * filters.noise
            found = self._infer(noisy, effort, generator, mirrored=faint)
            openness = functional.pad(_over_pairs(found.gates[..., :extra])[..., None], (0, 1))
            return Block(torch.cat([centre_pairs(noisy, found.gains[..., 0]), openness], 2), found.trusted)

        floor = 0.005 * self.response_scale if absolute_tolerance is None else absolute_tolerance
        precision = Precision(tolerance, k.new_tensor([floor] * 4 + [_GATE_ERROR] * extra), max_draws)
        means, errors, draws = until_precise(block, self._cost, (len(k), 4 + extra, 2), precision, k.device)
        return Estimate(
            self._like(patches, means.norm(dim=2), rows=False), self._like(patches, errors, rows=False), draws
        )

    @property
    def response_scale(self) -> float:
        """The root mean square amplitude of a centre pair of g under the prior: a typical response."""
        self._front_end()
        return math.sqrt(float(self._centre_covariance().diagonal()[:8].sum()) / 4)

    def _infer(self, k: Tensor, effort: int, generator: torch.Generator, mirrored: Tensor | None = None) -> Inferred:
        """For coefficients [stimuli, copies, size]."""
        raise NotImplementedError

    def _sample(self, count: int, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def _centre_covariance(self) -> Tensor:
        raise NotImplementedError

    def _pairs(self, effort: int) -> int:
        return _PAIRS << 2 * effort

    def _cost(self, effort: int) -> int:
        return 2 * self._pairs(effort)

    def split(self, k: Tensor) -> list[Tensor]:
        """The coefficients of each group."""
        return [k[..., group] for group in self.groups]

    def _spread(self, by_group: Tensor) -> Tensor:
        """[..., groups] as [..., size]."""
        owners = sorted((column, j) for j, group in enumerate(self.groups) for column in group)
        return by_group[..., [j for _, j in owners]]

    def _rows(self, coefficients: Any, *, fitted: bool = True) -> Tensor:
        """Coefficients as checked rows of float64."""
        if fitted:
            self._check_fitted()
        k = as_tensor(coefficients)
        if k.shape[-1:] != (self.size,):
            raise ValueError(
                f"This model takes [..., {self.size}] coefficients, not {list(k.shape)}. "
                "For pixels, use respond(patches) or filters.observe(patches). For other features, give groups."
            )
        if not k.isfinite().all():
            raise ValueError("The coefficients hold NaN or infinity. Remove those rows.")
        return k.reshape(-1, self.size).to(next(self.buffers()).device, torch.float64)

    def _training_rows(self, coefficients: Any) -> Tensor:
        """Rows to fit. Blanks and exact zeros allow an infinite density, so they are given a little noise."""
        k = self._rows(coefficients, fitted=False).detach()
        if len(k) < 2 * self.size:
            raise DataError(f"Fitting {self.size} coefficients takes at least {2 * self.size} rows, not {len(k)}.")
        if self.filters is None:
            silent, typical = k == 0, k.abs().where(k != 0, math.nan).nanmedian(0).values.nan_to_num()
            noise = _DITHER * typical * torch.randn(k.shape, generator=generator_for(0), dtype=k.dtype).to(k)
            what = f"exact zeros, as after a ReLU, were given noise of {_DITHER:.0%} of their column's median size"
        else:
            silent = torch.stack([group.abs().amax(1) <= 0.01 * self.filters.noise for group in self.split(k)]).any(0)
            silent, noise = silent[:, None], self.filters.draw_noise(len(k), generator_for(0))
            what = "blank patches were given observation noise, as filters.observe gives to all"
        if silent.any():
            warnings.warn(f"For the fit, {int(silent.sum()):,} {what}.", stacklevel=3)
            k = k + noise * silent
        unit = functional.normalize(functional.normalize(k, dim=1, eps=1e-300), dim=0, eps=1e-300)
        if torch.linalg.eigvalsh(unit.T @ unit)[0] < 1e-10:
            raise DataError("Some coefficients are always zero, or are sums of others. Remove them, or add noise.")
        return k

    def _like(self, given: Any, result: Tensor, *, rows: bool = True) -> Tensor:
        """A result in the precision of the input and, if it has `rows`, with the input's leading axes."""
        given = as_tensor(given)
        shaped = result.reshape(given.shape[:-1] + result.shape[1:]) if rows else result
        return shaped if given.dtype == torch.float64 else shaped.float()

    def _dataset(self, k: Tensor, v: Tensor, **others: tuple[tuple[str, ...], Tensor]) -> xr.Dataset:
        """Mixers [chains, draws, stimuli, groups], their g, and other draws with the names of their last axes."""
        variables = {"g": (("coefficient",), k / self._spread(v)), "v": (("group",), v), **others}
        arrays = {
            name: (("chain", "draw", "stimulus", *axes), values.detach().cpu().numpy())
            for name, (axes, values) in variables.items()
        }
        dataset = xr.Dataset(arrays)
        return dataset.assign_coords({axis: range(length) for axis, length in dataset.sizes.items()})


def centre_pairs(noisy: Tensor, gains: Tensor) -> Tensor:
    """E[g] of the centre as [stimuli, noise pairs, orientation, even and odd]."""
    return _over_pairs(noisy[..., :8] * gains[..., None]).unflatten(2, (4, 2))


def _over_pairs(copies: Tensor) -> Tensor:
    """The two halves of the copies have opposite noise."""
    return copies.unflatten(1, (2, -1)).mean(1)
