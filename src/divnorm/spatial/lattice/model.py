"""`dn.Lattice`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
import xarray as xr
from torch import Tensor

from divnorm.devices import as_tensor
from divnorm.errors import DataError
from divnorm.spatial.attention import Cue, Cues, as_cue_list, sum_of
from divnorm.spatial.estimation import no_grad_full_precision
from divnorm.spatial.filters import ORIENTATIONS, Filters, as_luminance, in_precision_of
from divnorm.spatial.fitted import ImageModel
from divnorm.spatial.lattice import convergence, sites, top_down
from divnorm.spatial.lattice.density import Basis, Parameters
from divnorm.spatial.lattice.fitting import fit_parameters
from divnorm.spatial.lattice.sampler import Chains, Means, starting_points
from divnorm.spatial.sampling import generator_for

MOST_PIXELS = 4_000_000
_MIXERS_AT_A_TIME = 1 << 16  # over images and chains


class Lattice(ImageModel):
    """A GSM for each orientation at each site of 6x6 pixels, with gates to the same orientation next door.

    Attributes:
        covariance: C, for each orientation.
        gate_prior: The shape, rate and floor of the gates along stripes, across them, and of oblique filters.
        mixer_prior: p and c, for cardinal and for oblique filters.
    """

    _ASSIGNABLE = (*ImageModel._ASSIGNABLE, "covariance", "gate_prior", "mixer_prior")

    covariance: Tensor
    gate_prior: Tensor
    mixer_prior: Tensor

    def __init__(self, *, filters: Filters | None = None) -> None:
        super().__init__(filters or Filters())
        for name, value in zip(("covariance", "gate_prior", "mixer_prior"), _initial_parameters(), strict=True):
            self.register_buffer(name, torch.full_like(value, math.nan))

    @property
    def orientations(self) -> tuple[float, ...]:
        """The orientation of each column of `respond`, in degrees anticlockwise from vertical."""
        return ORIENTATIONS

    @no_grad_full_precision(gradients=True)
    def fit(
        self, images: Any, *, steps: int | None = None, seed: int = 0, progress: Callable[[float], None] | None = None
    ) -> Self:
        """Fit to [n, height, width] pieces of photographs, each turned and mirrored at random, in 1,500 `steps`."""
        steps = 1500 if steps is None else steps
        filters, generator = self._filters(), generator_for(seed)
        pixels = self._pixels(images, least=3 * sites.SITE_SIZE)
        if pixels.dim() != 3 or pixels.shape[1] != pixels.shape[2] or len(pixels) < 8 or steps < 1:
            raise ValueError("Fitting takes at least 8 square images as [n, side, side], and at least one step.")
        if (pixels.amax((1, 2)) == pixels.amin((1, 2))).all():
            raise DataError("All these images are blank. Give pictures with some contrast.")
        parts = pixels[torch.randperm(len(pixels), generator=generator)].tensor_split(8)
        pixels = torch.cat([(x.flip(2) if i % 2 else x).rot90(i // 2, (1, 2)) for i, x in enumerate(parts)])
        pixels += float(filters.noise) * torch.randn(pixels.shape, generator=generator, dtype=pixels.dtype).to(pixels)
        start = Parameters(*(x.to(pixels.device) for x in _initial_parameters()))
        self.covariance, self.gate_prior, self.mixer_prior = fit_parameters(
            sites.coefficients(filters, pixels), sites.noise_covariance(filters), start, steps, generator, progress
        )
        self.notes = {"pieces": len(pixels), "steps": steps, "seed": seed}
        return self

    @no_grad_full_precision()
    def infer(
        self,
        images: Any,
        *,
        cue: Cues = None,
        relevance: Cues = None,
        sweeps: int | None = None,
        chains: int = 4,
        seed: int = 0,
    ) -> xr.Dataset:
        """Posterior means for an image, or for [n, height, width], with all its mixers and gates inferred jointly.

        Args:
            cue: Sets attention. At a strength of 1, it adds to each gate as much as a fully open one has.
            relevance: Says what matters to the task. Attention is then inferred, and goes where the image has that.
            sweeps: For each of the `chains`, after half as many to warm up. By default 200, and then more where needed,
                until each standard error is under 5% near threshold and 10% elsewhere, where 1% is usual.

        Returns:
            By filter position (y, x): the `response` of each orientation, its Monte Carlo `error`, and `salience`.
            By site (row, column) and orientation: the `mixer`'s geometric mean, `attention`, and the openness of
            `gate_right` and `gate_below`, from 0 to about 1 without attention.
        """
        filters, pixels = self.checked_filters(), self._pixels(images, least=sites.SITE_SIZE)
        if (sweeps is not None and sweeps < 2) or chains < 2:
            raise ValueError("Inference needs at least 2 sweeps and 2 chains.")
        batch = pixels.view(-1, *pixels.shape[-2:])
        rows, columns = map(sites.centres, batch.shape[1:])
        cued, relevant = (
            _field(x, rows, columns, pixels.device) for x in (as_cue_list(cue), [*map(_peaked, as_cue_list(relevance))])
        )
        parameters = Parameters(self.covariance.double(), self.gate_prior.double(), self.mixer_prior.double())
        basis = Basis.of(parameters.covariance, sites.noise_covariance(filters))

        def sample(
            which: list[int], window: tuple[slice, slice], sweeps: int, chains: int, in_blocks: bool
        ) -> list[Tensor]:
            own = k[..., *window][which]
            y, generator = basis.inward(own), generator_for(seed)
            field = None if cued is None else cued[:, *window]
            cost = None if relevant is None else top_down.cost(own, noise, relevant[:, *window])
            # The log-likelihood is averaged over the observation noise, which adds 1 to each square.
            start = starting_points(basis, y, chains, generator)
            sampler = Chains(parameters, basis, y.square() + 1, start, generator, field, cost, in_blocks)
            for _ in range(sweeps // 2):
                sampler.sweep()
            return _summary(sampler.means(sweeps), basis, y)

        noise, found = float(filters.noise * filters.centre().norm()) / math.sqrt(8), []
        at_a_time = math.ceil(_MIXERS_AT_A_TIME / (4 * len(rows) * len(columns) * chains))
        for number, part in enumerate(batch.split(at_a_time)):
            k = sites.coefficients(filters, part)
            faint = convergence.near_threshold(basis.inward(k))
            found.append(convergence.sampled(sample, faint, cued, sweeps, chains, first=number * at_a_time))
        arrays = [torch.cat(x).cpu().numpy() for x in zip(*found, strict=True)]
        dataset = _labelled(arrays, *batch.shape[1:])
        return dataset if pixels.dim() == 3 else dataset.isel(image=0)

    def respond(self, images: Any, **options: Any) -> Tensor:
        """The responses [n, 4] in the middle of [n, height, width] images, as protocols need. See `infer`."""
        pixels = as_tensor(images)
        response = self.infer(pixels, **options).response
        middle = {axis: (side - 1) / 2 for axis, side in zip("yx", pixels.shape[-2:], strict=True)}
        values = torch.tensor(response.sel(middle, method="nearest").values, device=self.covariance.device)
        return in_precision_of(pixels, values)

    def forward(self, images: Any) -> Tensor:
        return self.respond(images)

    def _filters(self) -> Filters:
        filters = super()._filters()
        _, height, width = filters.centre().shape
        if filters.orientations != ORIENTATIONS or height != width or not height % 2 or height < sites.STEP:
            raise ValueError(
                f"A lattice needs square filters of odd width, with centre pairs at {ORIENTATIONS} degrees. These are "
                f"{width}x{height} px, at {filters.orientations}. For such filters use dn.MGSM or dn.ThirdOrder."
            )
        return filters

    def _pixels(self, images: Any, least: int) -> Tensor:
        images = as_tensor(images)
        shape = list(images.shape)
        if len(shape) not in (2, 3) or not shape[0] or min(shape[-2:]) < least:
            raise ValueError(f"Images must be [height, width] or [n, height, width], from {least} px, not {shape}.")
        if shape[-2] * shape[-1] > MOST_PIXELS:
            raise ValueError(f"One lattice takes up to {MOST_PIXELS:,} pixels. For more, dn.respond works in tiles.")
        return as_luminance(images).to(self.covariance.device).contiguous()


def _initial_parameters() -> Parameters:
    gates, mixers = [[x] * len(sites.KINDS) for x in (1.0, 0.2, 0.1)], [[0.2] * 2, [5.0] * 2]
    return Parameters(
        torch.eye(8, dtype=torch.float64).repeat(4, 1, 1),
        *(torch.tensor(x, dtype=torch.float64) for x in (gates, mixers)),
    )


def _field(cues: list[Cue], rows: Any, columns: Any, device: torch.device) -> Tensor | None:
    return sum_of(cues, ORIENTATIONS, rows, columns).to(device) if cues else None


def _peaked(cue: Cue) -> Cue:
    """With its full strength at the nearest of the filters' orientations."""
    nearest = Cue(orientation=cue.orientation, tuning=cue.tuning).field(ORIENTATIONS, [0], [0]).max()
    if nearest < 1e-6:
        raise ValueError(f"This relevance is too narrow to reach the filters, at {ORIENTATIONS}. Widen its tuning.")
    return replace(cue, strength=cue.strength / float(nearest))


