"""The prior over mixers and gates, with its exact normalizer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.sampling import from_grid

_WIDEST_LOG_GATE = 25.0  # far past any gate with prior mass; it keeps w α v² finite in float32


_STEEPNESS = 4.0  # of the switch between off and on, in z


class Family(NamedTuple):
    """The priors among which a fit chooses."""

    gate: tuple[float, float, float, float]
    """The first `Prior.gate`."""
    learned: tuple[bool, bool, bool, bool]
    """Which of those numbers may change."""
    most_coupling: float = math.inf


FAMILIES = {
    # Up to this α, a gate that is off has α w below 1. Likelihood alone raises α until no gate lets go.
    "on-off": Family((3.5, 0.3, 8.0, -1.5), (False, False, False, False), most_coupling=150),
    "learned": Family((3.5, 0.3, 8.0, -1.5), (True, True, True, True)),
    "log-normal": Family((1.0, 2.0, 0.0, 0.0), (True, True, False, False)),
    "constant": Family((1.0, 0.0, 0.0, 0.0), (True, False, False, False)),
}


class Prior(NamedTuple):
    """p(v, w) ∝ exp(-Σ_j v_j² - Σ_i α_i w_i (v_c - v_i)²) Π_i p0(w_i)

    Under p0, log w = location + spread z - gap sigmoid(4 (threshold - z)), for a standard normal z. A gap gives
    it two humps, off and on. With no gap it is log-normal, and with no spread either, the gates are constant.
    """

    coupling: Tensor
    """α, for each surround group."""
    gate: Tensor
    """Location, spread, gap and threshold."""
    preserve_variance: bool

    def gates(self, z: Tensor) -> Tensor:
        location, spread, gap, threshold = self.gate
        log_w = location + spread * z - gap * torch.sigmoid(_STEEPNESS * (threshold - z))
        return log_w.clamp(-_WIDEST_LOG_GATE, _WIDEST_LOG_GATE).exp()

    def mixer_terms(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients of each (v_c - v_i)² and of each v_j²."""
        stiffness = self.coupling.to(w.dtype).view(-1, *[1] * (w.dim() - 1)) * w
        if not self.preserve_variance:
            return stiffness, w.new_ones(())
        relief = self._relief(stiffness)
        return stiffness, 1 - torch.cat([relief.sum(0, keepdim=True), relief])

    def log_normalizer(self) -> Tensor:
        """log Z, by the trapezoid rule over z and log v_c. It converges geometrically for such integrands."""
        log_centre, z = self._grid(-22, 2.2, 122), self._grid(-9, 9, 289)
        return (self._log_centre_density(log_centre, z).logsumexp(0)) + (log_centre[1] - log_centre[0]).log()

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Mixers [groups, count] and gates [gates, count]: the centre's mixer first, then all else given it."""
        log_centre, z = self._grid(-22, 2.2, 1024), self._grid(-7, 7, 561)
        centre = from_grid(log_centre, self._log_centre_density(log_centre, z[::2]), count, generator).exp()
        w = self.gates(from_grid(z, self._log_edges(centre, z), 1, generator)[..., 0])
        stiffness, _ = self.mixer_terms(w)
        total = 1 - self._relief(stiffness) + stiffness
        mean, deviation = stiffness / total * centre, (2 * total).rsqrt()
        uniform = 1 - torch.rand(w.shape, generator=generator, dtype=w.dtype).to(w.device)
        surround = mean - deviation * torch.special.ndtri(uniform * torch.special.ndtr(mean / deviation))
        return torch.cat([centre[None], surround]), w

    def _relief(self, stiffness: Tensor) -> Tensor:
        """What the variance-preserving terms take off the coefficients of v_c² and v_i².

        Coupling narrows both mixers. Were they not confined to positive values, this would exactly undo that.
        """
        if not self.preserve_variance:
            return torch.zeros_like(stiffness)
        return 0.5 - 0.5 / (2 * stiffness + (1 + 4 * stiffness.square()).sqrt())

    def _log_edges(self, centre: Tensor, z: Tensor) -> Tensor:
        """[gates, centre, z]: p0 times the integral over one surround mixer, which is an error function."""
        stiffness = self.coupling[:, None, None] * self.gates(z)
        relief, centre = self._relief(stiffness), centre[:, None]
        total = 1 - relief + stiffness
        exponent = (relief - (1 - relief) * stiffness / total) * centre.square() - z.square() / 2
        return exponent - 0.5 * (2 * total).log() + torch.special.ndtr(stiffness * centre * (2 / total).sqrt()).log()

    def _log_centre_density(self, log_centre: Tensor, z: Tensor) -> Tensor:
        """Z times the density of log v_c."""
        edges = self._log_edges(log_centre.exp(), z).logsumexp(-1) + (z[1] - z[0]).log()
        return log_centre - (2 * log_centre).exp() + edges.sum(0)

    def _grid(self, start: float, end: float, points: int) -> Tensor:
        return torch.linspace(start, end, points, dtype=torch.float64, device=self.coupling.device)
