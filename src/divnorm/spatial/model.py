"""The interface that every model of coefficients shares."""

import math
import warnings
from typing import Any, ClassVar, NamedTuple, Self

import torch
import xarray as xr
from torch import Tensor
from torch.nn import functional

from divnorm.devices import as_tensor
from divnorm.errors import DataError
from divnorm.spatial import filters as front_end
from divnorm.spatial import geometry
from divnorm.spatial.estimation import MOST_DRAWS, Block, Precision, Responses, no_grad_full_precision, until_precise
from divnorm.spatial.filters import Filters, in_precision_of
from divnorm.spatial.fitted import ImageModel
from divnorm.spatial.groups import Groups, columns
from divnorm.spatial.sampling import generator_for

_PAIRS = 16  # of opposite noise patterns, at the least effort
_DITHER = 0.1
_MOST_REPEATED = 0.005  # of the rows
_FAINT = 5  # a centre within this many standard deviations of the noise
_GATE_ERROR = 0.02


class Inferred(NamedTuple):
    gains: Tensor
    """[stimuli, copies, groups]: E[1/v | k]"""
    gates: Tensor
    """[stimuli, copies, surround groups]: how far each is open, from 0 to 1."""
    trusted: Tensor
    """[stimuli]"""


class SpatialModel(ImageModel):
    """A density of coefficients k = v g, where each group of Gaussian variables g is scaled by a mixer v.

    Args:
        groups: The centre and then each surround group, as sizes or as lists of columns.
        filters: Turn pixels into coefficients, for `respond`. With neither argument, the standard `Filters`.
    """

    _FIXED: ClassVar[tuple[str, ...]] = ("groups",)

    def __init__(self, groups: Groups | None = None, *, filters: Filters | None = None) -> None:
        super().__init__(Filters() if groups is None and filters is None else filters)
        self.groups = columns(front_end.GROUPS if groups is None else groups)
        if self.filters is not None and not self.filters.kernels.is_meta:
            self._centre_pairs()

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return sum(map(len, self.groups))

    @property
    def orientations(self) -> tuple[float, ...]:
        """The orientation of each column of `respond`, in degrees anticlockwise from vertical, or NaN if none."""
        count = self._centre_pairs()
        return tuple(geometry.orientation(pair, count) for pair in self._filters().kernels[: 2 * count].split(2))

    @property
    def gate_orientations(self) -> tuple[float, ...]:
        """The orientation of each surround group's filters, or NaN for a group that has no one orientation."""
        count, kernels = self._centre_pairs(), self._filters().kernels
        return tuple(geometry.orientation(kernels[group], count) for group in self.groups[1:])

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
        """The complex cells' responses [n, 4] to [n, 21, 21] patches, one for each of `orientations`.

        It takes the options of `estimate`.
        """
        if options.get("gates"):
            raise TypeError(
                "respond gives the responses alone. For the gates, use estimate(patches, gates=True).gates."
            )
        return self.estimate(patches, **options).value

    def forward(self, patches: Any) -> Tensor:
        return self.respond(patches)

    @no_grad_full_precision()
    def estimate(
        self,
        patches: Any,
        *,
        tolerance: float = 0.01,
        absolute_tolerance: float | None = None,
        max_draws: int = MOST_DRAWS,
        seed: int = 0,
        gates: bool = False,
    ) -> Responses:
        """The responses with their Monte Carlo errors.

        A response is the amplitude of E[g | k] over an even and odd centre pair (eq. 2 of Fei & Pitkow), after
        averaging over the observation noise. Work on a stimulus goes on until each error is under `tolerance`
        times the response, or under `absolute_tolerance`: by default 0.5% of `response_scale`.

        With `gates`, the result's `gates` say how far each surround group's gate is open, from 0 to 1, with a
        `gate_error` under 0.02. That is E[w / (1 + w)], or for the MGSM the probability that the group is the
        shared one. A GSM has no such group, and its `gates` are None.
        """
        filters, pixels, cells = self.checked_filters(), as_tensor(patches), self._centre_pairs()
        k, extra = filters.coefficients(pixels), len(self.groups) - 1 if gates else 0
        noise_length = filters.noise * filters.kernels[: 2 * cells].norm()

        def block(which: Tensor, effort: int, round_number: int) -> Block:
            generator = generator_for(seed, round_number)
            noise = filters.draw_noise(self._pairs(effort), generator)
            noisy = k[which, None] + torch.cat([noise, -noise])
            # Opposite noise cancels only if both halves get the same draws, which for a strong stimulus is waste.
            faint = k[which, : 2 * cells].norm(dim=1) < _FAINT * noise_length
            found = self._infer(noisy, effort, generator, mirrored=faint)
            openness = functional.pad(over_pairs(found.gates[..., :extra])[..., None], (0, 1))
            return Block(torch.cat([centre_pairs(noisy, found.gains[..., 0], cells), openness], 2), found.trusted)

        floor = 0.005 * self.response_scale if absolute_tolerance is None else absolute_tolerance
        precision = Precision(tolerance, k.new_tensor([floor] * cells + [_GATE_ERROR] * extra), max_draws)
        means, errors, draws = until_precise(block, self._cost, (len(k), cells + extra, 2), precision, k.device)
        return Responses.of(in_precision_of(pixels, means.norm(dim=2)), in_precision_of(pixels, errors), draws, cells)

    @property
    def response_scale(self) -> float:
        """The root mean square amplitude of a centre pair of g under the prior: a typical response."""
        self.checked_filters()
        cells = self._centre_pairs()
        return math.sqrt(float(self._centre_covariance().diagonal()[: 2 * cells].sum()) / cells)

    def _centre_pairs(self) -> int:
        """Return the number of complex cells, after checking that the groups suit the filters."""
        filters, centre = self._filters(), self.groups[0]
        count = filters.centre_pairs
        if count == len(filters.kernels) // 2:  # all lie at one place, so only the groups say which are the centre
            count = min(count, len(centre) // 2)
        if len(filters.kernels) != self.size or not count or centre[: 2 * count] != [*range(2 * count)]:
            raise ValueError(
                f"These filters give {len(filters.kernels)} coefficients, of which the first {2 * max(count, 1)} are "
                "the centre's. Give groups that hold them all, and whose first group begins with the centre's."
            )
        return count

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
        if k.is_complex():
            raise ValueError("The coefficients must be real. Give a complex one as its real and imaginary parts.")
        if not k.isfinite().all():
            raise ValueError("The coefficients hold NaN or infinity. Remove those rows.")
        return k.reshape(-1, self.size).to(next(self.buffers()).device, torch.float64)

    def _training_rows(self, coefficients: Any) -> Tensor:
        """Rows to fit. Blanks, exact zeros and repeats allow an infinite density, so they are given a little noise."""
        k = self._rows(coefficients, fitted=False).detach()
        if len(k) < 2 * self.size:
            raise DataError(f"Fitting {self.size} coefficients takes at least {2 * self.size} rows, not {len(k)}.")
        if self.filters is None:
            silent = (k == 0) | _is_often_repeated(k)[:, None]
            typical = k.abs().where(k != 0, math.nan).nanmedian(0).values.nan_to_num()
            noise = _DITHER * typical * torch.randn(k.shape, generator=generator_for(0), dtype=k.dtype).to(k)
            what = (
                "exact zeros, as after a ReLU, or values in rows that repeat, as from a blank, "
                f"were given noise of {_DITHER:.0%} of their column's median size"
            )
        else:
            silent = torch.stack([group.abs().amax(1) <= 0.01 * self.filters.noise for group in self.split(k)]).any(0)
            silent = (silent | _is_often_repeated(k))[:, None]
            noise = self.filters.draw_noise(len(k), generator_for(0))
            what = "repeated or blank patches were given observation noise, as filters.observe gives to all"
        if silent.any():
            warnings.warn(f"For the fit, {int(silent.sum()):,} {what}.", stacklevel=3)
            k = k + noise * silent
        unit = functional.normalize(functional.normalize(k, dim=1, eps=1e-300), dim=0, eps=1e-300)
        if torch.linalg.eigvalsh(unit.T @ unit)[0] < 1e-10:
            raise DataError("Some coefficients are always zero, or are sums of others. Remove them, or add noise.")
        return k

    def _like(self, given: Any, result: Tensor) -> Tensor:
        """A result for each row, in the precision of the input and with its leading axes."""
        given = as_tensor(given)
        return in_precision_of(given, result.reshape(given.shape[:-1] + result.shape[1:]))

    def _dataset(self, k: Tensor, v: Tensor, **others: tuple[tuple[str, ...], Tensor]) -> xr.Dataset:
        """Mixers [chains, draws, stimuli, groups], their g, and other draws with the names of their last axes."""
        variables = {"g": (("coefficient",), k / self._spread(v)), "v": (("group",), v), **others}
        arrays = {
            name: (("chain", "draw", "stimulus", *axes), values.detach().cpu().numpy())
            for name, (axes, values) in variables.items()
        }
        dataset = xr.Dataset(arrays)
        return dataset.assign_coords({axis: range(length) for axis, length in dataset.sizes.items()})


def _is_often_repeated(k: Tensor) -> Tensor:
    """Mark each row that so many others equal that a fit could shrink a covariance onto it."""
    projection = torch.randn(k.shape[1], generator=generator_for(0), dtype=k.dtype).to(k)
    _, kinds, counts = (k * projection).sum(1).unique(return_inverse=True, return_counts=True)
    return counts[kinds] > max(_MOST_REPEATED * len(k), 10)


def centre_pairs(noisy: Tensor, gains: Tensor, cells: int) -> Tensor:
    """E[g] of the centre as [stimuli, noise pairs, orientation, even and odd]."""
    return over_pairs(noisy[..., : 2 * cells] * gains[..., None]).unflatten(2, (cells, 2))


def over_pairs(copies: Tensor) -> Tensor:
    """The two halves of the copies have opposite noise."""
    return copies.unflatten(1, (2, -1)).mean(1)
