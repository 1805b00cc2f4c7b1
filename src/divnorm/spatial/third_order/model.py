"""The third-order model behind the common interface."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
import xarray as xr
from torch import Tensor

from divnorm.parameters import checked_flag
from divnorm.spatial.blocks import Blocks
from divnorm.spatial.estimation import (
    MOST_DRAWS,
    Block,
    Precision,
    Responses,
    no_grad_full_precision,
    out_of_draws,
    until_precise,
)
from divnorm.spatial.filters import Filters
from divnorm.spatial.groups import Groups
from divnorm.spatial.model import Inferred, SpatialModel
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.third_order import fitting, importance, nuts
from divnorm.spatial.third_order.density import Density
from divnorm.spatial.third_order.prior import FAMILIES, Prior
from divnorm.spatial.third_order.symmetry import Symmetry

MOST_GATES, WIDEST_CENTRE, WIDEST_GROUP = 8, 64, 256


class ThirdOrder(SpatialModel):
    """Every group has its own mixer, and a continuous gate w ties each surround group to the centre.

    A gate pulls the two mixers together, and correlates the two groups' Gaussian variables. `density.py` has
    the equations.

    Args:
        groups, filters: See `SpatialModel`.
        gates: The gates' prior p0. "on-off" has two fixed humps and a ceiling on α, chosen to give V1's tuning.
            "learned" fits those humps to the data, "log-normal" fits one hump, and "constant" has no gating.
        preserve_variance: Add the paper's terms that keep a mixer's variance as its coupling grows.

    Attributes:
        own: The blocks of the precision P_0.
        joint: The dense block of each P_i.
        coupling: α, for each surround group.
        gate_prior: The location, spread, gap and threshold of p0.
    """

    _FIXED = (*SpatialModel._FIXED, "gates")
    _ASSIGNABLE = (*SpatialModel._ASSIGNABLE, "preserve_variance", "coupling", "gate_prior")

    coupling: Tensor
    gate_prior: Tensor

    def __init__(
        self,
        groups: Groups | None = None,
        *,
        filters: Filters | None = None,
        gates: str = "on-off",
        preserve_variance: bool = False,
    ) -> None:
        super().__init__(groups, filters=filters)
        centre, *surround = map(len, self.groups)
        if not 1 <= len(surround) <= MOST_GATES or centre > WIDEST_CENTRE or max(surround) > WIDEST_GROUP:
            raise ValueError(
                f"ThirdOrder takes a centre of up to {WIDEST_CENTRE} coefficients and 1 to {MOST_GATES} surround "
                f"groups of up to {WIDEST_GROUP}, not {[centre, *surround]}."
            )
        if gates not in FAMILIES:
            raise ValueError(f"gates must be one of {list(FAMILIES)}, not {gates!r}.")
        self.gates, self.preserve_variance = gates, checked_flag("preserve_variance", preserve_variance)
        self._density: tuple[object, Density] | None = None
        self.own, self.joint = Blocks([centre, *surround]), Blocks(centre + size for size in surround)
        self.register_buffer("coupling", self._initial_prior().coupling)
        self.register_buffer("gate_prior", self._initial_prior().gate)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "gates": self.gates, "preserve_variance": self.preserve_variance}

    @no_grad_full_precision()
    def density(self) -> Density:
        """The joint density of coefficients and latent variables, which fitting and all inference use."""
        self._check_fitted()
        prior = Prior(self.coupling.double(), self.gate_prior.double(), self.preserve_variance)
        key = (
            b"".join(x.cpu().numpy().tobytes() for x in (*self.own, *self.joint, *prior[:2])),
            prior[2],
            self.coupling.device,
        )
        if self._density is None or self._density[0] != key:  # its normalizer takes longer than a response
            density = copy.deepcopy(Density([*self.own], [*self.joint], prior))
            self._density = key, density
        return self._density[1]

    def fit(
        self,
        coefficients: Any,
        *,
        objective: str = "likelihood",
        symmetric: bool = True,
        steps: int | None = None,
        batch_size: int = 2000,
        seed: int = 0,
        progress: Callable[[float], None] | None = None,
    ) -> Self:
        """Fit by Adam, to the exact "likelihood" (2,500 steps) or to the paper's "elbo" (10,000 steps).

        If `symmetric`, a model with filters treats a patch, its quarter turns and their mirror images alike,
        and has one α.
        `progress` is called with the share of the work that is done.
        """
        if objective not in fitting.OBJECTIVES:
            raise ValueError(f"objective must be one of {list(fitting.OBJECTIVES)}, not {objective!r}.")
        steps = {"likelihood": 2500, "elbo": 10_000}[objective] if steps is None else steps
        if min(steps, batch_size) < 1:
            raise ValueError("steps and batch_size must be at least 1.")
        k = self._training_rows(coefficients)
        with no_grad_full_precision(gradients=True):
            symmetry = Symmetry(self.filters.kernels, self.groups) if symmetric and self.filters else None
            found = fitting.fit_density(
                self.split(k),
                self._initial_prior(),
                FAMILIES[self.gates],
                symmetry,
                objective,
                steps,
                batch_size,
                seed,
                progress,
            )
        self.own.assign(found.own)
        self.joint.assign(found.joint)
        self.coupling, self.gate_prior = found.prior.coupling, found.prior.gate
        self.notes = {"rows": len(k), "objective": objective, "steps": steps, "batch size": batch_size, "seed": seed}
        self.notes["symmetric"] = symmetry is not None
        return self

    @no_grad_full_precision()
    def log_prob(
        self, coefficients: Any, *, tolerance: float = 0.05, max_draws: int = MOST_DRAWS, seed: int = 0
    ) -> Tensor:
        """The log density, sampled until its standard error is under `tolerance` nats. It has no gradient."""
        k, density = self._rows(coefficients), self.density()

        def block(which: Tensor, effort: int, round_number: int) -> Block:
            # Rows that shared their draws would share their errors, which a mean would not shrink.
            generator = generator_for(seed, round_number, int(which[0]))
            forms = density.forms(self.split(k[which, None])).expand(-1, -1, self._pairs(effort))
            summary = importance.summarize(density, forms, effort, generator)
            return Block(summary.log_prob[..., None, None], summary.trusted)

        found = until_precise(
            block, lambda effort: self._cost(effort) // 2, (len(k), 1, 1), Precision(0, tolerance, max_draws), k.device
        )
        return self._like(coefficients, found.value[:, 0, 0])

    @no_grad_full_precision()
    def posterior_mean(
        self, coefficients: Any, *, tolerance: float = 0.01, max_draws: int = MOST_DRAWS, seed: int = 0
    ) -> Tensor:
        """E[g | k], by importance sampling until each group's relative standard error is under `tolerance`.

        For a group whose g is under half a standard deviation in length, the error may be that much of the half.
        """
        k = self._rows(coefficients)
        lengths = self.density().forms(self.split(k))[: len(self.groups)].T.sqrt()

        def block(which: Tensor, effort: int, round_number: int) -> Block:
            copies = k[which, None].expand(-1, 2 * self._pairs(effort), -1)
            gains, _, trusted = self._infer(copies, effort, generator_for(seed, round_number))
            return Block((gains * lengths[which, None])[..., None], trusted)

        found = until_precise(
            block, self._cost, (len(k), len(self.groups), 1), Precision(tolerance, tolerance / 2, max_draws), k.device
        )
        return self._like(coefficients, k * self._spread(found.value[..., 0] / lengths))

    @no_grad_full_precision()
    def posterior(
        self,
        coefficients: Any,
        *,
        draws: int = 1000,
        seed: int = 0,
        method: str = "importance",
        chains: int | None = None,
        warmup: int | None = None,
        max_draws: int = MOST_DRAWS,
    ) -> xr.Dataset:
        """Draws of g, v and w for each row of coefficients, as ArviZ reads them.

        "importance" gives one chain of nearly independent draws. "nuts" gives `draws` in each of 4 `chains`, after
        300 steps of `warmup`, and uses importance sampling, up to `max_draws`, only to find where they start.
        Diagnostics are coordinates: `effective_draws`, and for NUTS also `r_hat` and `divergences`.
        """
        _check_method(method)
        if method != "nuts" and (chains is not None or warmup is not None):
            raise ValueError('Only NUTS has chains and a warmup. Leave them out, or pass method="nuts".')
        k, density = self._rows(coefficients), self.density()
        if not len(k) or draws < 1:
            raise ValueError("A posterior needs at least one row of coefficients, and at least one draw.")
        forms = density.forms(self.split(k)).T
        if method == "nuts":
            lengths = draws, nuts.CHAINS if chains is None else chains, nuts.WARMUP if warmup is None else warmup
            runs = [nuts.run_chains(density, own[:, None], *lengths, seed, max_draws) for own in forms]
            log_v, z = torch.cat([run.log_v for run in runs], -1), torch.cat([run.z for run in runs], -1)
            diagnostics = nuts.diagnostics(runs)
        else:
            pools = [importance.resampled(density, own, draws, max_draws, generator_for(seed)) for own in forms]
            if failed := [number for number, pool in enumerate(pools) if pool is None]:
                raise out_of_draws(failed, max_draws)
            *latents, effective = zip(*filter(None, pools), strict=True)
            log_v, z = (torch.stack(latent, -1)[:, None] for latent in latents)
            diagnostics = {"effective_draws": [1 / (1 / size + 1 / draws) for size in effective]}
        dataset = self._dataset(k, log_v.exp().movedim(0, -1), w=(("gate",), density.prior.gates(z).movedim(0, -1)))
        return dataset.assign_coords({name: ("stimulus", values) for name, values in diagnostics.items()})

    def estimate(self, patches: Any, *, method: str = "importance", **options: Any) -> Responses:
        """As `SpatialModel.estimate`, or with `method="nuts"` as in the paper.

        NUTS takes `draws`, `chains`, `warmup`, `noise_pairs`, `seed` and `gates`. It does that fixed amount of
        work, which is many seconds for a stimulus, and warns if its diagnostics are poor.
        """
        _check_method(method)
        if method == "importance":
            return super().estimate(patches, **options)
        with no_grad_full_precision():
            return nuts.responses(self, self.checked_filters(), self._centre_pairs(), patches, **options)

    def _infer(self, k: Tensor, effort: int, generator: torch.Generator, mirrored: Tensor | None = None) -> Inferred:
        density = self.density()
        summary = importance.summarize(density, density.forms(self.split(k)), effort, generator, mirrored)
        return Inferred(summary.gains, summary.gates, summary.trusted)

    def _pairs(self, effort: int) -> int:
        return super()._pairs(0) << min(effort, 2)

    def _cost(self, effort: int) -> int:
        return 2 * self._pairs(effort) * importance.draws_per_copy(effort)

    def _sample(self, count: int, generator: torch.Generator) -> Tensor:
        density, parts = self.density(), [self.own[0].new_empty(0, self.size)]
        at_a_time = max(1, min(2048, (1 << 23) // self.size**2))
        for first in range(0, count, at_a_time):
            v, w = density.prior.sample(min(at_a_time, count - first), generator)
            white = torch.randn(v.shape[1], self.size, 1, generator=generator, dtype=v.dtype).to(v)
            root = torch.linalg.cholesky(density.precision(w))
            g = torch.linalg.solve_triangular(root.mT, white, upper=True)[..., 0]
            order = torch.tensor([column for group in self.groups for column in group]).argsort()
            parts.append(g[:, order] * self._spread(v.T))
        return torch.cat(parts)

    def _centre_covariance(self) -> Tensor:
        density = self.density()
        return torch.linalg.inv(density.precision(density.prior.gates(self.own[0].new_zeros(density.gates, 1))))[0]

    def _initial_prior(self) -> Prior:
        like = self.own[0]
        return Prior(
            like.new_full((len(self.groups) - 1,), 30.0),
            like.new_tensor(FAMILIES[self.gates].gate),
            self.preserve_variance,
        )


def _check_method(method: str) -> None:
    if method not in ("importance", "nuts"):
        raise ValueError(f'method must be "importance" or "nuts", not {method!r}.')
