"""`dn.Graph`: variables, the terms that join them, and what can be asked of their density."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from divnorm.devices import as_tensor
from divnorm.spatial.filters import in_precision_of
from divnorm.spatial.graph import modes
from divnorm.spatial.graph.base import BaseMeasure
from divnorm.spatial.graph.confinement import check_confined, is_log_concave
from divnorm.spatial.graph.modes import MIXED
from divnorm.spatial.graph.paths import Target
from divnorm.spatial.graph.score_matching import matched_weights
from divnorm.spatial.graph.terms import Products
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.settings import CheckedSettings, positive_number

Name = str | int
Term = Name | Sequence[Name]

MOST_DRAWN = 1 << 29  # numbers
_NUMBERS_AT_A_TIME = 1 << 22
_RARE = 1e-3  # of paths: in tails as steep as a quartic's, a few diverge at any step


class GraphSamples(NamedTuple):
    """The leading axes are those of the given values. A given variable has NaN for its diagnostics."""

    values: Tensor
    """[..., chains, draws, variables]"""
    r_hat: Tensor
    """[..., variables]"""
    effective_draws: Tensor
    """[..., variables]"""
    divergences: Tensor


class Graph(CheckedSettings):
    """p(x) ∝ b(x) exp(-β E(x)), where the energy E is a weighted sum of products of one, two or three variables.

    Args:
        variables: Their names, or how many there are. A point is [..., variables], in this order.
        terms: Each product with its weight, as in {"x": 0.5, ("x", "y", "z"): -1}. A variable may repeat. Or the
            products alone, to `fit`.
        base: b. Terms of third order need it bounded, or with a power above 3. By default it is flat.
        beta: The inverse temperature.
    """

    _FIXED = ("variables", "terms")
    _ASSIGNABLE = ("base", "beta", "weights")

    index: Tensor

    def __init__(
        self,
        variables: int | Sequence[Name],
        terms: Mapping[Any, float] | Iterable[Term],
        base: BaseMeasure | Mapping[str, Any] | None = None,
        beta: float = 1.0,
    ) -> None:
        super().__init__()
        self.variables = tuple(variables if isinstance(variables, Iterable) else range(variables))
        self.base = cast(BaseMeasure, base)
        self._numbers, self.beta = {name: number for number, name in enumerate(self.variables)}, beta
        if not self.variables or len(self._numbers) < len(self.variables):
            raise ValueError("A graph needs at least one variable, and no name twice.")

        given: Iterable[Any] = terms
        self.terms: list[tuple[Any, ...]] = [(x,) if isinstance(x, str | Integral) else tuple(x) for x in given]
        keys = [tuple(sorted(map(self._number, term))) for term in self.terms]
        counts = Counter(keys)
        for term in (
            term for term, key in zip(self.terms, keys, strict=True) if not 1 <= len(key) <= 3 or counts[key] > 1
        ):
            raise ValueError(f"The term {term} must have one to three factors, and be declared only once.")
        self._check_order(max(map(len, keys), default=0))
        padded = [[*key, *[len(self.variables)] * (3 - len(key))] for key in keys]
        self.register_buffer("index", torch.tensor(padded, dtype=torch.int64).view(-1, 3).T.contiguous())
        weights = list(terms.values()) if isinstance(terms, Mapping) else [0.0] * len(keys)
        self.weights = nn.Parameter(torch.tensor(weights, dtype=torch.float64))
        if isinstance(terms, Mapping):
            self._check_weights(self.weights)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "beta":
            value = positive_number(name, value)
        elif name == "base" and not isinstance(value, BaseMeasure):
            value = BaseMeasure(**value or {})
        super().__setattr__(name, value)

    @property
    def order(self) -> int:
        """The most factors that any term has."""
        return int((self.index < len(self.variables)).any(1).sum())

    def energy(self, x: Any) -> Tensor:
        """E, for points [..., variables]."""
        points = self._points(x)
        return in_precision_of(points, self._energy(self._columns(points))).view(points.shape[:-1])

    def log_density(self, x: Any) -> Tensor:
        """log b - β E, which lacks the normalizer."""
        points = self._points(x)
        columns = self._columns(points)
        value = self.base.log_density(columns) - self.beta * self._energy(columns)
        return in_precision_of(points, value).view(points.shape[:-1])

    def couplings(self, given: Mapping[Name, float] | None = None) -> dict[tuple[Name, ...], float]:
        """Each term's weight. With some variables `given`, the terms that this leaves among the others."""
        known = {self.variables[self._number(name)]: float(value) for name, value in (given or {}).items()}
        found: dict[tuple[Name, ...], float] = defaultdict(float)
        for factors, weight in zip(self.index.T.tolist(), self.weights.tolist(), strict=True):
            term = [self.variables[number] for number in factors if number < len(self.variables)]
            if left := tuple(name for name in term if name not in known):
                found[left] += weight * math.prod(known.get(name, 1.0) for name in term)
        return dict(found)

    @torch.no_grad()
    def sample(
        self,
        draws: int = 250,
        *,
        given: Mapping[Name, Any] | None = None,
        chains: int = 16,
        warmup: int = 200,
        seed: int = 0,
    ) -> GraphSamples:
        """`draws` in each chain, by Hamiltonian Monte Carlo. It warns if they are too few to be relied on.

        Modes that lie far apart are searched for, and weighed by parallel tempering. If that fails, the call raises
        a `ConvergenceError`.

        `given` holds observed variables. Their values may be arrays, and all their cases are sampled together.
        """
        self._check_weights(self.weights)
        observed = [self._number(name) for name in given or {}]
        cases = (as_tensor(x, torch.float64, "cpu") for x in (given or {}).values())
        values = torch.broadcast_tensors(*cases)
        shape, free = values[0].shape if values else torch.Size(), sorted(set(self._numbers.values()) - set(observed))
        if not free or not shape.numel() or min(draws, warmup) < 8 or chains < 1:
            raise ValueError("Sampling needs a variable that is not given, a chain, and 8 draws and warm-up steps.")
        if (size := shape.numel() * chains * draws * len(self.variables)) > MOST_DRAWN:
            raise ValueError(f"That would be {size:,} numbers, and the limit is {MOST_DRAWN:,}. Ask for fewer at once.")
        fixed = torch.zeros(len(observed), shape.numel(), chains, dtype=torch.float64, device="cpu")
        if values:
            fixed[:] = self._checked(torch.stack(values).view(len(values), -1))[..., None]
        places = torch.tensor([*free, *observed, len(self.variables)], device="cpu").argsort()
        terms, weights = places[self.index.cpu().T].contiguous(), self.beta * self.weights.cpu().double()
        has_one_mode = is_log_concave(self.index.cpu().numpy(), weights.numpy(), self.base, len(self.variables))
        target = Target(self.base, terms, weights, fixed)
        drawn, r_hat, effective, divergences = modes.sample(
            target, len(free), draws, warmup, generator_for(seed), has_one_mode
        )

        every = fixed.new_empty(shape.numel(), chains, draws, len(self.variables))
        every[..., free], every[..., observed] = drawn.permute(2, 3, 0, 1), fixed.permute(1, 2, 0)[:, :, None]
        diagnostics = fixed.new_full((2, shape.numel(), len(self.variables)), math.nan)
        diagnostics[..., free] = torch.stack([r_hat, effective])
        if not (worst := r_hat.max()) < MIXED or divergences.max() > _RARE * chains * draws:
            warnings.warn(
                f"The chains mixed poorly (R-hat up to {worst:.2f}, {int(divergences.sum())} divergences). "
                "Raise draws and warmup, or lower beta.",
                stacklevel=3,
            )
        r_hat, effective = diagnostics.view(2, *shape, -1).to(self.weights)
        points = every.view(*shape, chains, draws, -1).to(self.weights)
        return GraphSamples(points, r_hat, effective, divergences.view(shape).to(points.device))

    @torch.no_grad()
    def fit(self, data: Any) -> Self:
        """Set the weights by score matching to fully observed points [..., variables]. β and b stay as they are."""
        columns = self._checked(self._columns(self._points(data))).cpu().double()
        if columns.numel() <= len(self.terms) or (columns.amin(1) == columns.amax(1)).any():
            raise ValueError("Fitting needs more numbers than there are terms, and every variable must vary.")
        weights = matched_weights(self.index.cpu(), self.base, columns) / self.beta
        self._check_weights(weights)
        self.weights.copy_(weights)
        return self

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, less the weights, as saved with a model."""
        return {"variables": self.variables, "terms": self.terms, "base": asdict(self.base), "beta": self.beta}

    def extra_repr(self) -> str:
        return f"{len(self.variables)} variables, {len(self.terms)} terms, {self.base}, beta={self.beta:g}"

    def _number(self, name: Name) -> int:
        if name not in self._numbers:
            raise ValueError(f"There is no variable called {name!r}. The first are {list(self.variables[:8])}.")
        return self._numbers[name]

    def _points(self, x: Any) -> Tensor:
        if hasattr(x, "columns") and set(self.variables) & set(x.columns):  # a data frame's may be in any order
            if missing := [name for name in self.variables if name not in x.columns]:
                raise ValueError(f"The table has no column for {missing[:8]}. Name them all, or pass a plain array.")
            x = x[list(self.variables)]
        points = as_tensor(x)
        if points.shape[-1:] != (len(self.variables),):
            raise ValueError(f"Points must be [..., {len(self.variables)}], not {list(points.shape)}.")
        return points if points.is_floating_point() else points.double()

    def _columns(self, points: Tensor) -> Tensor:
        return points.to(self.weights).reshape(-1, len(self.variables)).T

    def _energy(self, columns: Tensor) -> Tensor:
        parts = columns.split(max(_NUMBERS_AT_A_TIME // max(len(self.terms), 1), 1), 1)
        return torch.cat([Products.at(self.index, part).total(self.weights) for part in parts])

    def _check_order(self, order: int) -> None:
        if order == 3 and not self.base.tames(3):
            raise ValueError(
                "A term of third order falls without limit in some direction, so the density could not be normalized. "
                "Give a base measure that decays faster, as BaseMeasure(power=4), or one with bounds low and high."
            )

    def _checked(self, columns: Tensor) -> Tensor:
        if not (columns.isfinite().all() and self.base.contains(columns).all()):
            raise ValueError(f"Observed values must be finite, and from {self.base.low} to {self.base.high}.")
        return columns

    def _check_weights(self, weights: Tensor) -> None:
        if not weights.isfinite().all():
            raise ValueError("Every weight must be finite.")
        self._check_order(self.order)
        if not self.base.tames(self.order):
            check_confined(
                self.index.cpu().numpy(),
                self.beta * weights.detach().cpu().double().numpy(),
                self.base,
                len(self.variables),
            )