def _summary(means: Means, basis: Basis, y: Tensor) -> list[Tensor]:
    g = basis.outward(means.gains * y[:, None])
    error = sites.amplitudes(g.std(1) / math.sqrt(g.shape[1]))
    gates = means.gates.mean(1)
    gates[:, 0, ..., -1] = gates[:, 1, :, -1] = math.nan
    return [
        sites.amplitudes(g.mean(1)),
        error,
        means.u.mean((1, 2)).exp(),
        means.attention.mean((1, 2)),
        *gates.unbind(1),
    ]


def _labelled(arrays: list[Any], height: int, width: int) -> xr.Dataset:
    fine, coarse = ("image", "orientation", "y", "x"), ("image", "orientation", "row", "column")
    names = {
        **dict.fromkeys(("response", "error"), fine),
        **dict.fromkeys(("mixer", "attention", "gate_right", "gate_below"), coarse),
    }
    y, x, rows, columns = (place(side) for place in (sites.positions, sites.centres) for side in (height, width))
    dataset = xr.Dataset(
        {name: (axes, values) for (name, axes), values in zip(names.items(), arrays, strict=True)},
        {"orientation": list(ORIENTATIONS), "y": y, "x": x, "row": rows, "column": columns},
    )
    return dataset.assign(salience=(("image", "y", "x"), arrays[0].max(1)))
